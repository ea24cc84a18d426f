"""Archives that are cut, altered or made to do harm."""

import io
import tarfile
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachedoctor import CacheDoctorError, migrate, scan
from cachedoctor.archives import tar_reader, tar_writer, unpacker
from tests.support import fleet
from tests.support.common import cli, contents, rules, snapshot

FORMS = ["tar", "tar.gz", "tar.zst", "oci"]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    home = tmp_path_factory.mktemp("packed")
    fleet.kernels_in(home / "cache", [1, 2])
    for form in FORMS:
        migrate(home / "cache", home / form, form=form)
    return home


@settings(max_examples=120)
@given(
    st.sampled_from(FORMS), st.floats(0, 1, exclude_max=True), st.integers(0, 255), st.booleans()
)
def test_damage_is_refused_or_changes_nothing(packed, tmp_path_factory, form, where, change, zeros):
    home, data = tmp_path_factory.mktemp("damage"), (packed / form).read_bytes()
    at = int(where * len(data))
    rest = bytes([data[at] ^ change]) + data[at + 1 :] if change else b""
    (home / "bad").write_bytes(data[:at] + (bytes(len(data) - at) if zeros else rest))
    try:
        migrate(home / "bad", home / "new", for_root=packed / "cache")
    except CacheDoctorError as error:
        assert str(home / "bad") in str(error) and not (home / "new").exists()
    else:
        # Padding, for one, holds nothing.
        assert contents(home / "new") == contents(packed / "cache")


def repacked(path, new, change):
    """`change` takes a member's name and bytes, and returns other bytes or None."""
    with (
        tarfile.open(path) as source,
        tarfile.open(new, "w", pax_headers=source.pax_headers) as out,
    ):
        for member in (each for each in source if each.isfile()):
            if (data := change(member.name, source.extractfile(member).read())) is not None:
                member.size = len(data)
                out.addfile(member, io.BytesIO(data))
    return new


@pytest.mark.parametrize(
    ("ending", "change", "words"),
    [
        (".ptx", lambda data: data.upper(), "add_one.ptx does not match its hash"),
        (".ptx", lambda data: None, "add_one.ptx is missing"),
        ("index.json", lambda data: None, "its index is missing"),
        ("index.json", lambda data: data.replace(b"/cache", b"/other"), "fails its own hash"),
        ("index.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "Upgrade"),
        ("index.json", lambda data: b"[" * 10**5, "nested too deeply"),
    ],
)
def test_an_altered_archive_is_named_and_dest_stays(packed, tmp_path, ending, change, words):
    bad = repacked(
        packed / "tar", tmp_path / "bad", lambda n, d: change(d) if n.endswith(ending) else d
    )
    before = snapshot(fleet.kernels_in(tmp_path / "dest", [3]))
    with pytest.raises(CacheDoctorError, match=f"{bad} .*{words}"):
        migrate([packed / "cache", bad], tmp_path / "dest")
    assert snapshot(tmp_path / "dest") == before


def test_somebody_elses_tar_that_is_cut_between_two_files(packed, tmp_path):
    with tarfile.open(tmp_path / "theirs", "w") as archive:
        archive.add(packed / "cache", "cache")
        length = archive.offset
    (tmp_path / "theirs").write_bytes((tmp_path / "theirs").read_bytes()[:length])
    with pytest.raises(CacheDoctorError, match="is cut short"):
        scan(tmp_path / "theirs")


def with_members(packed, path, *members):
    with tarfile.open(path, "w") as archive:
        archive.add(packed / "cache", "cache")
        for name, fields in members:
            member = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    return path


@pytest.mark.parametrize("name", ["../../../../../../out", "{}/out"])
def test_a_name_that_begins_outside_stays_inside(packed, tmp_path, name):
    path = with_members(packed, tmp_path / "a.tar", (name.format(tmp_path), {"size": 1}))
    migrate(path, tmp_path / "new", include_foreign=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "new"]
    assert not any((folder / "out").exists() for folder in tmp_path.parents)


@pytest.mark.parametrize("name", ["cache/../../out", "../a/../../out", "a/" * 50 + "b"])
def test_a_name_that_leads_out(packed, tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr(zipfile.ZipInfo(name), "x")
    for path in (with_members(packed, tmp_path / "a.tar", (name, {"size": 1})), tmp_path / "a.zip"):
        with pytest.raises(CacheDoctorError, match="has a name that"):
            migrate(path, tmp_path / "new", include_foreign=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "a.zip"]


def test_only_regular_files_are_taken(packed, tmp_path):
    (tmp_path / "victim").mkdir()
    (tmp_path / "victim/secret").write_text("mine")
    path = with_members(
        packed,
        tmp_path / "a.tar",
        ("cache/link", {"type": tarfile.SYMTYPE, "linkname": str(tmp_path / "victim")}),
        ("cache/link/secret", {"size": 3}),
        ("cache/hard", {"type": tarfile.LNKTYPE, "linkname": str(tmp_path / "victim/secret")}),
        ("cache/fifo", {"type": tarfile.FIFOTYPE}),
        ("cache/\x1b[2Jdevice", {"type": tarfile.CHRTYPE}),
        ("cache/setuid", {"size": 1, "mode": 0o6777}),
    )
    report = migrate(path, tmp_path / "new", include_foreign=True)
    assert len(report.findings) == 4 and rules(report) == {"unreadable"}
    assert (tmp_path / "victim/secret").read_text() == "mine"
    assert all(p.is_file() or p.is_dir() for p in (tmp_path / "new").rglob("*"))
    assert not (tmp_path / "new/link").is_symlink() and not (tmp_path / "new/hard").exists()
    assert (tmp_path / "new/setuid").stat().st_mode & 0o7111 == 0
    assert "\x1b" not in cli("scan", path).stdout


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (tar_writer.header("big", 65 << 30, 0o644), "more than 64.0 GiB"),
        (
            tar_writer.header("a", 0, 0o644) + tar_writer.header("a/b", 0, 0o644),
            "two things of one name",
        ),
        (tar_writer.header("n" * 300, 0, 0o644), "too long"),
        (tar_writer.comment("x") * 9, "cannot be read"),
        (tar_writer.comment("x" * (2 << 20)), "header of over"),
        (tar_writer.header("a", 0, 0o644) + tar_reader.END + b"more", "goes on after its end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_limits(tmp_path, header, words):
    (tmp_path / "a.tar").write_bytes(header + tar_reader.END)
    with pytest.raises(CacheDoctorError, match=words):
        scan(tmp_path / "a.tar")


def test_a_zip_that_could_fill_the_memory(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_BZIP2) as zipped:
        zipped.writestr("zeros", bytes(1 << 20))
    with pytest.raises(CacheDoctorError, match="another method than deflate"):
        scan(tmp_path / "a.zip")


def test_too_many_files_are_neither_read_nor_written(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(unpacker, "MAX_MEMBERS", 10)
    for source, name in ((packed / "tar", "new"), (packed / "cache", "new.tar")):
        with pytest.raises(CacheDoctorError, match="more than 10 files"):
            migrate(source, tmp_path / name)
    assert list(tmp_path.iterdir()) == []


NAMES = st.lists(st.text("ab\xe9 \n=", min_size=1, max_size=120), min_size=1, max_size=4).map(
    "/".join
)


@given(NAMES, st.binary(max_size=600), st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
def test_our_tar_agrees_with_the_standard_library(name, data, dialect):
    ours = (
        tar_writer.header(name, len(data), 0o644)
        + data
        + tar_writer.padding(len(data))
        + tar_reader.END
    )
    with tarfile.open(fileobj=io.BytesIO(ours)) as archive:
        (member,) = archive.getmembers()
        assert (member.name, archive.extractfile(member).read()) == (name, data)
    member.pax_headers = {}
    theirs = member.tobuf(dialect) + data + tar_writer.padding(len(data)) + tar_reader.END
    reader = tar_reader.TarReader(io.BytesIO(theirs).read)
    assert [(m.name, b"".join(reader.content())) for m in reader.members()] == [(name, data)]
