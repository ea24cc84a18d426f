"""`preflight --read-only` with a real vLLM as its judge."""

import pytest

from tests.support.common import UNPRIVILEGED, cli, run
from tests.support.pasting import commands_in, paste
from tests.support.vllm import PYTHON, Server

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("layout", ["aot", "binary"])
def test_it_is_ready_when_vllm_hits(tmp_path, layout):
    server, root = Server(tmp_path), tmp_path / "cache"

    def bake_and_start():
        run("chmod", "-R", "a-w", root)
        run("chmod", "-R", "u+w", *root.rglob("locks"))
        arguments = ["preflight", root, "--read-only", "--python", PYTHON]
        done = cli(*arguments, env=server.environment(layout, root), prefix=UNPRIVILEGED)
        compiles = server.report(layout, root, UNPRIVILEGED)["compiles"]
        assert done.returncode == bool(compiles), done.stdout
        run("chmod", "-R", "u+w", root)
        return done

    server.report(layout, root)
    done = bake_and_start()
    assert done.returncode == (layout == "aot")
    if done.returncode:
        paste(commands_in(done.stdout)[0])
        assert bake_and_start().returncode == 0
