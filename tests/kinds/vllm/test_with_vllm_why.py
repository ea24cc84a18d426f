"""`why` and `run --expect-hits` on a real vLLM."""

import json
import shutil

import pytest

from cachedoctor import migrate, why
from tests.kinds.vllm.test_with_vllm import layouts
from tests.support.common import CLI, RECORDS, cut, explained, one
from tests.support.variants import assert_causes
from tests.support.vllm import Server

pytestmark = pytest.mark.vllm
EXPECT_HITS = [*CLI, "run", "--expect-hits", "--no-repair", "--"]


def assert_hits(misses):
    """With AVX-512 BF16, torch gives a model's first kernel that flag in some starts only."""
    assert_causes(misses, ["changed the C.. compiler's command:  -> -mavx512bf16"][: len(misses)])


@layouts("aot", "binary")
def test_why(clock, tmp_path, layout):
    server, root, output = Server(tmp_path), tmp_path / "cache", tmp_path / "why.json"

    def misses(root=root, **env):
        prefix = [*CLI, "why", "--format=json", "--output", output, "--"]
        done = server.start(layout, root, prefix, **env)
        assert done.returncode == 0, done.stderr[-3000:]
        report = json.loads(output.read_text())
        assert report["notes"] == []
        return report["misses"]

    assert_causes(misses(), ["new"])
    assert_hits(misses())
    warm = server.start(layout, root, EXPECT_HITS)
    assert warm.returncode == 0 and "Nothing compiled: 1 vLLM model" in warm.stderr, warm.stderr
    if layout == "aot":
        cut(one(root, "model"))
        done = server.start(layout, root, EXPECT_HITS)
        assert done.returncode == 1 and "\nlost  " in done.stderr and "vLLM model" in done.stderr
        assert explained(done.stdout + done.stderr) == ["artifact-corrupt"]

    variable = "changed VLLM_FLOAT32_MATMUL_PRECISION: highest -> high"
    assert_causes(misses(VLLM_FLOAT32_MATMUL_PRECISION="high"), [variable])
    tokens = r"changed scheduler_config\.max_num_batched_tokens: 64 -> 128"
    assert_causes(misses(BATCHED_TOKENS=128), [tokens])
    assert_causes(why(root).to_json()["misses"], [variable, tokens])

    for folder in list(root.rglob(RECORDS)):
        shutil.rmtree(folder)
    assert_causes(why(root).to_json()["misses"], [variable, "changed vLLM's configuration"])

    server.report(layout, root, [*CLI, "run", "--record", "--"])
    clock.repeat_records(root, days=(2, 14, 28, 40))
    assert migrate(root, tmp_path / "used", used_within="30d").exit_code() == 0
    shutil.rmtree(root)
    assert (
        len(list(tmp_path.glob("used/**/model" if layout == "aot" else "used/**/vllm_*.py"))) == 1
    )
    assert_hits(misses(tmp_path / "used"))
