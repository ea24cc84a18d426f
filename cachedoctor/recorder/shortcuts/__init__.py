"""What `run` spares a job. No key and no result changes, and an unknown release is left alone."""

import re
import sys

_KNOWN = {"torch": ((2, 5), (2, 16)), "triton": ((3, 4), (3, 9))}


def is_known(package: str) -> bool:
    version = str(getattr(sys.modules[package], "__version__", ""))
    first, last = _KNOWN[package]
    return first <= tuple(map(int, re.findall("[0-9]+", version)[:2])) <= last
