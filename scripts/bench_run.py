"""What `run` costs a job, and what it saves ranks that tune.

    python scripts/bench_run.py [overhead]
    python scripts/bench_run.py tuning        needs a GPU

`overhead` needs torch. Its job has Triton's own cache manager look up each of 1,000 kernels.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.measuring import build, in_turns, run_parts, show, workplace
from tests.support.common import CLI, FIXTURES, WORKLOADS
from tests.support.jobs import Node, python, reports_of

KERNELS, SERVING_SECONDS = 1000, 30
LOOK_UP = """
import base64, os, sys, time
from triton.runtime.cache import get_cache_manager
for name in os.listdir(os.environ["TRITON_CACHE_DIR"]):
    if len(name) == 52:
        assert get_cache_manager(base64.b32decode(name + "====").hex()).get_group("add_one.json")
print("warm", flush=True)
time.sleep(float(sys.argv[1]))
"""


def overhead(home):
    node, store = Node(home / "node"), ["--store", home / "store"]
    build(node.root, list((FIXTURES / "caches/triton-3.6.0").iterdir()), KERNELS)
    job = [*python(LOOK_UP), 0]
    assert f"pushed {KERNELS:,} entries" in node.run(*store, job=job).stderr
    commands = (
        [*CLI, "run", *store, "--", *job],
        [*CLI, "run", "--", *job],
        job,
        python("import torch"),
    )
    stored, plain, bare, torch = in_turns(*commands, runs=9, **node.env)
    show("run --store adds", (stored[0] - bare[0], stored[1]), torch, "import torch")
    show("run adds", (plain[0] - bare[0], plain[1]), torch, "import torch")
    print(
        "while the job runs: {:.2%} of a core; {:.0f} MB beside the job at most".format(
            *_watch(node, store)
        )
    )


def _watch(node, options):
    """Returns the share of a core while the job serves, and the peak memory from start to end."""
    with node.started(*options, job=[*python(LOOK_UP), SERVING_SECONDS]) as process:
        supervisor, peak, serving = psutil.Process(process.pid), 0, []
        while process.poll() is None:
            try:
                everyone = [supervisor, *supervisor.children(recursive=True)]
                ours = [p for p in everyone if p.cmdline()[2:3] != [LOOK_UP]]
                peak = max(peak, sum(p.memory_full_info().pss for p in ours))
                if len(ours) < len(everyone):
                    spent = sum(sum(p.cpu_times()[:4]) for p in ours)
                    serving.append((time.monotonic(), spent))
            except psutil.Error:
                continue
            time.sleep(0.02)
    (start, before), (end, after) = serving[0], serving[-2]
    return (after - before) / (end - start), peak / 1e6


def tuning(home):
    for kernel in ("attention", "matmul"):
        print(kernel)
        _compare_tuning(home / kernel, [sys.executable, WORKLOADS / "tuned.py", kernel, 48])


def _compare_tuning(home, job):
    times = {}
    for name, bare in (("plain", True), ("under run", False)):
        node = Node(
            home / name.replace(" ", "-"), triton=None, PYTHONPATH=os.environ.get("PYTHONPATH", "")
        )
        started = time.monotonic()
        reports = reports_of(node.together([{}] * 4, job=job, bare=bare))
        times[name] = time.monotonic() - started
        assert all(report["right"] for report in reports)
        tuned, compiles = max(r["seconds"] for r in reports), sum(r["compiles"] for r in reports)
        print(
            f"4 ranks, {name}: {times[name]:.1f} s, {tuned:.1f} s of it tuning, {compiles} compiles"
        )
    print(f"{times['under run'] / times['plain']:.2f}x")


if __name__ == "__main__":
    with workplace() as folder:
        sys.argv[1:] = sys.argv[1:] or ["overhead"]
        run_parts({part.__name__: partial(part, folder) for part in (overhead, tuning)})
