"""Paths and option values mean what the system and the user take them to mean."""

import os

import pytest

import cachedoctor
from cachedoctor import CacheDoctorError, fix, migrate, prune, scan
from tests.support.common import cli, contents, cut, place_fixture, run, snapshot


@pytest.mark.parametrize(
    "arguments",
    [
        ["fix", "--for-root", ""],
        ["fix", "--for-root", " "],
        ["fix", "--select", ""],
        ["fix", "--select", ","],
        ["fix", ""],
        ["migrate", "copy", "--for-root", ""],
        ["migrate", ""],
        ["prune", "--kernel", ""],
        ["prune", "--older-than", ""],
        ["prune", "--stale", "--python", ""],
        ["preflight", "--source", ""],
    ],
    ids=" ".join,
)
def test_an_empty_value_is_refused(tmp_path, root, entry, arguments):
    cut(entry / "add_one.cubin")
    before = snapshot(tmp_path)
    done = cli(arguments[0], root, *arguments[1:], cwd=tmp_path)
    assert (done.returncode, snapshot(tmp_path)) == (2, before)
    assert "is empty. Is a variable in the command unset?" in done.stderr


def test_an_empty_list_of_paths_does_not_prune_the_default_caches(root, entry, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(root))
    with pytest.raises(CacheDoctorError, match="empty"):
        prune([], kernel="add_one")


@pytest.fixture
def behind_a_link(tmp_path):
    """`home/project/..` is `disk` for the system, and `home` for whoever reads it as text."""
    (tmp_path / "disk/project").mkdir(parents=True)
    place_fixture("triton-3.6.0", tmp_path / "disk/cache")
    place_fixture("triton-3.9.0", tmp_path / "home/cache")
    (tmp_path / "home/project").symlink_to(tmp_path / "disk/project")
    return tmp_path / "home/project/.."


@pytest.mark.parametrize("how", ["path", "glob", "variable"])
def test_dots_after_a_link(tmp_path, behind_a_link, how):
    arguments = {"path": [behind_a_link / "cache"], "glob": [behind_a_link / "ca*"]}.get(how, [])
    env = {"TRITON_CACHE_DIR": behind_a_link / "cache", "HOME": tmp_path, "TMPDIR": tmp_path}
    assert cli("prune", *arguments, "--max-files", 0, env=env, cwd=tmp_path).returncode == 0
    assert (len(contents(tmp_path / "disk")), len(contents(tmp_path / "home/cache"))) == (0, 8)


def test_dots_in_a_destination_and_after_a_missing_folder(tmp_path, behind_a_link):
    migrate(tmp_path / "home/cache", behind_a_link / "copy")
    assert scan(tmp_path / "disk/copy").findings == []
    assert scan(tmp_path / "disk/copy", for_root=behind_a_link / "copy").findings == []
    with pytest.raises(CacheDoctorError, match="does not exist"):
        prune(tmp_path / "home/gone/../cache", max_files=0)
    with pytest.raises(CacheDoctorError, match="does not exist"):
        migrate(tmp_path / "home/cache", tmp_path / "gone/../copy")


def test_the_working_directory_is_no_glob(tmp_path, monkeypatch):
    for name in ("run[1]", "run1"):
        place_fixture("triton-3.6.0", tmp_path / name / "cache")
    monkeypatch.chdir(tmp_path / "run[1]")
    assert [root.path for root in scan("c*").roots] == [str(tmp_path / "run[1]/cache")]


@pytest.fixture
def second_mount(tmp_path, root):
    view = tmp_path / "view"
    view.mkdir()
    if run("mount", "--bind", root, view).returncode:
        pytest.skip("cannot make a bind mount here")
    yield view
    run("umount", "-l", view, check=True)


@pytest.mark.parametrize("given", ["both", "parent", "entry"])
def test_one_root_under_two_mounts(tmp_path, root, entry, second_mount, given):
    cut(entry / "add_one.cubin")
    paths = {
        "both": [root, second_mount],
        "parent": tmp_path,
        "entry": [second_mount / entry.name, root],
    }
    assert [r.files for r in scan(paths[given]).roots] == [8]
    assert [action.status for action in fix(paths[given]).actions] == ["done"]
    assert [action.status for action in cachedoctor.undo(second_mount).actions] == ["done"]
    with pytest.raises(CacheDoctorError, match="is inside"):
        migrate(root, second_mount / "copy")


def test_the_api_offers_every_command_and_takes_one_string(root, entry, bare_python):
    commands = [
        "scan",
        "fix",
        "undo",
        "verify",
        "explain",
        "preflight",
        "migrate",
        "prune",
        "run",
        "env",
    ]
    assert {*commands, "list_kernels"} <= set(cachedoctor.__all__)
    cut(entry / "add_one.cubin")
    path = os.fspath(root)
    assert scan(path, select="binary-corrupt").exit_code() == 1
    assert scan(path, ignore="binary-corrupt").exit_code() == 0
    assert len(cachedoctor.list_kernels(path, kernel="add_*").kernels) == 1
    assert len(prune(path, kernel="add_one", dry_run=True).actions) == 1
    assert prune(path, older_than="2d", max_size="1G").limits == {"older_than": 172800, "unused_for": None, "max_size": 1 << 30, "max_files": None}  # fmt: skip
    report = cachedoctor.preflight(
        path, source=__file__, select="torch-missing", python=bare_python
    )
    assert [finding.rule for finding in report.findings] == ["torch-missing"]
    assert cachedoctor.explain("manifest-stale").causes[0].rule == "manifest-stale"
    assert cachedoctor.env(max_name=99)["CACHEDOCTOR_MAX_NAME"] == "99"
    assert cachedoctor.run("sh -c 'test -n \"$TRITON_CACHE_MANAGER\" && exit 7'").exit_code() == 7
    assert cachedoctor.run([bare_python, "-c", ""], expect_hits=True).compiled == []
