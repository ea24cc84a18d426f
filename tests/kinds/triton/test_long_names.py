"""The main job: names and paths that are too long, judged by the real Triton."""

import json

import pytest

from cachedoctor import fix, scan, undo
from cachedoctor.hook.cachedoctor_hook import short_stem
from cachedoctor.system.limits import probe
from tests.support.common import (
    CLI,
    LOGGED_NAME,
    cli,
    cli_json,
    contents,
    explained,
    name_of,
    one,
    place_fixture,
    rules,
    snapshot,
)


def test_the_logged_crash_from_start_to_end(root, judges):
    triton = judges("3.1.0")
    assert len(LOGGED_NAME) == 196
    assert triton(root, LOGGED_NAME) == triton(root, LOGGED_NAME) == "OSError"
    assert explained(triton.traceback) == ["name-too-long"]
    before = snapshot(root)

    found = cli_json("scan", root)
    assert (found["exit"], rules(found)) == (1, {"name-too-long"})
    plan = cli_json("fix", "--dry-run", root)
    assert (plan["exit"], [a["status"] for a in plan["actions"]]) == (1, ["planned"])
    assert snapshot(root) == before

    assert cli_json("fix", root)["exit"] == 0
    assert triton(root, LOGGED_NAME) == "HIT"
    assert cli_json("fix", root)["actions"] == []
    assert cli_json("undo", root)["exit"] == 0
    assert snapshot(root) == before


def test_the_short_layout_is_version_1():
    assert short_stem(LOGGED_NAME) == "triton_per_fused__log_so-632fbd7f"


def test_every_kernel_hits_after_a_fix_for_ecryptfs(root, judges, version):
    names = [name_of(n) for n in (20, 131, 134, 140, 180)] + [name_of(136, "triton_poi")]
    judges(version).fill(root, *names)
    assert rules(scan(root, target="ecryptfs"), "error") == {"name-too-long"}

    report = fix(root, target="ecryptfs")
    assert report.exit_code() == 0
    assert max(len(path.name.encode()) for path in root.rglob("*")) <= 143
    assert [action.needs_hook for action in report.actions] == [True] * 4
    stock = [judges(version)(root, name, peek=True) for name in names]
    assert stock == ["HIT"] * 2 + ["MISS"] * 4
    assert {judges(version, hook=True)(root, name) for name in names} == {"HIT"}
    assert one(root, names[-1] + ".cubin").is_file(), "the static launcher opens it by this name"
    assert fix(root, target="ecryptfs").actions == fix(root).actions == []


def test_the_plan_says_when_a_kernel_loses_its_static_launcher(root, judges):
    judges().fill(root, name_of(145, "triton_poi"))
    (action,) = fix(root, target="ecryptfs", dry_run=True).actions
    assert "compile this kernel once more" in action.message


@pytest.mark.parametrize("target", ["cuda:90", "hip:gfx942"])
def test_a_moved_cache_hits_after_fix(tmp_path, root, judges, version, target):
    if (version, target) == ("3.1.0", "hip:gfx942"):
        pytest.skip("Triton 3.1 needs ROCm's linker to compile for HIP")
    triton = judges(version)
    assert triton(root, "add_one", target) == "MISS"
    moved = root.rename(tmp_path / "nouveau caf\xe9")
    assert triton(moved, "add_one", target, peek=True) == "MISS"
    (finding,) = scan(moved).findings
    assert finding.rule == "manifest-stale" and str(root) in finding.message
    assert fix(moved).findings == []
    assert triton(moved, "add_one", target) == "HIT"


def test_for_root_prepares_a_cache_for_another_path(tmp_path, root, judges):
    judges().fill(root, "add_one")
    later = tmp_path / "in the image"
    assert fix(root, for_root=later).findings == []
    assert rules(scan(root)) == {"manifest-stale"}
    assert judges()(root.rename(later), "add_one") == "HIT"


def test_stock_and_short_layouts_are_twins(root, judges):
    name = name_of(140)
    judges().fill(root, name)
    fix(root, target="ecryptfs")
    assert judges()(root, name) == "MISS"
    report = scan(root)
    assert (report.findings, report.roots[0].kernels) == ([], 1)
    both = contents(root)

    assert fix(root, target="ecryptfs").exit_code() == 0
    assert len(contents(root)) == 8
    assert judges(hook=True)(root, name) == "HIT"
    undo(root)
    assert contents(root) == both


def test_path_limits_count_from_where_jobs_see_the_root(root, judges):
    name = name_of(120)
    judges().fill(root, name)
    deep = "C:\\Users\\someone\\AppData\\Local\\Temp\\torchinductor_someone\\triton\\0\\deeper\\yet"
    assert "path-too-long" not in rules(scan(root, target="windows", for_root="C:\\c"))
    assert "path-too-long" in rules(scan(root, target="windows", for_root=deep))
    assert fix(root, target="windows", for_root=deep).exit_code() == 0
    values = json.loads(one(root, "__grp__*").read_text())["child_paths"].values()
    assert all(value.startswith(deep + "\\") and len(value) < 260 for value in values)
    assert judges(hook=True)(root, name) == "HIT"


def test_a_limit_that_no_layout_meets_is_not_fixable(root, entry):
    report = fix(root, max_path=len(str(entry)) + 8)
    assert (report.actions, rules(report)) == ([], {"path-too-long"})


@pytest.mark.parametrize(("version", "length"), [("3.1.0", 88), ("3.6.0", 134), ("3.9.0", 134)])
def test_on_a_real_143_byte_limit(root, mount, judges, version, length):
    limited = mount("passthrough", backing=root, name_limit=143)
    assert probe(str(limited)).max_name == 143
    name = name_of(length if version != "3.1.0" else 92 - len(str(judges(version).process.pid)) - 1)
    assert judges(version)(limited, name) == "OSError"
    assert rules(scan(limited)) == {"name-too-long"}
    (action,) = fix(limited).actions
    assert (action.status, action.needs_hook) == ("done", version != "3.1.0")
    assert judges(version, hook=action.needs_hook)(limited, name) == "HIT"
    hooked = judges(version, hook=True)
    assert [hooked(limited, name_of(200)) for _ in range(2)] == ["MISS", "HIT"]


def write_wrapper(root, name):
    from cachedoctor.kinds.inductor.sources import content_hash

    text = f"{name} = async_compile.triton('{name}', '''...''')\ndef call(args): ...\n"
    file = "c" + content_hash(text.strip().encode()) + ".py"
    (root / file[1:3]).mkdir()
    (root / file[1:3] / file).write_text(text)


def test_write_will_fail_foresees_the_crash(root, judges):
    name = name_of(230, "triton_poi")
    write_wrapper(root, name)
    assert judges("3.1.0")(root / "triton/0", name) == "OSError"
    assert rules(scan(root)) == {"write-will-fail"}
    under_hook = cli("run", "--", *CLI, "scan", root)
    assert under_hook.returncode == 0
    assert judges("3.1.0", hook=True)(root / "triton/0", name) == "MISS"
    assert "write-will-fail" not in rules(scan(root))


def test_a_triton_that_truncates_will_not_fail(root, judges):
    write_wrapper(root, name_of(230, "triton_poi"))
    judges().fill(root / "triton/0", "other", name_of(200))
    assert rules(scan(root)) == {"name-truncated"}
    assert "write-will-fail" in rules(scan(root, target="ecryptfs"))


def test_triton_2_entries_are_never_shortened(root):
    place_fixture("triton-2.3.1", root)
    report = fix(root, max_name=15)
    assert (report.actions, rules(report)) == ([], {"name-too-long"})
