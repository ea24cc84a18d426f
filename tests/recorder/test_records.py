"""The format of records, their bounds, and what damaged ones do."""

import gzip
import json
import os
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachedoctor import CacheDoctorError, list_kernels, migrate, prune, scan, why
from cachedoctor.core.records import read_use
from cachedoctor.recorder import records
from cachedoctor.recorder.names import FOLDERS, TRITON_FOLDER
from tests.support.common import CLI, WORKLOADS, age, contents, one, run, unpack
from tests.support.variants import causes


@pytest.fixture
def stored(tmp_path):
    """Two kernels that differ in a constant. The one with 256 was used again later."""
    return unpack("records-v1", tmp_path)


def events_in(folder):
    return [e for path in folder.glob("*.use") for e in records.parse_use(path.read_bytes())[1]]


def test_version_1_opens(stored):
    assert causes(why(stored).to_json()["misses"]) == ["changed the constant BLOCK: 128 -> 256"]
    age(stored, 365 * 50)
    listed = list_kernels(stored, sort="used").to_json()["kernels"]
    assert [kernel["last_used"] for kernel in listed] == [
        "2026-12-25T20:41:19+00:00",
        "2026-12-25T20:41:16+00:00",
    ]


def test_records_are_cache_and_travel(stored, tmp_path):
    (stored / ".cachedoctor/server.key").write_text("not ours")
    (summary,) = scan(stored).roots
    assert (summary.kind, summary.foreign_files) == ("triton", 1)
    for _ in range(2):
        assert migrate(stored, tmp_path / "copy").findings == []
    assert contents(tmp_path / "copy/.cachedoctor") == contents(stored / ".cachedoctor")
    prune(stored, max_size=0)
    assert list(contents(stored)) == [".cachedoctor/server.key"]


def test_a_later_version_makes_use_unknown(stored):
    (stored / ".cachedoctor/1-0123456789ab.use").write_text('{"version": 2}\n')
    with pytest.raises(CacheDoctorError, match="later release"):
        prune(stored, unused_for="0s")


def test_many_jobs_leave_few_files_and_forget_no_use(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_KEYS_BYTES", 3 * 4096)
    (tmp_path / "notes.use").write_text("not ours")
    for number in range(200):
        writer, name = records.Writer(str(tmp_path), {}, is_bounded=True), f"{number:064x}"
        writer.add_key({"id": name})
        for each in (name, "daily"):
            writer.add({"layer": "", "id": each, "outcome": "used", "time": number})
        age(tmp_path, 1)
        assert len(list(tmp_path.glob("*.use"))) <= records.MAX_USE_FILES + 2
    last = {}
    for event in sorted(events_in(tmp_path), key=lambda event: event["time"]):
        last[event["id"]] = event["time"]
    del last["hour-0"]
    assert last == {**{f"{number:064x}": number for number in range(200)}, "daily": 199}
    assert len(list(tmp_path.glob("*.key"))) <= 3 + records.MAX_USE_FILES
    assert (tmp_path / "notes.use").read_text() == "not ours"


def test_a_merge_while_reading_hides_no_use(tmp_path):
    for number in range(records.MAX_USE_FILES + 1):
        writer = records.Writer(str(tmp_path), {}, is_bounded=False)
        writer.add({"layer": "", "id": str(number), "outcome": "used", "time": 1})
    age(tmp_path, 1)
    reader = read_use(str(tmp_path))
    first = next(reader)
    records.keep_small(str(tmp_path))
    assert one(tmp_path, "*")
    ids = {event["id"] for record in (first, *reader) for event in record.events}
    assert len(ids - {"hour-0"}) == records.MAX_USE_FILES + 1


def test_a_writer_whose_file_was_taken_begins_another(tmp_path):
    writer = records.Writer(str(tmp_path), {}, is_bounded=True)
    one(tmp_path, "*.use").unlink()
    writer.add({"layer": "", "id": "a", "outcome": "used", "time": time.time()})
    assert [event["id"] for event in events_in(tmp_path)] == ["a"]


@pytest.mark.parametrize("obstacle", ["file", "link", "full"])
def test_no_failure_to_record_reaches_the_job(request, tmp_path, judges, triton_site, obstacle):
    is_full = obstacle == "full"
    root = (
        request.getfixturevalue("mount")("tmpfs", options="size=1m") if is_full else tmp_path / "c"
    )
    judges().fill(root, "add_one")
    (tmp_path / "elsewhere").mkdir()
    if is_full:
        run("sh", "-c", 'cat /dev/zero > "$0"', root / "filler")
    elif obstacle == "link":
        for name in FOLDERS:
            os.symlink(tmp_path / "elsewhere", root / name)
    else:
        (root / TRITON_FOLDER).write_text("")
    job = [sys.executable, WORKLOADS / "compile_once.py", "cuda:90", "add_one"]
    env = {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
    done = run(*CLI, "run", "--record", "--", *job, env=env | {"CACHEDOCTOR_STATE_DIR": "/proc/no"})
    assert (done.returncode, done.stdout) == (0, "HIT\n")
    assert done.stderr == "cachedoctor: repaired 0, compiled 0.\n"
    assert not any((tmp_path / "elsewhere").iterdir())


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)
FIELDS = ["layer", "id", "time", "parts", "name", "file", "line", "source", "inputs", "outcome"]


@settings(max_examples=60)
@given(field=st.sampled_from(FIELDS), value=JSON, length=st.integers(0, 400))
def test_damaged_records_are_passed_over(tmp_path_factory, field, value, length):
    root = unpack("records-v1", tmp_path_factory.mktemp("damaged"))
    key, use = (min(root.glob(f".cachedoctor/*.{suffix}")) for suffix in ("key", "use"))
    fields = json.loads(gzip.decompress(key.read_bytes()))
    key.write_bytes(gzip.compress(json.dumps({**fields, field: value}).encode()))
    event = {**events_in(use.parent)[0], field: value}
    use.write_bytes(use.read_bytes()[:length] + b"\n" + json.dumps(event).encode())
    assert len(why(root).to_json()["misses"]) <= 1
    assert len(list_kernels(root).to_json()["kernels"]) == 2
