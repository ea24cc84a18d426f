import pytest

from tests.support.jobs import Node
from tests.support.shipping import _dummy_keys, _minio, folder_store, s3, store  # noqa: F401


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "node")


@pytest.fixture
def replica(tmp_path):
    return Node(tmp_path / "replica")
