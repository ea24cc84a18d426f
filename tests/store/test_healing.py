"""A store takes a later compile in place of its own, and keeps what nodes use."""

import json
import random
import shutil
import time

import pytest

from cachedoctor import compact, fingerprint, list_store, pull, push
from cachedoctor.formats.elf import Elf
from tests.support import fleet, secrets
from tests.support.common import contents, one, run, unpack
from tests.support.cpu_job import WARM
from tests.support.fleet import GPU_HOST

HOST = {"fingerprint": GPU_HOST}


def spoil(path):
    """No check can tell. The machine code is never run."""
    data = bytearray(path.read_bytes())
    text = next(each for each in Elf(bytes(data)).sections if each.name.startswith(".text"))
    data[text.offset + 16] ^= 0xFF
    path.write_bytes(data)


def pulled_binary(store, folder):
    pull(store, folder, **HOST)
    return one(folder, "daily.cubin").read_bytes()


@pytest.fixture
def poisoned(store, judges, root):
    spoil(one(judges().fill(root, "daily"), "daily.cubin"))
    assert push(root, store, **HOST).transfer.kernels == 1
    return store


def test_a_later_compile_replaces_a_bad_kernel_for_good(poisoned, judges, root, tmp_path):
    bad = pulled_binary(poisoned, tmp_path / "early")
    good = one(judges().fill(tmp_path / "healer", "daily"), "daily.cubin").read_bytes()
    assert push(tmp_path / "healer", poisoned, **HOST).transfer.kernels == 1
    for step in ("before", "after"):
        run("cp", "-r", tmp_path / "early", tmp_path / f"copy {step}")
        for node in (root, tmp_path / "early", tmp_path / f"copy {step}"):
            assert push(node, poisoned, **HOST).transfer.entries == 0
        assert pulled_binary(poisoned, tmp_path / step) == good != bad
        assert judges()(tmp_path / step, "daily") == "HIT"
        assert compact(poisoned).transfer.entries == 1


def test_damage_to_a_pulled_kernel_replaces_nothing(folder_store, judges, root, tmp_path):
    push(judges().fill(root, "daily"), folder_store, **HOST)
    good = pulled_binary(folder_store, tmp_path / "node")
    spoil(one(tmp_path / "node", "daily.cubin"))
    assert push(tmp_path / "node", folder_store, **HOST).transfer.entries == 0
    assert pulled_binary(folder_store, tmp_path / "new") == good


def test_a_second_sound_compile_sends_nothing(folder_store, judges, tmp_path, version):
    for node, sent in (("first", 1), ("second", 0)):
        root = judges(version).fill(tmp_path / node, "daily")
        assert push(root, folder_store, **HOST).transfer.entries == sent


@pytest.mark.slow
def test_a_cpu_kernel_heals_too(folder_store, cpu_job, tmp_path):
    host = {"fingerprint": fingerprint()}
    spoil(one(cpu_job.root, "*.main.so"))
    push(cpu_job.root, folder_store, **host)
    assert cpu_job.report(tmp_path / "healer")["compiles"] == 1
    sent = push(tmp_path / "healer", folder_store, **host).transfer
    assert (sent.entries, sent.graphs) == (1, 0)
    pull(folder_store, tmp_path / "new", **host)
    libraries = {one(tmp_path / node, "*.main.so").read_bytes() for node in ("new", "healer")}
    assert len(libraries) == 1 and cpu_job.report(tmp_path / "new") == WARM


@pytest.mark.parametrize("options", ["strictatime", "noatime"])
def test_what_a_node_uses_does_not_expire(store, judges, root, clock, mount, tmp_path, options):
    push(judges().fill(root, "daily", "unused"), store, **HOST)
    node = mount("tmpfs", options=options) / "cache"
    pull(store, node, **HOST)
    for day in (20, 40):
        clock.go_to(day)
        with clock.stamping(node):
            assert judges()(node, "daily") == "HIT"
        assert push(node, store, **HOST).transfer.entries == 0
    for _ in range(2):
        compact(store, older_than="30d")
    pull(store, tmp_path / "new", **HOST)
    # Where a hit leaves no trace, all that the node holds may be in use.
    expected = ["HIT", "HIT" if options == "noatime" else "MISS"]
    assert [judges()(tmp_path / "new", name) for name in ("daily", "unused")] == expected
    clock.go_to(80)
    assert compact(store, older_than="30d").transfer.entries == 0


def test_all_that_a_graph_needs_is_renewed_with_it(folder_store, cpu_job, clock, mount, tmp_path):
    host, node = {"fingerprint": fingerprint()}, mount("tmpfs", options="strictatime") / "cache"
    push(cpu_job.root, folder_store, **host)
    pull(folder_store, node, **host)
    clock.go_to(40)
    with clock.stamping(node):
        assert cpu_job.report(node) == WARM
    push(node, folder_store, **host)
    compact(folder_store, older_than="30d")
    pull(folder_store, tmp_path / "new", **host)
    libraries = set((tmp_path / "new").rglob("*.so"))
    assert cpu_job.report(tmp_path / "new") == WARM
    assert set((tmp_path / "new").rglob("*.so")) == libraries


def test_a_renewal_that_cannot_be_read_may_be_of_any_entry(folder_store, clock, root, tmp_path):
    clock.go_to(-40)
    push(fleet.kernels_in(root, [1]), folder_store, **HOST)
    clock.go_to(0)
    (one(tmp_path, "*.tar.zst").parent / "1700000000-0123456789abcdef.used.zst").write_text("cut")
    assert compact(folder_store, older_than="30d").transfer.entries == 1


def test_compaction_takes_the_variables_out_of_an_earlier_releases_packs(tmp_path):
    stored = unpack("shipped-v1", tmp_path)
    before = secrets.variables_in(stored / "store")
    assert before and compact(stored / "store").exit_code() == 0
    assert secrets.variables_in(stored / "store") == set()
    assert not compact(stored / "store").actions
    host = stored / "fingerprint.json"
    pull(stored / "store", tmp_path / "new", fingerprint=host, for_root="/opt/cache")
    assert contents(tmp_path / "new") == fleet.shipped_files(stored)


def test_what_revision_2_stored_opens_whole(tmp_path, clock):
    stored = unpack("renewed-v1", tmp_path)
    facts = json.loads((stored / "expected.json").read_text())
    pull(stored / "store", tmp_path / "new", for_root="/opt/cache", **HOST)
    assert contents(tmp_path / "new") == facts["files"]
    shutil.rmtree(tmp_path / "new")
    clock.go_to((facts["renewed"] - time.time()) / 86400)
    assert compact(stored / "store", older_than="30d").transfer.entries == 1


def test_a_plain_copy_of_an_older_compile_is_no_later_one(folder_store, judges, root, tmp_path):
    spoil(one(judges().fill(root, "daily"), "daily.cubin"))
    good = one(judges().fill(tmp_path / "good", "daily"), "daily.cubin").read_bytes()
    push(tmp_path / "good", folder_store, **HOST)
    run("cp", "-r", root, tmp_path / "copy")
    report = push(tmp_path / "copy", folder_store, **HOST)
    assert "Not sent, though their code differs: 1 entry." in " ".join(report.notes)
    assert pulled_binary(folder_store, tmp_path / "new") == good


def test_a_limit_on_size_keeps_what_was_used_last(store, clock, tmp_path):
    for number, day in enumerate((-30, -20, -10)):
        clock.go_to(day)
        (kernel,) = fleet.kernels_in(tmp_path / f"node{number}", [number]).iterdir()
        with one(kernel, "*.llir").open("a") as file:
            file.write("; " + random.Random(number).randbytes(100_000).hex())
        push(kernel.parent, store, **HOST)
    clock.go_to(0)
    assert compact(store, max_size="1M").transfer.entries == 3
    planned = compact(store, max_size="250K", dry_run=True)
    assert planned.transfer.entries == 2 and list_store(store).fingerprints[0].entries == 3
    done = compact(store, max_size="250K")
    assert (done.transfer.entries, done.notes) == (2, planned.notes)
    assert list_store(store).fingerprints[0].bytes <= 250 << 10
    pull(store, tmp_path / "new", **HOST)
    kept = {path.name for number in (1, 2) for path in (tmp_path / f"node{number}").iterdir()}
    assert {path.name for path in (tmp_path / "new").iterdir()} == kept
    tiny = compact(store, max_size="1K")
    assert tiny.transfer.entries == 1 and "stays" in tiny.notes[-1]
