"""The commands agree on what a cache holds, and `prune` meets its limits or says why not."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachedoctor import list_kernels, prune, scan
from tests.support import caches
from tests.support.common import age, contents, rules


def size_of(paths):
    return sum(map(os.path.getsize, paths))


@pytest.mark.parametrize("name", caches.NAMES)
def test_scan_list_and_prune_agree(tmp_path, name):
    home = caches.place(name, tmp_path)
    age(home, 2)
    files = [str(home / file) for file in contents(home)]
    cache = [file for file in files if not caches.EXPORTED.fullmatch(file)]
    reports = [
        scan(home, select="unreadable"),
        list_kernels(home),
        prune(home, max_files=0, dry_run=True),
    ]
    for report in reports:
        assert report.roots == reports[0].roots and rules(report) == set()
        assert sum(root.files for root in report.roots) == len(cache)
        assert sum(root.bytes for root in report.roots) == size_of(cache)
        assert report.foreign == (len(files) - len(cache), size_of(files) - size_of(cache))
    by_label = reports[1].totals["kind"].values()
    assert sum(total["bytes"] for total in by_label) == size_of(cache)
    planned = [file for action in reports[2].actions for file in action.files]
    assert sorted(planned) == sorted(file for file in cache if not caches.STAYS.fullmatch(file))


selectors = st.fixed_dictionaries(
    {},
    optional={
        "older_than": st.sampled_from(["1d", "30d"]),
        "max_size": st.integers(0, 6 << 20).map("{}B".format),
        "max_files": st.integers(0, 150),
        "kernel": st.sampled_from(["add_one", "*softmax*", "none"]),
        "slim": st.just(True),
    },
).filter(bool)


@settings(max_examples=20)
@given(
    selectors,
    st.lists(st.sampled_from(["triton-2.3.1", "triton-3.6.0", "inductor-losses", "vllm-0.32-cpu"]), min_size=1, unique=True),
    st.randoms(use_true_random=False),
)  # fmt: skip
def test_any_mix_of_selectors(tmp_path_factory, chosen, names, random):
    top = tmp_path_factory.mktemp("mix")
    for name in names:
        home = caches.place(name, top)
        for folder in [home, *sorted(home.glob("*/*"))]:
            age(folder, random.choice([0, 2, 40]))
    (top / "weights.bin").write_bytes(bytes(1 << 20))
    before = contents(top)
    plan = prune(top, dry_run=True, **chosen)
    report = prune(top, **chosen)

    removed = {str(top / file) for file in before.keys() - contents(top).keys()}
    for each in (plan, report):
        assert {file for action in each.actions for file in action.files} == removed
    left = [top / file for file in contents(top) if file != "weights.bin"]
    is_within = size_of(left) <= int(chosen.get("max_size", "9999999999B")[:-1]) and len(
        left
    ) <= chosen.get("max_files", 1e99)
    notes = " ".join(report.notes)
    assert is_within == ("The limit is not met" not in notes)
    assert is_within or "Kept " in notes
