"""Which caches are found, and that healthy ones raise no alarm."""

import shutil

import pytest

from cachedoctor import CacheDoctorError, fix, scan
from tests.support.common import (
    FIXTURES,
    age,
    cli,
    cli_json,
    edit_json,
    graph_folder,
    one,
    place_fixture,
    rules,
    unpack,
)

RELEASES = sorted(path.name for path in (FIXTURES / "caches").glob("triton-*"))


@pytest.mark.parametrize("name", RELEASES)
def test_every_release_is_read(root, name):
    place_fixture(name, root)
    report = scan(root, deep=True)
    assert (report.findings, report.roots[0].kernels) == ([], 1)


@pytest.mark.parametrize("deep", [False, True])
def test_real_gpu_caches_are_healthy_at_their_own_path(tmp_path, deep):
    losses = unpack("inductor-losses", tmp_path)
    report = scan(losses, for_root="/tmp/torchinductor_losses", deep=deep)
    assert (rules(report), report.roots[0].kernels) == ({"name-truncated"}, 9)
    assert rules(scan(losses, deep=deep)) == {"name-truncated", "manifest-stale", "graph-stale"}
    assert scan(unpack("inductor-flex", tmp_path), deep=deep).findings == []


@pytest.mark.parametrize("home", ["C:\\Users\\a\\.triton\\cache", "\\\\?\\C:\\cache"])
def test_manifests_written_on_windows(root, entry, home):
    def respell(manifest):
        manifest["child_paths"] = {k: f"{home}\\{entry.name}\\{k}" for k in manifest["child_paths"]}

    edit_json(one(entry, "__grp__*"), respell)
    assert scan(root, for_root=home.lower().removeprefix("\\\\?\\")).findings == []
    assert rules(scan(root)) == {"manifest-stale"}
    assert fix(root).findings == []


def test_odd_but_healthy(tmp_path, root, entry):
    (root / ("A" * 52)).mkdir()
    (root / ("B" * 52)).mkdir()
    (root / ("B" * 52) / "matmul.autotune.json").write_text('{"key": []}')
    edit_json(
        one(entry, "__grp__*"), lambda m: m.update(child_paths={k: k for k in m["child_paths"]})
    )
    (tmp_path / "link").symlink_to(root)
    assert scan(tmp_path / "link", deep=True).findings == []


def test_a_root_reached_through_a_link_is_not_stale(tmp_path, root, entry):
    (tmp_path / "link").symlink_to(root)
    report = scan([tmp_path / "link", root, entry])
    assert (report.findings, len(report.roots)) == ([], 1)


def test_relative_manifests_are_a_warning(root, entry):
    manifest = one(entry, "__grp__*")
    manifest.write_text(manifest.read_text().replace(str(root), "cache"))
    assert rules(scan(root), "warning") == {"manifest-stale"}
    assert scan(root).exit_code() == 0 and scan(root).exit_code("warning") == 1


def test_list_manifests_are_sound_under_the_remote_manager(root, entry, monkeypatch):
    edit_json(one(entry, "__grp__*"), lambda m: m.update(child_paths=list(m["child_paths"])))
    assert rules(scan(root)) == {"manifest-corrupt"}
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "triton.runtime.cache:RemoteCacheManager")
    assert scan(root).findings == []


def test_nested_roots_globs_and_single_entries(tmp_path):
    aot = tmp_path / "vllm/torch_aot_compile" / ("a" * 64)
    entry = place_fixture("triton-3.6.0", aot / "inductor_cache/triton/0")
    place_fixture("triton-3.1.0", tmp_path / "sglang/rank0")
    assert [(r.kind, r.kernels) for r in scan(tmp_path).roots] == [("triton", 1), ("vllm", 1)]
    assert len(scan(f"{tmp_path}/*l*").roots) == 2
    assert (scan(entry).roots[0].kernels, scan(entry).findings) == (1, [])


def test_implied_roots_say_how_they_were_found(tmp_path, root, entry):
    env = {"HOME": tmp_path, "TMPDIR": tmp_path, "TRITON_CACHE_DIR": root}
    (found,) = cli_json("scan", env=env, cwd=tmp_path)["roots"]
    assert (found["path"], found["found_by"]) == (str(root), "TRITON_CACHE_DIR")
    env["TRITON_CACHE_DIR"] = None
    store = str(tmp_path / "store")
    commands = ["scan", "scan --missing-ok", "fix", "list", "why", "verify", "prune --max-size 1G"]
    for command in [*map(str.split, commands), ["push", store]]:
        assert cli(*command, env=env, cwd=tmp_path).returncode == 0, command


def test_other_programs_hashed_folders_and_overrides_are_left_alone(tmp_path):
    theirs = tmp_path / "pip" / ("ab" * 32)
    theirs.mkdir(parents=True)
    (theirs / "info.json").write_text("{")
    with pytest.raises(CacheDoctorError, match="holds no"):
        scan(tmp_path)
    override = tmp_path / ".triton/override" / ("A" * 52)
    override.mkdir(parents=True)
    (override / "mine.ttgir").write_text("edited by hand")
    place_fixture("triton-3.6.0", tmp_path / ".triton/cache")
    age(tmp_path, 9)
    assert fix(tmp_path).actions == []


def test_an_unknown_format_is_reported_and_never_repaired(root, entry):
    edit_json(entry / "add_one.json", lambda m: m["target"].update(backend="npu"))
    (root / ("B" * 52)).mkdir()
    (root / ("B" * 52) / "blob.v9").write_text("?")
    report = fix(root)
    assert (report.actions, [f.rule for f in report.findings]) == ([], ["unknown-format"] * 2)


def test_workers_agree_with_one_process(root, entry, monkeypatch):
    from cachedoctor.system import pool

    for number in range(60):
        shutil.copytree(entry, root / f"{number:064x}")
    alone = scan(root, jobs=1)
    monkeypatch.setattr(pool, "_WORTH_SPREADING", 0)
    for can_fork in (True, False):
        monkeypatch.setattr(pool, "_can_fork", lambda answer=can_fork: answer)
        assert scan(root, jobs=3) == alone
    assert len(alone.findings) == 60


def test_aotinductors_cubins_are_no_half_written_entry(root):
    name = "c" + "a" * 51
    (root / name).mkdir()
    graph_folder(root)
    shutil.copy(one(FIXTURES / "caches/triton-3.6.0", "*.cubin"), root / name / f"{name}.cubin")
    age(root, 2)
    report = fix(root)
    assert (report.actions, report.findings, report.roots[0].foreign_files) == ([], [], 1)


def test_a_stray_manifest_does_not_hide_a_root(root, entry):
    (root / "__grp__stray.json").write_text("{}")
    (entry / "add_one.cubin").write_bytes(b"")
    assert rules(scan(root)) == {"binary-corrupt"}


def test_an_entry_that_proves_nothing_is_judged_by_the_cache_around_it(root, entry):
    unfinished = place_fixture("triton-3.9.0", root)
    for file in [*unfinished.glob("*.json"), *unfinished.glob("*.cubin")]:
        file.unlink()
    age(root, 1)
    place_fixture("triton-3.5.1", root).rename(root / ("B" * 52))
    found = rules(scan(sorted(root.iterdir())))
    assert found == rules(scan(root)) and {"entry-partial", "key-mismatch"} <= set(found)
