"""The real Triton as the judge of a cache."""

import json
import subprocess
import sys

from tests.support.common import PROJECT, WORKLOADS, environment

TESTED = ["3.1.0", "3.6.0", "3.9.0"]


def site_of(version):
    return PROJECT / ".tools" / f"triton-{version}"


class Judge:
    """One Triton process, stock or with the hook, that stays up between questions."""

    def __init__(self, version, hook=False, flags=()):
        self.traceback = ""
        script = 'eval "$("$0" -m cachedoctor env $1)"; shift; exec "$@"'
        wrapper = ["sh", "-c", script, sys.executable, " ".join(map(str, flags))] if hook else []
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, "-Wignore", PROJECT / "tests/support/judge_server.py"],
            env=environment(PYTHONPATH=f"{site_of(version)}:{WORKLOADS}"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, root, name, target="cuda:90", peek=False):
        """HIT, MISS, BAD HIT or an exception's name. With `peek`, a miss compiles nothing."""
        request = {"root": str(root), "name": name, "target": target, "peek": peek}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        outcome, self.traceback = json.loads(self.process.stdout.readline())
        return outcome

    def fill(self, root, *names):
        assert [self(root, name) for name in names] == ["MISS"] * len(names), self.traceback
        return root

    def close(self):
        self.process.communicate(timeout=60)
