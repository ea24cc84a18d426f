"""Parsing Python source."""

import sys
from concurrent.futures import ThreadPoolExecutor

from cachedoctor.formats import python_source


class Garbage:
    """Its finalizer runs in the middle of a parse, and lets another thread in."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        sum(range(2000))


def parse_at_depth(depth):
    if depth:
        return parse_at_depth(depth - 1)
    for _ in range(20):
        Garbage()
    return len(python_source.parse("x = f(a + 1)\n" * 300).body)


def test_many_threads_parse_at_once():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            assert set(threads.map(parse_at_depth, list(range(8)) * 8)) == {300}
    finally:
        sys.setswitchinterval(interval)
