"""What a limit on size takes, judged by the real torch and Triton."""

import json
import shutil
import sys

import pytest

from cachedoctor import prune, scan
from tests.support.common import WORKLOADS, run
from tests.support.cpu_job import WARM

MIB = 1024 * 1024


def size_of(*folders):
    return sum(root.bytes for root in scan(list(folders)).roots)


def test_the_header_goes_before_any_graph(cpu_job, tmp_path):
    headers = shutil.copytree(cpu_job.home / "tmp", tmp_path / "tmp")
    assert size_of(headers) > 100 * MIB
    prune([headers, cpu_job.root], max_size="100M")
    assert size_of(headers, cpu_job.root) < 100 * MIB and cpu_job.report() == WARM


@pytest.mark.slow
def test_each_function_hits_entirely_or_not_at_all(cpu_job, tmp_path):
    root, full = tmp_path / "cache", tmp_path / "full"

    def outcomes():
        env = {"TORCHINDUCTOR_CACHE_DIR": root, "TMPDIR": cpu_job.home / "tmp"}
        return json.loads(run(sys.executable, WORKLOADS / "functions.py", env=env).stdout)

    assert set(outcomes().values()) == {"MISS"}
    shutil.copytree(root, full)
    total, seen = size_of(root), set()
    for share in (0.95, 0.8, 0.5):
        shutil.rmtree(root)
        shutil.copytree(full, root)
        prune(root, max_size=int(total * share))
        assert size_of(root) <= total * share
        found = outcomes()
        assert "PART" not in found.values() and "HIT" in found.values(), (share, found)
        seen |= set(found.values())
    assert seen == {"HIT", "MISS"}


def test_little_more_goes_than_was_asked(judges, root):
    names = [f"kernel_{number}" for number in range(10)]
    total = size_of(judges().fill(root, *names))
    prune(root, max_size=int(total * 0.75))
    assert [judges()(root, name, peek=True) for name in names].count("HIT") == 7


def test_it_says_where_use_is_unknown(judges, mount):
    root = judges().fill(mount("tmpfs", options="noatime") / "cache", "one", "two")
    report = prune(root, max_size=size_of(root) - 1)
    assert f"Use is unknown in {root}" in " ".join(report.notes)
