"""Under `run`, a job keeps its terminal, its streams, its signals and its exit status."""

import os
import pty
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from cachedoctor import run as run_in_python
from tests.support.common import CLI, WORKLOADS, cli, environment, run, wait_until
from tests.support.jobs import python, warnings_in
from tests.support.judge import site_of

# Prints the signals that it has had, once its input ends.
COUNTER = """
import os, signal, sys
seen = []
for name in sys.argv[1:]:
    signal.signal(getattr(signal, name), lambda number, _: (seen.append(number), os.write(1, b"got\\n")))
print(os.getpid(), flush=True)
sys.stdin.read()
print(seen)
"""


def test_it_exits_as_the_job_did(node):
    assert node.run(job=["sh", "-c", "exit 7"]).returncode == 7
    assert node.run("--expect-hits", job=["sh", "-c", "exit 7"]).returncode == 7
    for number in (signal.SIGTERM, signal.SIGSEGV, signal.SIGKILL):
        assert node.run(job=["sh", "-c", f"kill -{int(number)} $$"]).returncode == -number
    assert cli("run", "--", "no-such-program").returncode == cli("run").returncode == 2


def test_the_status_survives_a_parent_that_ignores_its_children(node):
    ignoring = ["env", "--ignore-signal=CHLD"]
    assert node.run(job=["sh", "-c", "exit 7"], prefix=ignoring).returncode == 7


def test_the_streams_are_the_jobs_and_the_summary_is_one_line(node, tmp_path):
    script = "cat; echo problem >&2; echo extra >&5"
    shell = ["sh", "-c", f'exec "$@" 5>{tmp_path}/five', "sh"]
    done = run(*shell, *CLI, "run", "--", "sh", "-c", script, env=node.env, input="typed")
    assert (done.stdout, (tmp_path / "five").read_text()) == ("typed", "extra\n")
    assert done.stderr == "problem\ncachedoctor: repaired 0, saw no compile and no hit.\n"
    assert list((node.home / "tmp").iterdir()) == []


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", ">&- <&-"])
def test_a_stream_that_is_closed_or_full_changes_no_status(node, redirection):
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    assert node.run(job=["true"], prefix=shell).returncode == 0


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_reaches_the_job_once(node, send):
    numbers = [signal.SIGINT, signal.SIGUSR1, signal.SIGQUIT, signal.SIGALRM, signal.SIGTERM]
    with node.started(job=[*python(COUNTER), *(number.name for number in numbers)]) as process:
        process.stdout.readline()
        for number in numbers:
            wait_until(lambda: [child.name() for child in _living(process)][-1] == "cat")
            witness = _living(process)[-1]
            send(process.pid, number)
            assert process.stdout.readline() == "got\n"
            # A new witness shows that `run` has dealt with the signal.
            wait_until(lambda old=witness: not old.is_running())
        assert process.communicate()[0] == f"{list(map(int, numbers))}\n"
    assert process.returncode == 0


def _living(process):
    children = psutil.Process(process.pid).children()
    return sorted(children, key=lambda child: child.name() == "cat")


def test_a_signal_that_was_ignored_stays_ignored_for_the_job(node):
    code = "import signal; print(signal.getsignal(signal.SIGHUP).name)"
    assert node.run(job=python(code), prefix=["nohup"]).stdout == "SIG_IGN\n"
    assert node.run(job=python(code)).stdout == "SIG_DFL\n"


def test_the_job_has_the_terminal_and_its_ctrl_c(node):
    code = "import os; assert os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()\n" + COUNTER
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *CLI, "run", "--", *python(code), "SIGINT"]
    streams = {"stdin": theirs, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(**node.env), **streams) as process:
        supervisor = psutil.Process(int(process.stdout.readline())).parent()
        wait_until(lambda: _living(supervisor)[-1].name() == "cat")
        witness = _living(supervisor)[-1]
        os.write(ours, b"\x03")
        wait_until(lambda: not witness.is_running())
        os.write(ours, b"\x04")
        assert process.communicate()[0] == "got\n[2]\n"
    os.close(ours), os.close(theirs)
    assert process.returncode == 0


def test_killing_run_kills_the_job_and_the_next_run_clears_up(node):
    with node.started(
        job=python("import os, time; print(os.getpid(), flush=True); time.sleep(600)")
    ) as process:
        job = psutil.Process(int(process.stdout.readline()))
        process.kill()
        wait_until(lambda: not job.is_running() or job.status() == "zombie")
    node.run(job=["true"])
    assert list((node.home / "tmp").iterdir()) == []


def test_as_process_1_it_reaps_orphans_and_passes_on_sigterm(node):
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    if run(*container, "true").returncode:
        pytest.skip("cannot make a PID namespace here")
    script = (
        "orphan=$(sleep 0.1 >/dev/null & echo $!); while [ -e /proc/$orphan ]; do sleep 0.05; done; "
        "echo $PPID; exec sleep 600"
    )
    with node.started(job=["sh", "-c", script], prefix=container) as process:
        assert process.stdout.readline() == "1\n"
        psutil.Process(process.pid).children()[0].terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


def test_another_cache_manager_costs_the_hook_and_not_the_job(node):
    done = node.run(job=["printenv", "TRITON_CACHE_MANAGER"], TRITON_CACHE_MANAGER="theirs:Manager")
    assert (done.returncode, done.stdout) == (0, "theirs:Manager\n")
    assert len(warnings_in(done.stderr)) == 1


def test_modules_in_the_jobs_folder_do_not_reach_the_helper(node):
    (node.home / "json.py").write_text("raise SystemExit('shadowed')")
    script = os.path.join(os.path.dirname(sys.executable), "cachedoctor")
    done = run(script, "run", "--", "true", env=node.env, cwd=node.home)
    assert (done.returncode, warnings_in(done.stderr)) == (0, [])


def test_the_python_function_prints_nothing_and_restores_signals(node, monkeypatch, capfd):
    for name, value in node.env.items():
        monkeypatch.setenv(name, str(value))
    before = signal.getsignal(signal.SIGTERM)
    result = run_in_python("sh -c 'kill -KILL $$'")
    assert (result.status, result.signal, result.exit_code()) == (137, signal.SIGKILL, 137)
    assert "it has no cache" in result.summary and capfd.readouterr() == ("", "")
    assert signal.getsignal(signal.SIGTERM) == before


def test_ctrl_z_stops_run_only_with_its_job(node):
    code = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"
    # Outside a session with a parent, the kernel would drop the signal.
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "preexec_fn": os.setpgrp}
    with subprocess.Popen(
        [*CLI, "run", *python(code)], env=environment(**node.env), **streams
    ) as process:
        both = [psutil.Process(int(process.stdout.readline())), psutil.Process(process.pid)]
        wait_until(lambda: _living(process)[-1].name() == "cat")
        time.sleep(0.2)
        process.send_signal(signal.SIGTSTP)
        wait_until(lambda: {each.status() for each in both} == {"stopped"})
        process.send_signal(signal.SIGCONT)
        process.communicate(timeout=60)
    assert process.returncode == 0


def test_a_script_with_no_interpreter_runs_and_no_locale_is_added(node):
    (script := node.home / "job").write_text('echo "$1 ${LC_CTYPE-unset}"')
    script.chmod(0o755)
    plain = dict.fromkeys(("LANG", "LC_ALL", "LC_CTYPE"))
    assert node.run(job=[script, "ran"], **plain).stdout == "ran unset\n"


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("line", "is_seen"),
    [
        ("env PYTHONPATH={site} {job}", True),
        ("sh -c 'export PYTHONPATH={site}; {job}'", False),
        ("sh job.sh", False),
        ("sh keeps.sh", True),
    ],
)
def test_a_job_may_replace_its_python_path(node, line, is_seen):
    site, job = site_of("3.6.0"), f"{sys.executable} {WORKLOADS}/compile_once.py cuda:90 add"
    (node.home / "job.sh").write_text(f"export PYTHONPATH={site}\n{job}")
    (node.home / "keeps.sh").write_text(job)
    done = node.run(job=shlex.split(line.format(site=site, job=job)))
    assert (done.stdout, "compiled 1 kernel" in done.stderr) == ("MISS\n", is_seen), done.stderr
