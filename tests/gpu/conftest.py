import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.common import WORKLOADS, run

SCRIPTS = {
    "kernels.py": ["kernels"],
    "shapes.py": ["shapes"],
    "models.py": ["resnet", "gpt2", "losses"],
    "features.py": ["flex", "autotune", "scans", "dynamic", "optimizer"],
}
SCRIPT_OF = {name: script for script, names in SCRIPTS.items() for name in names}
# These are no part of `every_cache`.
MODES = {"wrapper": "features.py", "own_kernel": "features.py"}


@pytest.fixture(scope="session", autouse=True)
def _hopper():
    if not shutil.which("nvidia-smi"):
        pytest.skip("no NVIDIA GPU")
    code = "import torch, triton; assert torch.cuda.get_device_capability() == (9, 0)"
    if run(sys.executable, "-c", code).returncode:
        pytest.skip("needs torch, Triton and an sm_90 GPU")


def start(workload, root, prefix=(), **env):
    plain = workload in ("kernels", "shapes")
    env["TRITON_CACHE_DIR" if plain else "TORCHINDUCTOR_CACHE_DIR"] = root
    return run(
        *prefix, sys.executable, WORKLOADS / (SCRIPT_OF | MODES)[workload], workload, env=env
    )


def job(workload, root, prefix=(), **env):
    done = start(workload, root, prefix, **env)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout.splitlines()[-1])
    return {
        key: report[key] for key in ("triton_compiles", "graph_misses", "static_kernels", "digest")
    }


def together(function, items):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


@pytest.fixture(scope="session")
def filled(tmp_path_factory, _hopper):
    """The cache of a workload, filled on first use. Tests change only copies of these."""
    home = tmp_path_factory.mktemp("filled")
    locks = {name: threading.Lock() for name in SCRIPT_OF}

    def fill(name):
        with locks[name]:
            if not (home / name).exists():
                job(name, home / name)
        return home / name

    return fill


@pytest.fixture(scope="session")
def every_cache(filled):
    return together(filled, SCRIPT_OF)
