"""The command line: errors, exit codes, formats, and how it behaves on a terminal."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import cachedoctor
from tests.support.common import (
    CLI,
    UNPRIVILEGED,
    cli,
    cli_json,
    commands_in_help,
    cut,
    environment,
    one,
    place_fixture,
    rules,
    run,
    wait_until,
)


def assert_one_message(done, *words):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert all(word in done.stderr for word in words), done.stderr


@pytest.mark.parametrize("command", ["scan", "fix", "verify", "list"])
def test_paths_that_are_no_cache(tmp_path, command):
    (tmp_path / "notes.txt").write_text("hello")
    assert_one_message(cli(command, tmp_path / "gone"), "does not exist", "--missing-ok")
    assert_one_message(cli(command, tmp_path / "gone*"), "does not exist")
    assert_one_message(cli(command, tmp_path / "notes.txt"), "holds no")
    assert_one_message(cli(command, tmp_path), "holds no")
    assert cli(command, tmp_path / "gone", tmp_path, "--missing-ok").returncode == 0


def test_an_empty_folder_is_an_empty_cache(root):
    done = cli("scan", root)
    assert done.returncode == 0 and done.stdout.startswith("Nothing to check")


def test_unreadable_folders(root, entry):
    entry.chmod(0)
    report = cli_json("scan", root, prefix=UNPRIVILEGED)
    root.chmod(0)
    done = cli("scan", root, prefix=UNPRIVILEGED)
    root.chmod(0o755), entry.chmod(0o755)
    assert (report["exit"], rules(report)) == (1, {"unreadable"})
    assert_one_message(done, "Permission denied")


def test_a_read_only_cache(root, entry, state):
    run("chmod", "a-w", root, entry)
    assert cli("fix", root, prefix=UNPRIVILEGED).returncode == 0
    cut(entry / "add_one.cubin")
    assert cli("fix", root, "--dry-run", prefix=UNPRIVILEGED).returncode == 1
    assert_one_message(cli("fix", root, prefix=UNPRIVILEGED), "read-only", "migrate")
    assert list(state.iterdir()) == []
    run("chmod", "u+w", root, entry)


@pytest.mark.parametrize(
    "arguments",
    [["--max-name", 0], ["--jobs", 0], ["--python", "/gone"], [".", "--for-root", "/x"]],
)
def test_bad_options(root, arguments):
    assert_one_message(cli("scan", root, *arguments))


def test_the_api_gives_what_the_command_prints(tmp_path, root, entry):
    cut(entry / "add_one.cubin")
    for result, arguments in (
        (cachedoctor.scan(root), ["scan", root]),
        (cachedoctor.fix(root, dry_run=True), ["fix", root, "--dry-run"]),
        (
            cachedoctor.migrate(root, tmp_path / "new", dry_run=True),
            ["migrate", root, tmp_path / "new", "-n"],
        ),
        (cachedoctor.verify(root, no_launch=True), ["verify", root, "--no-launch"]),
    ):
        assert cli_json(*arguments) == {**result.to_json(), "exit": result.exit_code()}
    assert all(callable(getattr(cachedoctor, name)) for name in cachedoctor.__all__)


@pytest.mark.parametrize(
    "command",
    [
        ["scan"],
        ["verify", "--no-launch"],
        ["preflight", "--no-compile", "--select", "binary-corrupt"],
    ],
)
def test_formats_for_ci(tmp_path, root, entry, command, bare_python):
    cut(entry / "add_one.cubin")
    place_fixture("triton-3.9.0", root)
    command = [*command, root, "--python", bare_python, "--format"]
    github = cli(
        *command, "github", env={"GITHUB_STEP_SUMMARY": tmp_path / "summary"}, cwd=tmp_path
    )
    assert github.returncode == 1 and f"\n::error file=cache/{entry.name}" in github.stdout
    assert "| error |" in (tmp_path / "summary").read_text()
    suite = ElementTree.fromstring(cli(*command, "junit").stdout)[0]
    assert (suite.get("failures"), suite.get("tests")) == ("1", str(len(suite)))


def on_a_terminal(*arguments, **env):
    ours, theirs = pty.openpty()
    env = environment(TERM="xterm", **env)
    process = subprocess.Popen([*CLI, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    output = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            output += chunk
    process.wait()
    return output.decode()


def test_colour_and_progress_are_for_terminals(root, entry):
    cut(entry / "add_one.cubin")
    assert "\x1b[" in on_a_terminal("scan", root, NO_COLOR=None)
    assert not re.search(r"\x1b\[[0-9;]*3[0-9]m", on_a_terminal("scan", root, NO_COLOR=1))
    assert "Waiting for running jobs" in on_a_terminal("fix", root, CACHEDOCTOR_PAUSE=1.2)
    assert cli("undo", root, env={"CACHEDOCTOR_PAUSE": 1.2}).stderr == ""


def test_ctrl_c_and_a_closed_pipe(root, entry):
    reader, writer = os.pipe()
    os.close(reader)
    done = cli("scan", root, stdout=writer, stderr=subprocess.PIPE, capture_output=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")

    cut(entry / "add_one.cubin")
    env = environment(CACHEDOCTOR_PAUSE=60)
    process = subprocess.Popen([*CLI, "fix", root], env=env, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: one(entry, "__grp__*").read_text() == "{}")
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("cachedoctor: interrupted.\n", 130)
    assert [action["action"] for action in cli_json("fix", root)["actions"]] == ["resume"]


def test_help_version_and_completion():
    commands = commands_in_help()
    assert len(commands) == 17
    assert all("Examples:" in cli(command, "--help").stdout for command in commands)
    assert cli("--version").stdout == f"cachedoctor {cachedoctor.__version__}\n"
    env = {
        "_CACHEDOCTOR_COMPLETE": "complete_bash",
        "COMP_WORDS": "cachedoctor pr",
        "COMP_CWORD": 1,
    }
    assert sorted(cli(env=env).stdout.split()) == ["preflight", "prune"]


def test_a_scan_imports_neither_torch_nor_triton(root, entry):
    done = run(sys.executable, "-X", "importtime", "-m", "cachedoctor", "scan", root)
    imported = {
        line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()
    }
    assert "cachedoctor" in imported and not imported & {"torch", "triton"}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ('scan "$0" >&-', 0, ""),
        ('scan "$0" 2>&-', 0, ""),
        ('scan "$0" <&- >&- 2>&-', 0, ""),
        ('scan "$0/gone" 2>&-', 2, ""),
        ('scan "$0/gone" 2>/dev/full', 2, ""),
        ('scan "$0" >/dev/full', 2, "No space left on device"),
        ("--help >/dev/full", 2, "No space left on device"),
        ("env >&-", 0, ""),
        ("explain - <&-", 2, "Standard input is closed"),
    ],
)
def test_closed_and_full_streams(root, entry, line, status, message):
    done = run("bash", "-c", f'"$@" {line}', root, *CLI)
    assert (done.returncode, done.stderr.count("\n")) == (status, bool(message)), done.stderr
    assert message in done.stderr


@pytest.mark.parametrize(
    ("error", "words"),
    [("KeyError('x')", "Internal error (KeyError"), ("MemoryError", "Out of memory")],
)
def test_an_unexpected_exception(root, entry, error, words):
    code = (
        "from cachedoctor.kinds.triton.kind import Triton\n"
        f"def broken(*arguments): raise {error}\n"
        "Triton.entries = broken\n"
        "from cachedoctor.cli.main import main; main()"
    )
    assert_one_message(run(sys.executable, "-c", code, "scan", root), words)
    done = run(sys.executable, "-c", code, "scan", root, "--debug")
    assert done.returncode == 2 and "Traceback" in done.stderr and "in broken" in done.stderr


def test_ctrl_c_while_the_program_loads_gives_no_traceback(tmp_path):
    (tmp_path / "typer.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    done = cli("scan", tmp_path, env={"PYTHONPATH": tmp_path})
    assert (done.returncode, done.stderr) == (130, "")
