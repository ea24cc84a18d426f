"""Real CPU jobs on each torch that `make test-torch` installs."""

import json
import sys

from tests.support.common import PROJECT, WORKLOADS, run

OWN = "2.13.0"
VERSIONS = ["2.4.1", "2.5.1", "2.7.1", "2.8.0", OWN, "2.14.1", "2.16.0"]
# Each mode, with the first of those versions that has it.
MODES = {
    **dict.fromkeys(["default", "autotune", "freezing", "wrapper", "export"], "2.4.1"),
    **dict.fromkeys(["guards", "pgo"], "2.7.1"),
    "precompile": OWN,
}


def since(first):
    return VERSIONS[VERSIONS.index(first) :]


class TorchJob:
    def __init__(self, version, scratch):
        self.version = version
        prefix = PROJECT / f".tools/torch-{version}"
        self.python = sys.executable if version == OWN else prefix / "bin/python"
        scratch.mkdir(exist_ok=True)
        self.env = {"TMPDIR": scratch, "CXX": "g++"}
        # conda's torch 2.5 to 2.7 look for headers there.
        if (prefix / "conda-meta").exists():
            self.env["CONDA_PREFIX"] = prefix

    def start(self, script, *arguments, root, prefix=(), **env):
        env = {**self.env, "TORCHINDUCTOR_CACHE_DIR": root, **env}
        return run(*prefix, self.python, WORKLOADS / script, *arguments, env=env, errors="replace")

    def _answer(self, *arguments, **options):
        done = self.start(*arguments, **options)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    def report(self, mode, root, **env):
        return self._answer("modes.py", mode, root=root, **env)

    def save_sealed(self, folder, root):
        if self.version in since("2.7.1"):
            assert self._answer("sealed.py", "save", folder, root=root)["right"]

    def load_sealed(self, path, root):
        return self._answer("sealed.py", "load", path, root=root)
