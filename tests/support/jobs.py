"""Jobs under `cachedoctor run`, on nodes that each have caches of their own."""

import contextlib
import json
import os
import signal
import subprocess
import sys

from tests.support.common import CLI, WORKLOADS, environment, run
from tests.support.judge import site_of


class Node:
    """A home, with every cache below it, and a Triton."""

    def __init__(self, home, triton="3.6.0", **env):
        self.home, self.root = home, home / "triton"
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        self.env = {
            "HOME": home,
            "TMPDIR": home / "tmp",
            "XDG_CACHE_HOME": home / "xdg",
            "TRITON_CACHE_DIR": self.root,
            "TORCHINDUCTOR_CACHE_DIR": home / "inductor",
            "PYTHONPATH": f"{site_of(triton)}:{WORKLOADS}" if triton else "",
            **env,
        }

    def run(self, *options, job, prefix=(), **env):
        command = [*prefix, *CLI, "run", *options, "--", *job]
        done = run(*command, env=self.env | env, cwd=self.home)
        assert "Internal error" not in done.stderr, done.stderr
        return done

    def report(self, *options, job, **env):
        done = self.run(*options, job=job, **env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    @contextlib.contextmanager
    def started(self, *options, job, prefix=(), bare=False, **env):
        """Yields the process, in a session of its own that is killed afterwards."""
        command = [*prefix, *([] if bare else [*CLI, "run", *options, "--"]), *job]
        with subprocess.Popen(
            list(map(str, command)),
            env=environment(**self.env | env),
            cwd=self.home,
            text=True,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        ) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def together(self, each, *options, job, bare=False):
        """Start a rank for each dict of variables. Returns their exit codes, outputs and errors."""
        ready = self.home / f"ready-{os.urandom(4).hex()}"
        ready.mkdir()
        meeting = {"READY": ready, "RANKS": len(each)}
        with contextlib.ExitStack() as stack:
            ranks = [
                stack.enter_context(self.started(*options, job=job, bare=bare, **meeting, **env))
                for env in each
            ]
            outputs = [rank.communicate(timeout=550) for rank in ranks]
        return [(rank.returncode, *output) for rank, output in zip(ranks, outputs, strict=True)]


def reports_of(ranks):
    assert [code for code, _, _ in ranks] == [0] * len(ranks), [errors for _, _, errors in ranks]
    return [json.loads(output.splitlines()[-1]) for _, output, _ in ranks]


def kernels(count):
    return [sys.executable, WORKLOADS / "ranks.py", count]


def python(code):
    return [sys.executable, "-c", code]


def warnings_in(errors):
    return [line for line in errors.splitlines() if line.startswith("cachedoctor: warning")]
