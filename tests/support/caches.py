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
# What `prune` must leave of a cache: headers, TunableOp's files, and locks outside a model's folder.
STAYS = re.compile(r"(?!.*/torch_compile_cache/).*(\.lock|\.h|/tunableop_results0\.csv)")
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
