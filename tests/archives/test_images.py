"""OCI images: ours through the real tools, and those of others by their documented layouts."""

import gzip
import hashlib
import io
import json
import os
import shutil
import stat
import tarfile
import tempfile
from pathlib import Path

import pytest

from cachedoctor import CacheDoctorError, migrate, scan
from tests.support import fleet
from tests.support.common import PROJECT, contents, rules, run, unpack
from tests.support.cpu_job import WARM
from tests.support.torches import TorchJob

OCI = "application/vnd.oci.image."


def layer_of(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def layout(folder, *layers, type=OCI + "layer.v1.tar+gzip"):
    def add(type, data):
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs/sha256" / digest).write_bytes(data)
        return {"mediaType": type, "digest": f"sha256:{digest}", "size": len(data)}

    (folder / "blobs/sha256").mkdir(parents=True)
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    manifest = {
        "config": add(OCI + "config.v1+json", b"{}"),
        "layers": [add(type, gzip.compress(layer_of(files))) for files in layers],
    }
    image = add(OCI + "manifest.v1+json", json.dumps(manifest).encode())
    (folder / "index.json").write_text(json.dumps({"manifests": [image]}))
    return folder


def below(prefix, root):
    return {f"{prefix}/{name}": (root / name).read_bytes() for name in contents(root)}


def cachekit(root):
    listed = [{"path": name, "sha256": digest} for name, digest in contents(root).items()]
    manifest = {"schema": 1, "source_cache_dir": str(root), "entries": [{"files": listed}]}
    return {"triton-cachekit.manifest.json": json.dumps(manifest).encode(), **below("cache", root)}


def test_the_layouts_of_mcv_and_cachekit(root, entry, tmp_path):
    mcv = {**below("io.triton.cache", root), "io.triton.manifest/manifest.json": b"{}"}
    old_type = "application/cache.triton.content.layer.v1+triton"
    (tmp_path / "bare.tar").write_bytes(layer_of(cachekit(root)))
    for source in (
        shutil.make_archive(tmp_path / "mcv", "tar", layout(tmp_path / "mcv", mcv)),
        layout(tmp_path / "old mcv", mcv, type=old_type),
        layout(tmp_path / "cachekit", cachekit(root)),
        tmp_path / "bare.tar",
    ):
        assert scan(source).findings == []
        migrate(source, tmp_path / "new", for_root=root)
        assert contents(tmp_path / "new") == contents(root)
        shutil.rmtree(tmp_path / "new")


def test_mcvs_layout_for_vllm(tmp_path):
    unpack("vllm-0.32-cpu", tmp_path)
    files = {**below("io.vllm.cache", tmp_path / "vllm_aot"), "io.vllm.manifest/manifest.json": b""}
    report = migrate(layout(tmp_path / "image", files), tmp_path / "new")
    assert rules(report) == set() and os.listdir(tmp_path / "new") == ["torch_compile_cache"]


def test_altered_images_are_refused(root, entry, tmp_path):
    files = cachekit(root) | {f"cache/{entry.name}/add_one.ptx": b"altered"}
    (tmp_path / "bare.tar").write_bytes(layer_of(files))
    blob = max(layout(tmp_path / "image", files).glob("blobs/*/*"), key=os.path.getsize)
    blob.write_bytes(gzip.compress(layer_of(cachekit(root)), mtime=1))
    for source in (tmp_path / "bare.tar", tmp_path / "image"):
        with pytest.raises(CacheDoctorError, match="does not match its hash"):
            scan(source)


def test_later_layers_replace_and_remove(root, entry, tmp_path):
    other = fleet.kernels_in(tmp_path / "other", [1])
    lower = {**below("c", root), **below("c", other), f"c/{entry.name}/add_one.cubin": b"cut"}
    upper = {f"c/.wh.{os.listdir(other)[0]}": b"", f"c/{entry.name}/.wh..wh..opq": b""}
    image = layout(tmp_path / "image", lower, below("c", root) | upper)
    migrate(image, tmp_path / "new", for_root=root, include_foreign=True)
    assert contents(tmp_path / "new") == contents(root)


@pytest.mark.parametrize(
    "index", ["[]", "{}", '{"manifests": []}', '{"manifests": [{"digest": "sha256:../../x"}]}', "x"]
)
def test_an_index_that_makes_no_sense(root, entry, tmp_path, index):
    (layout(tmp_path / "image", below("c", root)) / "index.json").write_text(index)
    with pytest.raises(CacheDoctorError, match="Nothing was taken"):
        scan(tmp_path / "image")


@pytest.mark.parametrize("form", ["folder", "tar"])
def test_for_image_opens_the_cache_to_all_and_takes_no_secret(gpu_cache, tmp_path, form):
    run("chmod", "-R", "go-rwx", gpu_cache)
    shutil.rmtree(gpu_cache / "locks", ignore_errors=True)
    new = tmp_path / "new"
    migrate(gpu_cache, tmp_path / form, form=form, for_image=True, for_root=new)
    if form == "tar":
        new.mkdir()
        run("tar", "-xpf", tmp_path / form, "-C", new, check=True)
    else:
        (tmp_path / form).rename(new)
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in (new, *new.rglob("*"))}
    assert modes == {(True, 0o777), (False, 0o666)}
    assert (new / "locks").is_dir() and not (new / ".env").exists()


def test_for_image_opens_nothing_behind_a_link(gpu_cache, tmp_path):
    (tmp_path / "private").mkdir(mode=0o700)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/locks").symlink_to(tmp_path / "private")
    (tmp_path / "new/notes").touch(mode=0o600)
    report = migrate(gpu_cache, tmp_path / "new", for_image=True)
    assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o700
    assert stat.S_IMODE((tmp_path / "new/notes").stat().st_mode) == 0o600
    assert "dir-unwritable" in rules(report)


def test_for_image_opens_no_file_through_a_hard_link(gpu_cache, tmp_path):
    run("chmod", "-R", "go-rwx", gpu_cache)
    run("cp", "-al", gpu_cache, tmp_path / "new", check=True)
    report = migrate(gpu_cache, tmp_path / "new", for_image=True)
    assert not [path for path in gpu_cache.rglob("*") if path.stat().st_mode & 0o077]
    assert "dir-unwritable" in rules(report)


def test_for_image_says_what_a_first_start_builds(tmp_path):
    root = unpack("inductor-cpu", tmp_path / "cpu").parent
    report = migrate(root, tmp_path / "baked", for_image=True)
    assert "still build Inductor's precompiled header" in " ".join(report.notes)
    assert not list((tmp_path / "baked").rglob("precompiled_headers"))
    unpack("vllm-0.32-cpu", tmp_path)
    migrate(tmp_path / "vllm_aot", tmp_path / "vllm", for_image=True)
    assert (tmp_path / "vllm/dummy_cache").is_dir()


@pytest.fixture
def registry(tmp_path):
    address = f"127.0.0.1:{fleet.free_port()}"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    settings = {"version": "0.1", "storage": storage, "http": {"addr": address}}
    (tmp_path / "registry.yml").write_text(json.dumps(settings))
    command = [PROJECT / ".tools/registry/usr/bin/docker-registry", "serve"]
    with fleet.serving([*command, tmp_path / "registry.yml"], f"http://{address}/v2/"):
        yield address


@pytest.fixture
def public():
    """A folder that another user can reach, unlike pytest's own."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def build_from(image, root, home):
    """Build an image that copies the cache to `root`, and put what it has there at `root`."""
    (home / "context").mkdir()
    (home / "context/Dockerfile").write_text(f"FROM scratch\nCOPY --from={image} / {root}\n")
    storage = ["--root", home / "containers", "--runroot", home / "run", "--storage-driver", "vfs"]
    output = ["-o", f"type=local,dest={home}/built"]
    options = ["--isolation", "chroot", "--tls-verify=false", *output, home / "context"]
    done = run("buildah", *storage, "bud", *options)
    assert done.returncode == 0, done.stderr
    (home / "built" / root.relative_to("/")).rename(root)


def copy_image(source, destination):
    plain = ["--src-tls-verify=false", "--dest-tls-verify=false"]
    done = run("skopeo", "copy", *plain, source, destination)
    assert done.returncode == 0, done.stderr


@pytest.mark.images
def test_through_a_registry_and_a_dockerfile(registry, root, tmp_path, judges, version):
    judge, image, new = judges(version), f"{registry}/kernels:sm90", tmp_path / "opt"
    migrate(judge.fill(root, "k"), tmp_path / "image.tar", form="oci", for_root=new)
    shutil.rmtree(root)
    copy_image(f"oci-archive:{tmp_path}/image.tar", f"docker://{image}")
    build_from(image, new, tmp_path)
    assert judge(new, "k") == "HIT" and not root.exists()
    for transport in ("oci-archive", "docker-archive", "oci"):
        copy_image(f"docker://{image}", f"{transport}:{tmp_path}/{transport}")
        migrate(tmp_path / transport, tmp_path / f"from {transport}")
        assert judge(tmp_path / f"from {transport}", "k") == "HIT"
    copy_image(f"docker-archive:{tmp_path}/image.tar", f"docker://{image}")


@pytest.mark.images
def test_another_user_id_hits_a_baked_cache_with_a_fresh_tmp(registry, tmp_path, public):
    # Unlike a virtual environment, conda's needs nothing from a home that others cannot enter.
    job = TorchJob("2.8.0", tmp_path)

    def start(root, temporary, *prefix):
        env = {"TMPDIR": temporary, "HOME": temporary}
        done = job.start("cpu_model.py", root=root, prefix=prefix, USER="app", **env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    image, old, new, fresh = (
        f"{registry}/kernels:cpu",
        tmp_path / "old",
        public / "opt",
        public / "tmp",
    )
    assert start(old, tmp_path)["compiles"] == 1
    run("chmod", "-R", "go-rwx", old)
    migrate(old, tmp_path / "image.tar", form="oci", for_root=new, for_image=True)
    shutil.rmtree(old)
    copy_image(f"oci-archive:{tmp_path}/image.tar", f"docker://{image}")
    build_from(image, new, tmp_path)
    fresh.mkdir()
    fresh.chmod(0o777)
    stranger = ["setpriv", "--reuid", "54321", "--regid", "54321", "--clear-groups"]
    assert start(new, fresh, *stranger) == WARM
