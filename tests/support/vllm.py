"""A real vLLM, and the cases that its caches go through, live or stored."""

import json
import shutil

from tests.support.common import PROJECT, WORKLOADS, cut, run

PYTHON = PROJECT / ".tools/vllm/bin/python"
_NO_AOT = {"VLLM_USE_AOT_COMPILE": 0}
LAYOUTS = {
    "aot": {},
    "binary": _NO_AOT,
    "unpacked": {**_NO_AOT, "VLLM_COMPILE_CACHE_SAVE_FORMAT": "unpacked"},
    "adaptor": {**_NO_AOT, "VLLM_USE_STANDALONE_COMPILE": 0},
}
PRUNES = [
    {"older_than": "0s"},
    {"max_size": "300K"},
    {"max_files": 5},
    {"kernel": "cpp_fused_*silu*"},
    {"stale": True},
    {"slim": True},
]


class Server:
    def __init__(self, home):
        self.home = home
        (home / "tmp").mkdir(parents=True)
        self.command = [PYTHON, WORKLOADS / "vllm_job.py", home / "llama"]

    def environment(self, layout, root):
        own = {"TMPDIR": self.home / "tmp", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0}
        return {**own, "VLLM_CACHE_ROOT": root, "VLLM_CONFIG_ROOT": self.home, **LAYOUTS[layout]}

    def start(self, layout, root, prefix=(), **env):
        return run(*prefix, *self.command, env=self.environment(layout, root) | env)

    def report(self, layout, root, prefix=(), **env):
        done = self.start(layout, root, prefix, **env)
        assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
        (line,) = (line for line in done.stdout.splitlines() if line.startswith('{"tokens"'))
        return json.loads(line)


def restore(root, pristine):
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(pristine, root)


def damaged_in_turn(root, pristine, one_of_a_kind=False):
    """Fills `root` afresh with each file cut, and then missing. Yields the file and the damage."""
    files = sorted(p for p in (pristine / "torch_compile_cache").rglob("*") if p.is_file())
    # Locks are empty, and any job makes them again.
    locks = [path for path in files if path.suffix == ".lock"]
    files = [path for path in files if path not in locks[1:]]
    if one_of_a_kind:
        kinds = {(len(p.parts), len(p.name), p.suffix): p for p in files}
        files = sorted(kinds.values())
    for file in files:
        for how in ("cut", "missing"):
            restore(root, pristine)
            path = root / file.relative_to(pristine)
            cut(path) if how == "cut" else path.unlink()
            yield path, how
