"""Archives, images and arguments as other tools and people really write them."""

import codecs
import hashlib
import io
import json
import os
import shutil
import signal
import subprocess
import tarfile

import pytest

from cachedoctor import CacheDoctorError, compact, explain, migrate, prune, pull, push, scan
from cachedoctor.system.scratch import scratch_folder
from tests.support import fleet
from tests.support.common import CLI, cli, environment, one, run, snapshot, wait_until

OCI = "application/vnd.oci.image."


@pytest.fixture
def filled(judges, root):
    return judges().fill(root, "daily")


@pytest.fixture
def hits(judges, tmp_path):
    def unpack_and_ask(source):
        assert migrate(source, tmp_path / "new").exit_code("warning") == 0
        return judges()(tmp_path / "new", "daily", peek=True) == "HIT"

    return unpack_and_ask


TARS = {
    "incremental": "tar -g snapshot -cf out cache",
    "sparse": "tar -S -cf out cache",
    "sparse 0.0": "tar --posix --sparse-version=0.0 -S -cf out cache",
    "sparse 0.1": "tar --posix --sparse-version=0.1 -S -cf out cache",
    "sparse 1.0": "tar --posix -S -cf out cache",
    "bsdtar zstd in a pipe": "bsdtar --zstd -cf - cache | cat > out",
    "bsdtar xz in a pipe": "bsdtar -Jcf - cache | cat > out",
    "bsdtar bzip2 in a pipe": "bsdtar -jcf - cache | cat > out",
    "a skippable frame": r"{ printf '\137\052\115\030\0\0\0\0'; tar -cf - cache | zstd; } > out",
    "actions/cache": "mkdir -p a/b && cd a/b && tar --posix -cf ../../out -P ../../cache -I 'zstd --long=30'",
    "absolute names": 'tar -cf out -P "$PWD/cache"',
}


@pytest.mark.parametrize("how", TARS)
def test_tars(filled, tmp_path, hits, how):
    if not all(shutil.which(tool) for tool in ("zstd", "bsdtar") if tool in TARS[how]):
        pytest.skip("zstd or bsdtar is not installed")
    # Enough holes for the map to need further blocks.
    with open(one(filled, "daily.ptx"), "r+b") as file:
        for number in range(1, 70):
            file.seek(number << 16)
            file.write(b"// %d\n" % number)
    run("sh", "-c", TARS[how], cwd=tmp_path, check=True)
    assert hits(tmp_path / "out")
    assert one(tmp_path / "new", "daily.ptx").read_bytes() == one(filled, "daily.ptx").read_bytes()


def tar_of(*members, cache=None):
    """Each member is a name and its bytes, None for a folder, or the target of a link."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type = tarfile.SYMTYPE if content else tarfile.DIRTYPE
                info.linkname = content or ""
            archive.addfile(info, io.BytesIO(content) if info.size else None)
        if cache:
            archive.add(cache, "opt/cache")
    return stream.getvalue()


class Layout:
    def __init__(self, folder, algorithm="sha256"):
        self.folder, self.algorithm = folder, algorithm
        (folder / "blobs" / algorithm).mkdir(parents=True)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def blob(self, type, data):
        digest = hashlib.new(self.algorithm, data).hexdigest()
        (self.folder / "blobs" / self.algorithm / digest).write_bytes(data)
        return {"mediaType": type, "digest": f"{self.algorithm}:{digest}", "size": len(data)}

    def image(self, *layers, type=OCI + "layer.v1.tar"):
        config = self.blob(OCI + "config.v1+json", b"{}")
        manifest = {"config": config, "layers": [self.blob(type, each) for each in layers]}
        return self.blob(OCI + "manifest.v1+json", json.dumps(manifest).encode())

    def holding(self, *manifests):
        (self.folder / "index.json").write_text(json.dumps({"manifests": manifests}))
        return self.folder


LOWER_LAYERS = {
    "a file becomes a folder": [[("etc/a", b"")], [("etc/a", None), ("etc/a/b", b"")]],
    "a folder becomes a file": [[("etc/a/b", b"")], [("etc/.wh.a", b"")], [("etc/a", b"")]],
    "a link becomes the cache": [[("opt/cache", "/elsewhere")]],
    "a member for the top": [[("/", None), ("/etc/a", b"")]],
}


@pytest.mark.parametrize("case", LOWER_LAYERS)
def test_a_layer_replaces_whatever_lies_below(filled, tmp_path, hits, case):
    layers = [tar_of(*members) for members in LOWER_LAYERS[case]]
    layout = Layout(tmp_path / "image")
    assert hits(layout.holding(layout.image(*layers, tar_of(cache=filled))))


def test_a_cache_that_a_link_has_replaced_stays_gone(root, entry, tmp_path):
    layout = Layout(tmp_path / "image")
    image = layout.image(tar_of(cache=root), tar_of(("opt/cache", "/volume")))
    assert [each.files for each in scan(layout.holding(image)).roots] == [0]


def test_an_image_with_sha_512_company_and_no_end_blocks(filled, tmp_path, hits):
    layout, layer = Layout(tmp_path / "image", "sha512"), tar_of(cache=filled)
    image = layout.image(layer[: -(-len(layer.rstrip(b"\0")) // 512) * 512])
    sbom = layout.image(b"{}", type="application/spdx+json")
    absent = {"digest": "sha256:" + "0" * 64, "platform": {"os": "linux", "architecture": "arm64"}}
    assert hits(layout.holding(sbom, absent, image))


def test_docker_save_with_a_linked_layer(filled, tmp_path, hits):
    layers = [bytes(1024), tar_of(cache=filled), bytes(1024)]
    config = {"rootfs": {"diff_ids": ["sha256:" + hashlib.sha256(x).hexdigest() for x in layers]}}
    manifest = [{"Config": "c.json", "Layers": [f"{name}/layer.tar" for name in "abc"]}]
    saved = tar_of(
        ("a/layer.tar", layers[0]),
        ("b/layer.tar", layers[1]),
        ("c/layer.tar", "../a/layer.tar"),
        ("c.json", json.dumps(config).encode()),
        ("manifest.json", json.dumps(manifest).encode()),
    )
    (tmp_path / "saved.tar").write_bytes(saved)
    assert hits(tmp_path / "saved.tar")


@pytest.mark.parametrize("mark, encoding", [(codecs.BOM_UTF8, "utf-8"), (b"", "utf-16")])
def test_a_plain_folder_and_a_fingerprint_with_a_mark(filled, judges, tmp_path, mark, encoding):
    saved = tmp_path / "host.json"
    saved.write_bytes(mark + json.dumps(fleet.GPU_HOST.to_json()).encode(encoding))
    for command in (
        f"push cache store --fingerprint {saved}",
        "list store",
        "compact ./store/",
        f"pull store new --fingerprint {saved}",
    ):
        assert cli(*command.split(), cwd=tmp_path).returncode == 0, command
    assert judges()(tmp_path / "new", "daily", peek=True) == "HIT"


def test_a_cache_or_an_archive_is_not_taken_for_a_store(root, entry, tmp_path):
    before = snapshot(root)
    for call in (lambda: push(None, root), lambda: compact(root), lambda: pull(root, tmp_path)):
        with pytest.raises(CacheDoctorError, match="is no store"):
            call()
    with pytest.raises(CacheDoctorError, match="migrate"):
        push(root, tmp_path / "cache.tar.zst")
    assert snapshot(root) == before


def test_ages_and_sizes(root, entry):
    for age in ("7days", "7 days", "7D", "1 week", "168 Hours", "10080min", "1w"):
        assert prune(root, older_than=age, dry_run=True).limits["older_than"] == 7 * 86400, age
    for size in ("5Gi", "5 GiB", "5g", "5GB", "5120Mi"):
        assert prune(root, max_size=size, dry_run=True).limits["max_size"] == 5 << 30, size
    with pytest.raises(CacheDoctorError, match="months or minutes"):
        prune(root, older_than="3M")


def test_a_huge_file_is_refused_unread(root, entry, gpu_cache, tmp_path):
    migrate(gpu_cache, tmp_path / "blob", form="mega")
    migrate(root, tmp_path / "a.tar")
    (tmp_path / "log").write_text("Traceback\n")
    for path in (*(tmp_path / name for name in ("blob", "a.tar", "log")), entry / "add_one.ptx"):
        os.truncate(path, 20 << 30)
    for call, why in (
        (lambda: explain(tmp_path / "log"), "over the limit"),
        (lambda: migrate(tmp_path / "blob", tmp_path / "new"), "over the limit"),
        (lambda: migrate(gpu_cache, tmp_path / "a.tar"), "not replaced"),
    ):
        with pytest.raises(CacheDoctorError, match=why):
            call()
    for report in (scan(root), migrate(root, tmp_path / "new")):
        assert "Over the limit" in report.findings[0].message and report.exit_code() == 1
    assert not list((tmp_path / "new").rglob("*.cubin"))


def test_what_a_killed_pack_left_goes_with_the_next(root, entry, tmp_path):
    (entry / "add_one.ptx").write_text(os.urandom(30 << 20).hex())
    out = tmp_path / "out"
    with subprocess.Popen([*CLI, "migrate", root, out / "a.tar.gz"], env=environment()) as packer:
        wait_until(lambda: any(path.stat().st_size for path in out.glob(".*")))
        packer.send_signal(signal.SIGSTOP)
        migrate(fleet.kernels_in(tmp_path / "small", [1]), out / "b.tar")
        while_it_lives = len(os.listdir(out))
        packer.kill()
    migrate(tmp_path / "small", out / "b.tar")
    assert (while_it_lives, os.listdir(out)) == (2, ["b.tar"])


def test_a_dead_commands_scratch_folder_goes_and_a_live_ones_stays(root, entry, tmp_path):
    with scratch_folder() as live:
        shutil.copytree(root, os.path.join(live, "files"))
        dead = shutil.copytree(
            live, os.path.join(os.environ["TMPDIR"], f"cachedoctor-{'0' * 16}.tmp")
        )
        migrate(root, tmp_path / "a.tar")
        assert (os.path.exists(live), os.path.exists(dead)) == (True, False)


def test_an_archive_with_a_skipped_frame_added_is_not_replaced(root, entry, tmp_path):
    migrate(root, path := tmp_path / "a.tar.zst")
    path.write_bytes(path.read_bytes() + b"\x50\x2a\x4d\x18\x04\0\0\0mine")
    with pytest.raises(CacheDoctorError, match="not replaced"):
        migrate(root, path)
