import pytest


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """`bisect` copies every cache of its environment, so each test has an empty one."""
    home, scratch = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TMPDIR", str(scratch))
    for name in ("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TORCH_EXTENSIONS_DIR", "TRITON_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(home)
    yield scratch
    assert not list(scratch.glob("cachedoctor-*")), "a copy was left behind"
