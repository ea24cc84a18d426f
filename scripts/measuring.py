"""What the benchmarks share: timing whole processes, and building large caches."""

import base64
import contextlib
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.common import CLI, WORKLOADS, environment

# Runs a command from a small process, so that our own memory does not count as its peak.
MEASURE = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_WRONLY, 0) for n in (1, 2)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))
"""


def measure(*command, runs=5, before=lambda: None, **env):
    """Median seconds, and the peak memory of the largest process in MB."""
    samples = []
    for _ in range(runs):
        before()
        line = subprocess.check_output(
            [sys.executable, "-S", "-c", MEASURE, *map(str, command)], env=environment(**env)
        )
        seconds, peak, status = map(float, line.split())
        assert status == 0, command
        samples.append((seconds, peak))
    return statistics.median(s for s, _ in samples), max(peak for _, peak in samples)


def in_turns(*commands, runs, **env):
    """The same for each command. Taking turns shares a change in the machine's speed fairly."""
    rounds = [[measure(*command, runs=1, **env) for command in commands] for _ in range(runs)]
    return [
        (statistics.median(s for s, _ in own), max(peak for _, peak in own))
        for own in zip(*rounds, strict=True)
    ]


def show(work, ours, other=None, name=""):
    ratio = f"{ours[0] / other[0]:.2f}x {name} ({other[0]:.2f} s)" if other else ""
    print(f"{work:<44}{ours[0]:7.2f} s {ours[1]:5.0f} MB  {ratio}", flush=True)


def build(root, models, count, link=False):
    """`count` entries, each a model's files under a key of its own."""
    root.mkdir(parents=True)
    for number in range(count):
        digest = hashlib.sha256(b"%d" % number).digest()
        entry = root / base64.b32encode(digest).decode().rstrip("=")
        entry.mkdir()
        for path in models[number % len(models)].iterdir():
            if path.suffix != ".json":
                (os.link if link else shutil.copyfile)(path, entry / path.name)
                continue
            fields = json.loads(path.read_bytes())
            if "hash" in fields:
                fields["hash"] = digest.hex()
            else:
                fields["child_paths"] = {key: f"{entry}/{key}" for key in fields["child_paths"]}
            (entry / path.name).write_text(json.dumps(fields))
    os.sync()
    return root


# What `preflight` compiles, with the settings that it uses.
TINY_KERNEL = """
import os, tempfile
with tempfile.TemporaryDirectory() as cache:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
    import torch
    from torch._inductor import config
    config.cpp.vec_isa_ok = True
    x = torch.arange(64.0, device="cuda" if torch.cuda.is_available() else "cpu")
    assert torch.equal(torch.compile(lambda t: t * 2 + 1)(x), x * 2 + 1)
"""


def compare_preflight(cache, runs):
    """On the cache of a small job, which is filled first if need be."""
    if not cache.exists():
        job = [sys.executable, WORKLOADS / "timed.py"]
        subprocess.check_output(job, env=environment(TORCHINDUCTOR_CACHE_DIR=cache))
    command = [*CLI, "preflight", cache, "--fail-on", "never"]
    script, ours = in_turns([sys.executable, "-c", TINY_KERNEL], command, runs=runs)
    show("preflight", ours, script, "the script")


@contextlib.contextmanager
def workplace():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CACHEDOCTOR_STATE_DIR"] = f"{folder}/state"
        # An installed package has its bytecode.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        yield Path(folder)


def run_parts(parts):
    """Those that the command line names, or all."""
    for name in sys.argv[1:] or parts:
        started = time.perf_counter()
        parts[name]()
        print(f"[{name} took {time.perf_counter() - started:.0f} s]", flush=True)
