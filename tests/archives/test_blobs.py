"""Mega-Cache blobs, to and from folders. test_real_jobs.py has torch load them."""

import pytest

from cachedoctor import CacheDoctorError, fix, list_kernels, migrate, scan, undo, why
from cachedoctor.formats import serialized
from cachedoctor.formats.serialized import Record
from cachedoctor.kinds.inductor import graphs, redaction
from tests.support.common import contents, cut, rules, unpack


@pytest.fixture
def blob(tmp_path):
    return unpack("sealed-gpu", tmp_path) / "mega"


def records(path):
    """As a copy has them."""
    return sorted(serialized.parse(redaction.redact_file(path.read_bytes())).records)


def with_groups(path, *groups):
    file = serialized.parse(path.read_bytes())
    path.write_bytes(serialized.render(file._replace(groups=[*file.groups, *groups])))


def test_a_folder_gives_back_every_record_and_has_the_kernels(blob, tmp_path):
    (root,) = graphs.read(str(blob)).roots
    report = migrate(blob, tmp_path / "folder")
    assert report.findings == [] and report.roots[0].kernels == len(list_kernels(blob).kernels) > 0
    migrate(tmp_path / "folder", tmp_path / "again", form="mega", for_root=root)
    assert records(tmp_path / "again") == records(blob)
    assert why([tmp_path / "folder", blob]).misses == []


def test_for_root_takes_the_old_root_out_of_every_graph(gpu_cache, tmp_path):
    migrate(gpu_cache.parent, tmp_path / "blob", form="mega", for_root="/opt/cache")
    assert graphs.read(str(tmp_path / "blob")).roots == {"/opt/cache"}
    assert b"swordfish" not in (tmp_path / "blob").read_bytes()


def test_a_blob_that_was_saved_twice(blob, tmp_path):
    (first,) = (record for record in records(blob) if record.type == b"inductor")
    with_groups(blob, [first._replace(key=b"f" + b"a" * 51)])
    everything, before = records(blob), blob.read_bytes()
    assert rules(scan(blob)) == {"blob-saved-twice"}
    assert "saved twice" in migrate(blob, tmp_path / "whole", form="mega").notes[0]
    assert rules(fix(blob)) == set()
    for path in (blob, tmp_path / "whole"):
        assert records(path) == everything and rules(scan(path)) == set()
    undo(blob)
    assert blob.read_bytes() == before


def test_records_that_stand_for_no_file_pass_only_into_a_blob(blob, tmp_path):
    with_groups(blob, [Record(b"triton_runtime", b"abc", b"opaque")])
    migrate(blob, tmp_path / "again", form="mega")
    assert records(tmp_path / "again") == records(blob)
    assert "1 item" in migrate(blob, tmp_path / "folder").notes[0]


@pytest.mark.parametrize("key", [b"../../escaped.best_config", b"/tmp/escaped.best_config"])
def test_a_key_that_leads_out_of_the_root(blob, tmp_path, key):
    with_groups(blob, [Record(b"autotune", key, b"{}")])
    assert rules(scan(blob)) == {"artifact-corrupt"}
    with pytest.raises(CacheDoctorError, match="leads out"):
        migrate(blob, tmp_path / "new", form="mega")


def test_a_cut_blob_changes_nothing(blob, tmp_path):
    cut(blob)
    before = contents(tmp_path)
    with pytest.raises(CacheDoctorError, match=f"{blob} is cut short"):
        migrate(blob, tmp_path / "new")
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


def test_a_cache_with_no_graph_makes_no_blob(root, entry, tmp_path):
    with pytest.raises(CacheDoctorError, match="no graph"):
        migrate(root, tmp_path / "blob", form="mega")
    assert not (tmp_path / "blob").exists()
