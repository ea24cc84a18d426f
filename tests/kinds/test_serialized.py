"""Real sealed files from a GPU, given as a PATH. tests/gpu loads the rewritten ones."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachedoctor import CacheDoctorError, fix, migrate, prune, scan, undo
from cachedoctor.formats import serialized
from cachedoctor.kinds.inductor import graphs, redaction
from tests.support.common import contents, cut, rules, unpack

FORMS = ["mega", "binary", "aot"]


@pytest.fixture
def saved(tmp_path):
    return unpack("sealed-gpu", tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_the_old_root_is_rewritten_only_for_a_root_that_is_named(saved, form):
    path, before = saved / form, contents(saved)
    (note,) = fix(path, deep=True).findings
    assert note.severity == "info" and contents(saved) == before
    assert rules(scan(path, for_root="/opt/cache")) == {"graph-stale"}
    assert fix(path, for_root="/opt/cache", deep=True).findings == []
    assert graphs.read(str(path)).roots == {"/opt/cache"}
    undo(path)
    assert contents(saved) == before


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_file_is_caught_and_a_sound_one_is_never_pruned(saved, form):
    assert prune(saved / form, max_size=0, kernel="*").actions == []
    cut(saved / form)
    assert rules(scan(saved / form)) == {"artifact-corrupt"}


def test_a_blob_loses_only_the_graph_that_cannot_be_moved(saved):
    def types(path):
        return [
            record.type for group in serialized.parse(path.read_bytes()).groups for record in group
        ]

    before = types(saved / "wrapped")
    (action,) = fix(saved / "wrapped", for_root="/opt/cache").actions
    assert action.costs_a_compile and "has to compile again" in action.message
    assert types(saved / "wrapped") == [each for each in before if each != b"inductor"] != []


def test_a_cut_pickle_under_a_good_checksum(saved):
    file = serialized.with_pickles(
        serialized.parse((saved / "mega").read_bytes()), lambda data: data[:-9]
    )
    (saved / "mega").write_bytes(serialized.render(file))
    assert rules(scan(saved / "mega")) == {"artifact-corrupt"}


def test_files_in_a_folder_and_other_pickles_are_the_users(saved):
    (saved / "weights").write_bytes(pickle.dumps({"signature": 1, "torch._dynamo": 2}))
    for path in (saved, saved / "weights"):
        with pytest.raises(CacheDoctorError, match="holds no cache"):
            fix(path)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return [
        path.read_bytes()
        for path in sorted(unpack("sealed-gpu", tmp_path_factory.mktemp("s")).iterdir())
    ]


@settings(max_examples=60)
@given(st.integers(0, 3), st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_any_cut_or_changed_byte_is_refused(originals, which, where, change):
    data = originals[which]
    assert serialized.render(serialized.parse(data)) == data
    at = int(where**4 * len(data))
    damaged = data[:at] + bytes([data[at] ^ change]) + data[at + 1 :] if change else data[:at]
    with pytest.raises(ValueError):
        serialized.parse(damaged)


def test_the_copy_of_a_standalone_artifact_loses_only_its_variables(saved, tmp_path):
    report = migrate(saved / "binary", tmp_path / "backup")
    assert rules(report, "info") == {"graph-stale"}
    assert (tmp_path / "backup/binary").read_bytes() == redaction.redact_file(
        (saved / "binary").read_bytes()
    )
