"""`push`, `pull`, `list` and `compact`, on a folder and on a real S3 server."""

import json
import os
import pickle
import shutil
import time
from dataclasses import replace

import pytest

from cachedoctor import CacheDoctorError, compact, fix, list_store, migrate, pull, push, scan
from cachedoctor.kinds.inductor import graphs
from cachedoctor.kinds.inductor.sources import content_hash
from cachedoctor.system.interpreter import Gpu
from tests.support import fleet
from tests.support.common import (
    age,
    cli,
    cli_json,
    contents,
    cut,
    graph_folder,
    one,
    place_fixture,
    rules,
    snapshot,
    unpack,
    validated,
)
from tests.support.fleet import GPU_HOST
from tests.support.pasting import commands_in, paste

HOST = {"fingerprint": GPU_HOST}


def test_a_pull_gives_what_a_copy_does_and_nothing_moves_twice(store, gpu_cache, tmp_path):
    before = snapshot(gpu_cache)
    assert push(gpu_cache, store, dry_run=True, **HOST).transfer.bytes_sent == 0
    sent = push(gpu_cache, store, **HOST).transfer
    assert (sent.kernels, sent.graphs) == (9, 2) and snapshot(gpu_cache) == before
    new = tmp_path / "new"
    assert pull(store, new, dry_run=True, **HOST).transfer.entries == sent.entries
    assert not new.exists()
    assert pull(store, new, for_root="/opt/cache", **HOST).transfer.entries == sent.entries
    migrate(gpu_cache, tmp_path / "copy", for_root="/opt/cache")
    (tmp_path / "copy/.env").unlink()
    assert contents(new) == contents(tmp_path / "copy")
    # Its graphs now have other bytes and other names.
    fix(new)
    for cache in (gpu_cache, new):
        assert push(cache, store, **HOST).transfer.entries == 0
        again = pull(store, cache, **HOST).transfer
        assert again.entries == 0 and again.bytes_received < sent.bytes_sent / 20


def test_a_damaged_entry_is_never_sent_and_is_mended_by_a_pull(folder_store, gpu_cache, tmp_path):
    sound = shutil.copytree(gpu_cache, tmp_path / "sound")
    graph = min(gpu_cache.glob("fxgraph/*/*/*"))
    graph.write_bytes(graph.read_bytes().replace(b"triton_", b"tritom_", 1))
    for pattern in ("*.cubin", "c*.py", "*.best_config"):
        cut(min(gpu_cache.rglob(pattern)))
    report = push(gpu_cache, folder_store, **HOST)
    assert [action.action for action in report.actions].count("leave") == 4
    pull(folder_store, tmp_path / "new", **HOST)
    assert rules(scan(tmp_path / "new", deep=True), "error") == set()
    assert push(sound, folder_store, **HOST).transfer.entries == 4
    pull(folder_store, gpu_cache, **HOST)
    assert rules(scan(gpu_cache, deep=True), "error") == set()


@pytest.mark.parametrize(
    ("change", "kernels", "graphs", "words"),
    [
        ({"gpus": [Gpu("NVIDIA H100", "sm_90")]}, 9, 0, "GPU NVIDIA H200 (here: NVIDIA H100)"),
        ({"gpus": []}, 9, 0, "GPU NVIDIA H200 (here: none)"),
        ({"vector_bits": 256, "glibc": "2.41", "triton": "3.6.0+git1"}, 9, 2, ""),
        ({"gpus": [Gpu("NVIDIA A100", "sm_80")]}, 0, 0, "sm_90 (here: sm_80)"),
        ({"torch": "2.12.0", "triton": "3.7.0"}, 0, 0, "Triton 3.6.0 (here: 3.7.0)"),
    ],
)
def test_what_fits(folder_store, gpu_cache, tmp_path, change, kernels, graphs, words):
    push(gpu_cache, folder_store, **HOST)
    report = pull(folder_store, tmp_path / "new", fingerprint=replace(GPU_HOST, **change))
    assert (report.transfer.kernels, report.transfer.graphs) == (kernels, graphs)
    assert words in " ".join([*report.notes, *(each.message for each in report.findings)])
    assert ("cache-fit" in rules(report)) == (not kernels) == (not (tmp_path / "new").exists())


def test_a_host_with_no_gpu_takes_its_tritons_kernels_for_every_gpu(folder_store, root, tmp_path):
    for name in ("triton-3.6.0", "triton-3.6.0-sm80", "triton-3.6.0-hip", "triton-3.9.0"):
        place_fixture(name, root)
    bare = replace(GPU_HOST, gpus=[], torch=None, triton=None)
    assert push(root, folder_store, fingerprint=bare).transfer.kernels == 4
    assert pull(folder_store, tmp_path / "a", **HOST).transfer.kernels == 1
    no_gpu = replace(GPU_HOST, gpus=[])
    assert pull(folder_store, tmp_path / "b", fingerprint=no_gpu).transfer.kernels == 3
    listed = cli_json("list", folder_store)["fingerprints"]
    assert {"triton": "3.6.0", "target": "gfx942"} in [each["made_for"] for each in listed]
    assert "Triton 3.9.0, sm_90\n  1 kernel in 1 pack" in cli("list", folder_store).stdout


def test_another_torchs_files_are_not_sent_under_this_ones_name(folder_store, gpu_cache):
    report = push(gpu_cache, folder_store, fingerprint=replace(GPU_HOST, torch_build="a" * 51))
    assert rules(report) == {"cache-fit"} and report.transfer.entries == 9


@pytest.fixture
def cpu_cache(tmp_path):
    """With the host that made it."""
    root = unpack("inductor-cpu", tmp_path / "node").parent
    graph = graphs.read(str(min(root.rglob("fxgraph/*/*/*"))))
    return root, replace(
        GPU_HOST, gpus=[], torch_build=graph.torch_hash, vector_bits=max(graph.widths)
    )


def test_libraries_go_only_where_they_load(folder_store, cpu_cache, tmp_path):
    root, cpu = cpu_cache
    push(root, folder_store, fingerprint=cpu)
    for number, change in enumerate([{}, {"python": "3.13"}, {"glibc": "2.31"}]):
        new = tmp_path / str(number)
        assert pull(folder_store, new, fingerprint=replace(cpu, **change)).transfer.graphs
        assert bool(list(new.rglob("*.so"))) == (not change)


def test_with_no_path_each_kind_goes_to_its_own_place(
    folder_store, gpu_cache, tmp_path, monkeypatch
):
    def use(inductor, triton):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(inductor))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(triton))

    monkeypatch.setenv("HOME", str(tmp_path))
    use(gpu_cache, fleet.kernels_in(tmp_path / "node/triton", [1, 2]))
    push(None, folder_store, **HOST)
    use(tmp_path / "a", tmp_path / "b")
    found = [(root.path, root.kind, root.kernels) for root in pull(folder_store, **HOST).roots]
    assert found == [(f"{tmp_path}/a", "inductor", 0), (f"{tmp_path}/b", "triton", 9 + 2)]
    use(tmp_path / "c", "")
    report = pull(folder_store, for_image=True, **HOST)
    found = [(root.path, root.kernels) for root in report.roots]
    assert found == [(f"{tmp_path}/.triton/cache", 2), (f"{tmp_path}/c", 9)]
    assert (tmp_path / "c/locks").stat().st_mode & 0o777 == 0o777
    assert "variable of each" in pull(folder_store, tmp_path / "mixed", **HOST).notes[0]
    assert push(tmp_path / "mixed", folder_store, **HOST).transfer.entries == 0


def test_dest_takes_the_place_of_a_folder_of_caches(folder_store, tmp_path):
    for rank in ("rank0", "rank1"):
        fleet.kernels_in(tmp_path / "node" / rank, [1])
    push(tmp_path / "node", folder_store, **HOST)
    pull(folder_store, tmp_path / "new", for_root=tmp_path / "node", **HOST)
    assert contents(tmp_path / "new") == contents(tmp_path / "node")


def test_a_pack_of_timings_alone_is_still_cache(folder_store, gpu_cache, tmp_path):
    timings = min(gpu_cache.rglob("*.best_config"))
    kept = timings.rename(tmp_path / "kept")
    push(gpu_cache, folder_store, **HOST)
    pull(folder_store, tmp_path / "new", **HOST)
    kept.rename(timings)
    assert push(gpu_cache, folder_store, **HOST).transfer.entries == 1
    pull(folder_store, tmp_path / "new", **HOST)
    assert one(tmp_path / "new", timings.name)


@pytest.mark.parametrize("pattern", ["*.tar.zst", "*.json.zst"])
@pytest.mark.parametrize("damage", [cut, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_damaged_pack_is_named_and_heals(folder_store, tmp_path, saved_host, pattern, damage):
    first = fleet.kernels_in(tmp_path / "first", [1])
    push(first, folder_store, **HOST)
    damage(victim := one(tmp_path / "store", pattern))
    done = cli("pull", folder_store, tmp_path / "new", "--fingerprint", saved_host)
    assert done.returncode == 1 and victim.name in done.stdout
    assert not list((tmp_path / "new").glob("*"))
    push(fleet.kernels_in(tmp_path / "second", [2]), folder_store, **HOST)
    assert pull(folder_store, tmp_path / "new", **HOST).transfer.kernels == 1
    assert paste(*commands_in(done.stdout)).returncode == 0
    assert push(first, folder_store, **HOST).transfer.kernels == 1
    report = pull(folder_store, tmp_path / "new", **HOST)
    assert (report.findings, report.roots[0].kernels) == ([], 2)


def test_after_compaction_a_pull_costs_the_same_however_many_have_pushed(store, tmp_path):
    for number in range(6):
        push(fleet.kernels_in(tmp_path / f"node{number}", [0, number + 1]), store, **HOST)
    before = pull(store, tmp_path / "before", for_root="/opt/cache", **HOST).transfer
    assert compact(store, dry_run=True).actions and list_store(store).fingerprints[0].packs == 6
    assert compact(store).transfer.entries == 7 and compact(store).actions == []
    after = pull(store, tmp_path / "after", for_root="/opt/cache", **HOST).transfer
    assert (before.requests, after.requests) == (14, 4)
    assert contents(tmp_path / "before") == contents(tmp_path / "after")


def test_expiry_goes_by_the_push_and_touches_nothing_else(folder_store, tmp_path, monkeypatch):
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now - 40 * 86400)
        push(fleet.kernels_in(tmp_path / "old", [1]), folder_store, **HOST)
    push(fleet.kernels_in(tmp_path / "young", [2]), folder_store, **HOST)
    folder = next((tmp_path / "store/v1").iterdir())
    for name in ("notes.txt", "1700000000-0123456789abcdef.tar.zst.part", "backup.tar.zst"):
        (folder / name).write_text("x")
    age(folder, 2)
    (folder / "1700000000-aaaaaaaaaaaaaaaa.tar.zst").write_text("being pushed")
    compact(folder_store)
    assert len(os.listdir(folder)) == 5 and not list(folder.glob("*.part"))
    assert compact(folder_store, older_than="30d").transfer.entries == 1
    pull(folder_store, tmp_path / "new", **HOST)
    assert os.listdir(tmp_path / "new") == os.listdir(tmp_path / "young")
    compact(folder_store, older_than="0s")
    assert len(os.listdir(folder)) == 3


def test_a_store_that_is_missing_or_empty(folder_store, tmp_path):
    with pytest.raises(CacheDoctorError, match="does not exist"):
        pull(folder_store, tmp_path / "new", **HOST)
    assert pull(folder_store, tmp_path / "new", missing_ok=True, **HOST).findings == []
    (tmp_path / "store").mkdir()
    report = pull(folder_store, tmp_path / "new", **HOST)
    assert (report.exit_code(), report.exit_code("warning")) == (0, 1)


@pytest.mark.parametrize("text", ["", "[]", "{}", json.dumps(GPU_HOST.to_json() | {"torch": 2})])
def test_a_file_that_is_no_fingerprint(folder_store, tmp_path, text):
    (tmp_path / "host.json").write_text(text)
    with pytest.raises(CacheDoctorError, match="cachedoctor fingerprint"):
        pull(folder_store, fingerprint=tmp_path / "host.json", missing_ok=True)


def test_the_reports_follow_the_schema(folder_store, gpu_cache, tmp_path, saved_host, bare_python):
    host = ["--fingerprint", saved_host]
    assert cli_json("push", gpu_cache, folder_store, *host)["transfer"]["kernels"] == 9
    assert cli_json("pull", folder_store, tmp_path / "new", *host)["transfer"]["kernels"] == 9
    assert cli_json("compact", folder_store)["exit"] == 0
    saved = validated(json.loads(cli("fingerprint", "--python", bare_python).stdout))
    assert (saved["torch"], saved["version"]) == (None, 1)


def test_what_version_1_stored_opens_whole(tmp_path):
    stored = unpack("shipped-v1", tmp_path)
    url, host = f"file://{stored}/store", stored / "fingerprint.json"
    pull(url, tmp_path / "new", fingerprint=host, for_root="/opt/cache")
    assert contents(tmp_path / "new") == fleet.shipped_files(stored)
    fix(tmp_path / "new")
    assert push(tmp_path / "new", url, fingerprint=host).transfer.entries == 0


def test_graphs_of_one_key_are_told_apart_by_their_guards(folder_store, tmp_path):
    def node(name, **graph):
        data = pickle.dumps(graph)
        (graph_folder(tmp_path / name) / content_hash(data)).write_bytes(data)
        return push(tmp_path / name, folder_store, fingerprint=old_torch).transfer.graphs

    old_torch = replace(GPU_HOST, torch="2.7.1")
    assert node("a", guards_expr="s0 < 9", time=1) == 1
    assert node("b", guards_expr="s0 < 9", time=2) == 0
    assert node("c", guards_expr="s0 >= 9", time=3) == 1
    assert pull(folder_store, tmp_path / "b", fingerprint=old_torch).transfer.graphs == 1
    assert len(contents(tmp_path / "b")) == 2


@pytest.mark.parametrize("pattern", ["c*.main.so", "c*.main.cpp", "c*.py"])
def test_a_pull_replaces_a_damaged_file_of_a_cpu_kernel(folder_store, cpu_cache, tmp_path, pattern):
    root, cpu = cpu_cache
    push(root, folder_store, fingerprint=cpu)
    pull(folder_store, tmp_path / "new", fingerprint=cpu)
    before = contents(tmp_path / "new")
    cut(max((tmp_path / "new").rglob(pattern), key=os.path.getsize))
    assert pull(folder_store, tmp_path / "new", fingerprint=cpu).transfer.entries == 1
    assert contents(tmp_path / "new") == before


def test_a_model_of_another_torch_is_not_sent(folder_store, tmp_path):
    unpack("vllm-0.32-cpu", tmp_path)
    report = push(tmp_path / "vllm_aot", folder_store, **HOST)
    assert rules(report) == {"cache-fit"} and report.transfer.graphs == 0


@pytest.mark.parametrize("name", ["a.tar.zst", "-", "file:///x", "store", "store/v1", "host.json"])
def test_a_dest_that_is_no_folder_to_fill(folder_store, root, entry, saved_host, monkeypatch, name):
    monkeypatch.chdir(root.parent)
    push(root, folder_store, **HOST)
    before = snapshot(root.parent)
    with pytest.raises(CacheDoctorError, match="DEST"):
        pull(folder_store, name, **HOST)
    assert snapshot(root.parent) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_what_root_adds_to_a_users_cache_is_that_users(folder_store, gpu_cache, tmp_path):
    push(gpu_cache, folder_store, **HOST)
    migrate(gpu_cache, tmp_path / "a.tar")
    for name in ("pulled", "unpacked"):
        (tmp_path / name).mkdir()
        os.chown(tmp_path / name, 54321, 54321)
    pull(folder_store, tmp_path / "pulled", **HOST)
    migrate(tmp_path / "a.tar", tmp_path / "unpacked")
    for name in ("pulled", "unpacked"):
        assert {path.stat().st_uid for path in (tmp_path / name).rglob("*")} == {54321}


def test_a_push_of_nothing_but_damage_fails(folder_store, root, entry):
    cut(one(entry, "*.cubin"))
    assert rules(push(root, folder_store, **HOST), "error") == {"cache-fit"}


def test_a_push_fails_if_a_part_of_the_cache_is_behind_a_link(folder_store, gpu_cache, tmp_path):
    (tmp_path / "weights").mkdir()
    (gpu_cache / "my weights").symlink_to(tmp_path / "weights")
    assert push(gpu_cache, folder_store, **HOST).exit_code() == 0
    (gpu_cache / "fxgraph").symlink_to((gpu_cache / "fxgraph").rename(tmp_path / "graphs"))
    (tmp_path / "ranks").mkdir()
    fleet.kernels_in(tmp_path / "ranks/rank0", [0])
    (tmp_path / "ranks/rank1").symlink_to(fleet.kernels_in(tmp_path / "elsewhere", [1]))
    for path in (gpu_cache, tmp_path / "ranks"):
        assert rules(push(path, folder_store, **HOST), "error") == {"unreadable"}
