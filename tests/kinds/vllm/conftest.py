import pytest

from cachedoctor.system import processes
from tests.support.common import FIXTURE_HOME, age, unpack

# For each layout: its archive, its folder in that, and where it was written.
STORED = {
    "aot": ("vllm-0.32-cpu", "vllm_aot", "/tmp/vllm_aot"),
    "binary": ("vllm-0.32-cpu", "vllm_artifacts", "/tmp/vllm_artifacts"),
    **{
        name: (
            "vllm-0.32-folders",
            f"vllm-0.32-folders/{name}",
            f"{FIXTURE_HOME}/vllm-0.32-folders/{name}",
        )
        for name in ("unpacked", "adaptor")
    },
}


@pytest.fixture(autouse=True)
def _no_server(request, monkeypatch):
    """A vLLM that is starting on this host would keep a model in a folder of the user's choice."""
    if not request.node.get_closest_marker("vllm"):
        monkeypatch.setattr(processes._RECENT, "processes", list)


@pytest.fixture
def stored(tmp_path):
    """A real vLLM's cache, two days old and so moved."""

    def place(layout, name=None):
        archive, folder, _ = STORED[layout]
        unpack(archive, tmp_path / "archive")
        root = (tmp_path / "archive" / folder).rename(tmp_path / (name or layout))
        age(root, 2)
        return root

    return place
