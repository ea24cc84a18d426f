"""A real torch.compile job on the CPU, and a cache that it has filled."""

import json
import shutil
import sys

from tests.support.common import WORKLOADS, run


class CpuJob:
    def __init__(self, home):
        self.home = home
        self.root = home / "cache"
        (home / "tmp").mkdir()
        assert self.report()["compiles"] == 1
        shutil.copytree(self.root, home / "pristine")

    def restore(self):
        shutil.rmtree(self.root, ignore_errors=True)
        shutil.copytree(self.home / "pristine", self.root)
        return self

    def start(self, root=None, model="pointwise", prefix=(), python=(sys.executable,), **env):
        # Precompiled headers go below TMPDIR, whatever the root.
        env = {"TORCHINDUCTOR_CACHE_DIR": root or self.root, "TMPDIR": self.home / "tmp", **env}
        return run(*prefix, *python, WORKLOADS / "cpu_model.py", model, env=env)

    def report(self, *arguments, **options):
        done = self.start(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])


WARM = {"right": True, "compiles": 0, "graph_hits": 1, "graph_misses": 0}
