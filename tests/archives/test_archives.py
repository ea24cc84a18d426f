"""Archives that we write, and those of other people."""

import json
import os
import shutil
import tarfile
import zipfile
from functools import partial

import pytest

import cachedoctor
from cachedoctor import CacheDoctorError, fix, list_kernels, migrate, prune, scan, verify, why
from cachedoctor.archives import archive
from cachedoctor.system import disk
from tests.support import caches, fleet
from tests.support.common import (
    CLI,
    FIXTURES,
    age,
    as_copied,
    cli,
    cli_json,
    contents,
    cut,
    one,
    rules,
    run,
    snapshot,
    unpack,
)
from tests.support.pasting import commands_in, paste

FORMS = ["tar", "tar.gz", "tar.zst", "oci"]


def cache_files(root):
    return {name: digest for name, digest in as_copied(root).items() if name != ".env"}


@pytest.mark.parametrize("form", FORMS)
def test_a_round_trip_gives_what_a_copy_does_without_the_secret(gpu_cache, tmp_path, form):
    migrate(gpu_cache, tmp_path / "copy", for_root="/opt/cache")
    before = snapshot(gpu_cache)
    report = migrate(gpu_cache, tmp_path / "packed", form=form)
    assert snapshot(gpu_cache) == before and "left out: 1" in report.notes[0]
    migrate(tmp_path / "packed", tmp_path / "new", for_root="/opt/cache", include_foreign=True)
    assert contents(tmp_path / "new") == cache_files(tmp_path / "copy")


@pytest.mark.parametrize("name", caches.NAMES)
def test_every_kind_of_cache_comes_back_whole(name, tmp_path, bare_python):
    migrate = partial(cachedoctor.migrate, python=bare_python)
    source = caches.place(name, tmp_path)
    copied = migrate(source, tmp_path / "copy", for_root="/opt/cache")
    migrate(source, tmp_path / "packed.tar", for_root="/opt/cache")
    unpacked = migrate(tmp_path / "packed.tar", tmp_path / "new", for_root="/opt/cache")
    assert contents(tmp_path / "new").items() <= contents(tmp_path / "copy").items()
    assert sum(r.files for r in unpacked.roots) == sum(r.files for r in copied.roots) > 0
    assert rules(unpacked) == rules(copied)


def test_foreign_files_travel_only_when_both_sides_ask(gpu_cache, tmp_path):
    (gpu_cache / "db").mkdir()
    migrate(gpu_cache, tmp_path / "plain.tar")
    assert b"swordfish" not in (tmp_path / "plain.tar").read_bytes()
    with tarfile.open(tmp_path / "plain.tar") as archive:
        assert not {"db", ".env"} & set(archive.getnames())
    migrate(gpu_cache, tmp_path / "all.tar", include_foreign=True)
    migrate(tmp_path / "all.tar", tmp_path / "without")
    migrate(tmp_path / "all.tar", tmp_path / "with", include_foreign=True)
    assert not (tmp_path / "without/.env").exists()
    assert (tmp_path / "with/.env").read_text() == fleet.PASSWORD


@pytest.mark.parametrize("form", [*FORMS, "mega"])
def test_the_same_cache_gives_the_same_bytes(gpu_cache, tmp_path, form):
    other = tmp_path / "elsewhere"
    for path in sorted(gpu_cache.rglob("*"), reverse=True):
        if path.is_file():
            (other / path.relative_to(gpu_cache)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, other / path.relative_to(gpu_cache)).chmod(0o600)
    age(other, 3)
    migrate(gpu_cache, tmp_path / "one", form=form, for_root="/opt/cache", jobs=1)
    migrate(other, tmp_path / "two", form=form, for_root="/opt/cache")
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.zst"])
def test_tar_opens_it_for_the_root_that_it_names(gpu_cache, tmp_path, suffix):
    if suffix == "tar.zst" and not shutil.which("zstd"):
        pytest.skip("zstd is not installed")
    new, path = tmp_path / "caf\xe9 here", tmp_path / f"cache.{suffix}"
    new.mkdir()
    migrate(gpu_cache, path, for_root=new)
    done = run("tar", "-xf", path, "-C", new)
    assert (done.returncode, done.stderr) == (0, "")
    index = json.loads((new / ".cachedoctor.index.json").read_text())
    assert (index["version"], index["root"]) == (1, str(new))
    assert index["files"].items() < contents(new).items()
    assert rules(scan(new, deep=True)) == rules(scan(gpu_cache, deep=True))


def test_through_a_pipe(gpu_cache, tmp_path):
    for options in ([], ["--as", "tar.zst"], ["--as", "oci"], ["--as", "mega"]):
        packed = run(*CLI, "migrate", gpu_cache, "-", *options, text=False)
        assert b"<stdout> (Inductor" in packed.stderr
        new = tmp_path / f"{options}"
        done = run(*CLI, "migrate", "-", new, input=packed.stdout, text=False)
        assert done.returncode == 0 and list(new.glob("fxgraph/*/*/*"))
        assert scan(new).roots[0].kernels == (6 if "mega" in options else 9)
    done = run("bash", "-c", '"${@:2}" list <(tar -cz -C "$1" .)', "-", gpu_cache, *CLI)
    assert "and 9 kernels." in done.stdout, done.stderr


def test_every_reader_names_the_archive_and_not_its_scratch_copy(gpu_cache, tmp_path, bare_python):
    path = tmp_path / "no suffix"
    migrate(gpu_cache, path, form="tar.zst")
    inside = f"{path}/triton/0/"
    assert [(root.path, root.kernels) for root in scan(path).roots] == [(str(path), 9)]
    assert rules(scan(path)) == rules(scan(gpu_cache))
    assert "manifest-stale" in rules(scan(path, for_root="/opt/cache"))
    listed = list_kernels(path)
    assert all(kernel.path.startswith(inside) for kernel in listed.kernels) and not listed.last_used
    checked = verify(path, no_launch=True, python=bare_python).kernels
    assert len(checked) == 9 and all(kernel.path.startswith(inside) for kernel in checked)
    assert (
        why([gpu_cache, path]).to_json()
        == why([gpu_cache, shutil.copy(path, tmp_path / "b")]).to_json()
    )
    report = cli_json("preflight", path, "--python", bare_python, "--ignore", "torch-missing")
    assert report["roots"][0]["kernels"] == 9 and "cachedoctor-" not in json.dumps(
        report["findings"]
    )


@pytest.mark.parametrize("form", ["gztar", "xztar", "bztar", "zip"])
def test_somebody_elses_archive(gpu_cache, tmp_path, form):
    path = shutil.make_archive(tmp_path / "theirs", form, tmp_path, "node")
    assert rules(scan(path)) == rules(scan(gpu_cache))
    migrate(gpu_cache, tmp_path / "copy", for_root="/opt/cache")
    migrate(path, tmp_path / "new", for_root="/opt/cache")
    assert contents(tmp_path / "new") == cache_files(tmp_path / "copy")


def test_an_unpacked_folder_brings_only_what_a_copy_of_it_would(gpu_cache, tmp_path):
    first, second, *_ = sorted(gpu_cache.glob("triton/0/*"))
    (first / "notes.txt").write_text("mine")
    cut(one(second, "*.cubin"))
    graph = min(gpu_cache.glob("fxgraph/*/*/*"))
    (graph.parent / "notes.txt").write_text("mine")
    path = shutil.make_archive(tmp_path / "theirs", "tar", gpu_cache)
    migrate(gpu_cache, tmp_path / "copy", for_root="/opt/cache")
    migrate(path, tmp_path / "new", for_root="/opt/cache")
    kept = {n: each for n, each in cache_files(tmp_path / "copy").items() if "notes" not in n}
    assert contents(tmp_path / "new") == kept
    assert not (tmp_path / "new/triton/0" / second.name).exists()


@pytest.mark.parametrize("dialect", ["gnu", "pax", "oldgnu"])
def test_what_gnu_tar_writes_with_long_names_and_hard_links(gpu_cache, tmp_path, dialect):
    first, second = sorted(gpu_cache.rglob("*.ttir"))[:2]
    second.unlink()
    os.link(first, second)
    run("tar", f"--format={dialect}", "-cf", tmp_path / "a.tar", "-C", gpu_cache, ".", check=True)
    migrate(tmp_path / "a.tar", tmp_path / "new", for_root=gpu_cache)
    assert contents(tmp_path / "new") == cache_files(gpu_cache)


def test_a_tarball_of_vllms_folder_takes_the_place_of_its_root(tmp_path):
    unpack("vllm-0.32-cpu", tmp_path / "home")
    path = shutil.make_archive(tmp_path / "theirs", "tar", tmp_path, "home/vllm_aot")
    migrate(path, tmp_path / "new")
    assert one(tmp_path / "new/torch_compile_cache", "model")


def test_a_zip_from_powershell_on_standard_input(root, entry, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        for path in entry.iterdir():
            zipped.writestr(f"cache\\{entry.name}\\{path.name}", path.read_bytes())
    done = run(*CLI, "list", "-", input=(tmp_path / "a.zip").read_bytes(), text=False)
    assert b"with 1 kernel." in done.stdout


def test_a_fault_in_a_packed_cache_has_a_cure_that_works(root, entry, tmp_path):
    fleet.kernels_in(root, [1])
    cut(one(entry, "*.cubin"))
    path = shutil.make_archive(tmp_path / "their s", "gztar", root)
    done = cli("scan", path)
    assert done.returncode == 1 and "binary-corrupt" in done.stdout
    for line in commands_in(done.stdout):
        assert paste(line).returncode == 0, line
    mended = scan(path + ".unpacked")
    assert (mended.findings, mended.roots[0].kernels) == ([], 1)


def test_missing_ok_hides_no_file(root, entry, tmp_path):
    migrate(root, tmp_path / "a.tar")
    assert migrate(tmp_path / "a.tar", tmp_path / "new", missing_ok=True).roots[0].kernels == 1
    (tmp_path / "page.tar.gz").write_text("<html>403 Forbidden</html>")
    (tmp_path / "empty.tar").touch()
    shutil.make_archive(tmp_path / "logs", "tar", FIXTURES / "logs/tools")
    for name in ("page.tar.gz", "empty.tar", "logs.tar"):
        for command in (scan, fix, list_kernels):
            with pytest.raises(CacheDoctorError, match=name):
                command(tmp_path / name, missing_ok=True)
    with pytest.raises(CacheDoctorError, match="needs a folder"):
        prune(tmp_path / "a.tar", max_size=0, missing_ok=True)


def test_dest_replaces_only_what_we_wrote(root, entry, tmp_path):
    theirs = shutil.make_archive(tmp_path / "theirs", "gztar", root)
    before = contents(tmp_path)
    for name, form in ((theirs, None), (root, "tar"), (root / "a.tar", None), ("a.zip", None)):
        with pytest.raises(CacheDoctorError):
            migrate(root, tmp_path / name, form=form)
    assert migrate(root, tmp_path / "ours.tar.zst", dry_run=True).actions
    assert contents(tmp_path) == before
    migrate(root, tmp_path / "ours.tar.zst")
    more = fleet.kernels_in(tmp_path / "more", [1, 2])
    ours = tmp_path / "ours.tar.zst"
    ours.chmod(0o600)
    migrate([root, more], ours)
    assert scan(ours).roots[0].kernels == 3 and ours.stat().st_mode & 0o777 == 0o600
    migrate(root, tmp_path / "image.tar", form="oci")
    before = contents(tmp_path)
    for sources, name in (([ours, more], ours), (root, tmp_path / "image.tar")):
        with pytest.raises(CacheDoctorError, match=r"SRC too|is no archive"):
            migrate(sources, name)
    assert "stays as it is" in migrate(tmp_path / "no cache", ours, missing_ok=True).notes[0]
    assert contents(tmp_path) == before


@pytest.mark.parametrize("form", ["tar.gz", "oci"])
def test_one_of_ours_with_foreign_files_is_never_replaced(root, entry, tmp_path, form):
    packed = tmp_path / "packed"
    migrate(root, packed, form=form)
    (root / "weights.bin").write_bytes(b"the only copy")
    assert (
        "This replaced the earlier packed."
        in migrate(root, packed, form=form, include_foreign=True).notes
    )
    with pytest.raises(CacheDoctorError, match="holds foreign files"):
        migrate(root, packed, form=form)
    migrate(packed, tmp_path / "back", include_foreign=True)
    assert (tmp_path / "back/weights.bin").read_bytes() == b"the only copy"


DAMAGE = "printf XXXX | dd of=packed bs=1 conv=notrunc seek="


@pytest.mark.parametrize(
    ("form", "change"),
    [
        ("tar", "tar -rf packed thesis.txt"),
        ("oci", "tar -rf packed thesis.txt"),
        ("tar", "tar -rf packed thesis.txt && truncate -s -10000 packed"),
        ("tar", "truncate -s 1024 packed && tar -c thesis.txt >> packed"),
        ("tar", "tar -c thesis.txt >> packed"),
        ("tar.gz", "tar -cz thesis.txt >> packed"),
        ("tar.gz", "tar -cz thesis.txt >> packed && truncate -s -9 packed"),
        ("tar.zst", "cat thesis.txt >> packed"),
        ("tar", f"tar -rf packed thesis.txt && {DAMAGE}1030"),
        ("oci", f"tar -rf packed thesis.txt && {DAMAGE}2050"),
        ("tar.gz", f"{DAMAGE}2000 && tar -cz thesis.txt >> packed"),
    ],
)
def test_one_of_ours_that_was_added_to_is_never_replaced(root, entry, tmp_path, form, change):
    migrate(root, tmp_path / "packed", form=form)
    (tmp_path / "thesis.txt").write_text("the only copy\n" * 2000)
    assert run("sh", "-c", change, cwd=tmp_path).returncode == 0
    before = contents(tmp_path)
    for dry_run in (True, False):
        with pytest.raises(CacheDoctorError, match="not replaced"):
            migrate(root, tmp_path / "packed", form=form, dry_run=dry_run)
    assert contents(tmp_path) == before


def test_a_blob_is_replaced_unless_it_was_added_to(tmp_path):
    root, blob = unpack("inductor-losses", tmp_path), tmp_path / "blob"
    migrate(root, blob, form="mega")
    whole = blob.read_bytes()
    damaged = whole[:20000] + b"XXXX" + whole[20004:]
    tails = (b"\n", b"the only copy\n" * 100, bytes(512), whole)
    for content in (start + tail for start in (whole, damaged) for tail in tails):
        blob.write_bytes(content)
        with pytest.raises(CacheDoctorError, match="not replaced"):
            migrate(root, blob, form="mega")
        assert blob.read_bytes() == content
    for content in (whole, whole[: len(whole) // 2]):
        blob.write_bytes(content)
        assert "This replaced the earlier blob." in migrate(root, blob, form="mega").notes


@pytest.mark.parametrize("form", ["tar", "tar.gz", "tar.zst", "oci"])
def test_one_of_ours_that_was_cut_short_is_replaced(tmp_path, form):
    root, packed = unpack("inductor-losses", tmp_path), tmp_path / "packed"
    migrate(root, packed, form=form)
    size = packed.stat().st_size
    for lost in (1, 50, 1024, 1500, 4000, size // 2):
        os.truncate(packed, size - lost)
        migrate(root, packed, form=form)
        assert packed.stat().st_size == size


@pytest.mark.parametrize("existed", [False, True])
def test_a_file_that_comes_while_packing_is_kept(root, entry, tmp_path, monkeypatch, existed):
    packed = tmp_path / "out" / "packed.tar"
    if existed:
        migrate(root, packed)
    monkeypatch.setattr(disk, "sync", lambda _: packed.write_text("the only copy"))
    with pytest.raises(CacheDoctorError, match="not replaced"):
        migrate(root, packed)
    assert packed.read_text() == "the only copy" and os.listdir(packed.parent) == [packed.name]


def test_of_two_saves_at_once_the_later_one_wins(root, entry, tmp_path, monkeypatch):
    packed, rival = tmp_path / "packed.tar", tmp_path / "rival.tar"
    migrate(unpack("inductor-losses", tmp_path), rival)
    monkeypatch.setattr(disk, "sync", lambda _: rival.rename(packed))
    migrate(root, packed)
    assert scan(packed).roots[0].kernels == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_replaced_archive_keeps_its_owner_and_mode(root, entry, tmp_path):
    packed = tmp_path / "packed.tar"
    migrate(root, packed)
    os.chown(packed, 1234, 1234)
    packed.chmod(0o600)
    migrate(root, packed)
    assert (packed.stat().st_uid, packed.stat().st_mode & 0o777) == (1234, 0o600)


def test_a_folder_that_the_release_made_under_such_a_name_stays_one(root, entry, tmp_path):
    (tmp_path / "out.tar.gz").mkdir()
    migrate(root, tmp_path / "out.tar.gz")
    assert (tmp_path / "out.tar.gz" / entry.name).is_dir()


def test_a_kernel_that_is_pruned_meanwhile_is_left_out_whole(root, entry, tmp_path, monkeypatch):
    fleet.kernels_in(root, [1])
    write = archive.write
    monkeypatch.setattr(archive, "write", lambda *a: (one(entry, "*.ptx").unlink(), write(*a))[1])
    report = migrate(root, tmp_path / "a.tar")
    assert [action.action for action in report.actions].count("leave") == 1
    assert entry.name.encode() not in (tmp_path / "a.tar").read_bytes()
    assert scan(tmp_path / "a.tar").roots[0].kernels == report.roots[0].kernels == 1


def test_a_full_disk_leaves_no_half_of_anything(gpu_cache, tmp_path, mount):
    small = mount("tmpfs", options="size=1m")
    migrate(gpu_cache, tmp_path / "a.tar")
    for source, name in ((gpu_cache, "a.tar"), (tmp_path / "a.tar", "new")):
        with pytest.raises(CacheDoctorError, match="No space"):
            migrate(source, small / name)
    assert list(small.iterdir()) == []


def test_names_are_shortened_for_the_file_system_that_it_is_unpacked_on(gpu_cache, tmp_path, mount):
    encrypted = mount("passthrough", backing=tmp_path / "node", name_limit=143)
    migrate(gpu_cache, tmp_path / "a.tar")
    report = migrate(tmp_path / "a.tar", encrypted / "new")
    assert report.roots[0].kernels == 9 and any(action.needs_hook for action in report.actions)


def test_what_version_1_stored_opens_whole(tmp_path):
    stored = unpack("shipped-v1", tmp_path)
    for name in ("cache.tar.zst", "image.tar"):
        migrate(stored / name, tmp_path / name, form="folder", for_root="/opt/cache")
        assert contents(tmp_path / name) == fleet.shipped_files(stored)


def test_list_does_not_advise_pruning_an_archive(root, entry, tmp_path):
    migrate(root, tmp_path / "packed.tar")
    age(root, 90)
    lines = commands_in(cli("list", tmp_path / "packed.tar", root).stdout)
    assert lines and not any("packed.tar" in line for line in lines)
    assert all(paste(line).returncode == 0 for line in lines)
