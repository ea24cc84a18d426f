"""Real caches of every kind, from the fixtures, with no compiler."""

import re
import shutil
from pathlib import Path

from tests.support.common import FIXTURES, place_fixture, unpack

ENTRIES = sorted(path.name for path in (FIXTURES / "caches").glob("triton-*"))
ARCHIVES = [
    "inductor-losses",
    "inductor-flex",
    "inductor-cpp-wrapper",
    "inductor-cpu",
    "vllm-0.32-cpu",
]
NAMES = [*ENTRIES, *ARCHIVES, "tunableop"]
# What `prune` must leave of a cache: locks, headers, vLLM's own files and TunableOp's.
STAYS = re.compile(r".*(\.lock|\.h|/model|/backbone/[^/]+|/tunableop_results0\.csv)")
# AOTInductor's exports, in and beside the CPU cache.
EXPORTED = re.compile(r".*/(export|c[a-z2-7]{51})/[^/]+")


def place(name, folder):
    """Put the cache of that name below `folder`, and return the folder that holds it."""
    home = Path(folder) / name
    home.mkdir(parents=True)
    if name in ENTRIES:
        place_fixture(name, home)
    elif name in ARCHIVES:
        unpack(name, home)
    else:
        shutil.copy(FIXTURES / "tunableop_results0.csv", home)
    return home
