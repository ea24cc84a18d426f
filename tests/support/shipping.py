"""Fixtures for the tests of archives, transfers and stores, whose conftest files import them."""

import json
import uuid

import pytest

from cachedoctor import fix
from tests.support import fleet
from tests.support.common import unpack


@pytest.fixture
def gpu_cache(tmp_path):
    """A real Inductor cache from a GPU, healthy where it lies, with a secret beside its entries."""
    root = unpack("inductor-losses", tmp_path / "node")
    fix(root, no_undo=True)
    (root / ".env").write_text(fleet.PASSWORD)
    return root


@pytest.fixture
def saved_host(tmp_path):
    path = tmp_path / "host.json"
    path.write_text(json.dumps(fleet.GPU_HOST.to_json()))
    return path


@pytest.fixture(autouse=True)
def _no_scratch_is_left(tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", None)
    yield
    assert [path.name for path in scratch.glob("cachedoctor-*")] == []


@pytest.fixture(autouse=True)
def _dummy_keys(monkeypatch, tmp_path):
    """No client looks for other keys, or for another host."""
    for name, value in fleet.s3_settings(fleet.free_port()).items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("AWS_PROFILE", raising=False)


@pytest.fixture(scope="session")
def _minio(tmp_path_factory):
    pytest.importorskip("obstore")
    if not fleet.MINIO.exists():
        pytest.skip("run `make .tools/minio`")
    with fleet.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def s3(_minio, _dummy_keys, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{_minio}")
    return f"s3://kernels/{uuid.uuid4().hex}"


@pytest.fixture
def folder_store(tmp_path):
    return f"file://{tmp_path}/store"


@pytest.fixture(params=["folder_store", "s3"])
def store(request):
    return request.getfixturevalue(request.param)
