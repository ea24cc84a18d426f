"""`bisect` on a real vLLM."""

import pytest

from tests.support.bisecting import bisected, culprits
from tests.support.common import contents, cut
from tests.support.vllm import Server

pytestmark = pytest.mark.vllm


def test_a_damaged_artifact(tmp_path):
    server, root = Server(tmp_path), tmp_path / "cache"
    env = server.environment("binary", root) | {"HOME": tmp_path}
    tokens = server.report("binary", root)["tokens"]
    assert server.start("binary", root, BATCHED_TOKENS=128).returncode == 0
    (used, other) = sorted(
        root.glob("torch_compile_cache/*"), key=lambda path: path.stat().st_mtime
    )
    cut(min(used.rglob("artifact_*")))
    assert server.start("binary", root).returncode != 0
    before = contents(other)

    report = bisected("--fix", "--", *server.command, env=env, timeout=3600)
    (name,) = culprits(report)
    assert report["exit"] == 0 and name.startswith(f"vLLM model {used}")
    assert server.report("binary", root)["tokens"] == tokens
    assert contents(other) == before
    assert '"compiles": 0' in server.start("binary", root, BATCHED_TOKENS=128).stdout
