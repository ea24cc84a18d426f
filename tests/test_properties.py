"""Properties of the metadata and TunableOp readers, and the laws of `fix` and `undo`."""

import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachedoctor import fix, scan, undo
from cachedoctor.caches.cacheset import CacheSet
from cachedoctor.caches.locate import find_trees
from cachedoctor.core.arguments import read_options
from cachedoctor.kinds import tunableop
from cachedoctor.launch.verify import collect
from cachedoctor.system.limits import Target
from cachedoctor.system.pool import Pool
from tests.support.common import FIXTURES, age, contents, cut, place_fixture, snapshot, unpack
from tests.support.strategies import json_values, mutations

ENTRIES = sorted(path.name for path in (FIXTURES / "caches").glob("triton-*"))
FIELDS = [
    *("name", "hash", "target", "num_warps", "shared", "num_ctas"),
    *("tensordesc_meta", "triton_version"),
]


@pytest.mark.parametrize("field", FIELDS)
def test_any_metadata_gets_a_verdict(root, entry, field):
    metadata = entry / "add_one.json"
    real = json.loads(metadata.read_text())
    options = read_options(Target(), None, deep=True)

    @settings(max_examples=50)
    @given(json_values())
    def check(value):
        metadata.write_text(json.dumps({**real, field: value}))
        assert scan(root, deep=True).roots[0].kernels == 1
        (candidates,) = collect(CacheSet(find_trees(root), Pool(1)), options).by_root.values()
        assert len(candidates) == 1

    check()


@settings(max_examples=500)
@given(mutations((FIXTURES / "tunableop_results0.csv").read_bytes()))
def test_the_tunableop_reader_cleans_in_one_pass(data):
    results = tunableop.parse(data)
    again = tunableop.parse(results.clean)
    assert again.clean == results.clean
    assert (again.malformed, again.duplicates, again.encoding_errors) == ([], [], [])


def blank(path):
    path.write_text("{}")


def leave_as_temporary(path):
    path.rename(path.with_name(path.name[:99] + ".tmp.pid_1_0f"))


def copy_in_upper_case(path):
    if not path.stem.isupper():
        shutil.copy(path, path.with_name(path.stem.upper() + path.suffix))


DAMAGES = [os.unlink, cut, blank, leave_as_temporary, copy_in_upper_case]


def distinct(items, count):
    return st.lists(st.sampled_from(items), min_size=count, max_size=count, unique=True)


def damaged_cache(folder, draw):
    root = folder / "cache"
    for name in draw(distinct(ENTRIES, 4)):
        place_fixture(name, root)
    unpack("stored-v1", folder)
    stored = folder / "stored-v1" / draw(st.sampled_from(["before", "cache"]))
    shutil.copytree(stored, root, dirs_exist_ok=True)
    names = sorted(str(path.relative_to(root)) for path in root.glob("*/*"))
    for name in draw(distinct(names, draw(st.integers(0, 11)))):
        draw(st.sampled_from(DAMAGES))(root / name)
    if draw(st.sampled_from(["old", "old", "fresh"])) == "old":
        age(root, 2)
    return root


@pytest.mark.parametrize("place", ["in place", "moved"])
@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("target", [None, "ecryptfs", "macos"])
@settings(max_examples=5)
@given(draws=st.data())
def test_fix_twice_is_fix_once_and_undo_is_nothing(tmp_path_factory, target, deep, place, draws):
    root = damaged_cache(tmp_path_factory.mktemp("example"), draws.draw)
    if place == "moved":
        root = root.rename(root.with_name("moved"))
    before = contents(root)
    first = fix(root, target=target, deep=deep)
    once = snapshot(root)
    assert not any(finding.fixable for finding in first.findings)
    assert fix(root, target=target, deep=deep).actions == []
    assert snapshot(root) == once
    undo(root)
    assert contents(root) == before
