"""Time `verify` and `preflight` on an sm_90 GPU.

python scripts/bench_gpu.py [launch] [deep] [preflight]
"""

import subprocess
import sys
import venv
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.measuring import build, compare_preflight, measure, run_parts, show, workplace
from tests.support.common import CLI, environment, unpack


def kernels(home):
    """28 that Inductor made for real models."""
    roots = [unpack(name, home) for name in ("inductor-losses", "inductor-two-precisions")]
    return sorted(path.parent for root in roots for path in root.glob("triton/0/*/*.cubin"))


def launch(home):
    root = build(home / "launch", kernels(home), 1000)
    show("verify, 1,000 kernels", measure(*CLI, "verify", root, runs=3))
    # Nothing is reloaded if the job's interpreter has no Triton.
    venv.create(home / "bare")
    bare = ["--python", home / "bare/bin/python"]
    show("the same with no reload", measure(*CLI, "verify", root, *bare, runs=3))


def deep(home):
    root = build(home / "deep", kernels(home), 360)
    # The driver would build equal PTX only once.
    for number, path in enumerate(root.glob("*/*.ptx")):
        path.write_text(f"{path.read_text()}// {number}\n")
    command = [*CLI, "verify", root, "--deep"]
    print(subprocess.check_output(command, env=environment(), text=True), end="")
    ours, alone = measure(*command, runs=3), measure(*command, "--jobs", 1, runs=1)
    show("verify --deep, 360 kernels", ours, alone, "--jobs 1")


def preflight(home):
    compare_preflight(home / "warm", runs=3)


if __name__ == "__main__":
    with workplace() as folder:
        run_parts({part.__name__: partial(part, folder) for part in (launch, deep, preflight)})
