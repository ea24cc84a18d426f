import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys

import pytest

from cachedoctor.kinds.registry import LOCATIONS
from tests.support import mounts
from tests.support.clock import Clock
from tests.support.common import place_fixture, run
from tests.support.cpu_job import CpuJob
from tests.support.judge import TESTED, Judge, site_of

# `make test-gpu` installs nothing, and its tests need no Hypothesis.
with contextlib.suppress(ImportError):
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"judges", "triton_site", "cpu_job"} & set(item.fixturenames):
            item.add_marker(pytest.mark.compiler)


@pytest.fixture(scope="session", autouse=True)
def _clean_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            ours = name.startswith(("TORCHINDUCTOR_", "CACHEDOCTOR_", "TRITON_CACHE", "GITHUB_"))
            if ours or name in (
                *(location.variable for location in LOCATIONS),
                "SGLANG_CACHE_DIR",
                "COLUMNS",
                "FORCE_COLOR",
                "VIRTUAL_ENV",
                "CONDA_PREFIX",
            ):
                patch.delenv(name)
        patch.setenv("CACHEDOCTOR_PAUSE", "0")
        # Some fixtures have C++ for AVX2, and some for AVX-512.
        patch.setenv("CACHEDOCTOR_VECTOR_BITS", "any")
        yield


@pytest.fixture(scope="session", autouse=True)
def _children_get_signals():
    """In the background or under `nohup` the suite ignores signals, and its children would too."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            # Unlike SIG_IGN, a handler does not outlive exec.
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def state(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("CACHEDOCTOR_STATE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def _own_cpu_for_real_jobs(request, monkeypatch):
    """What a job has just compiled here must never be called another CPU's."""
    is_live = request.path.name.startswith("test_with_") or request.path.parent.name == "gpu"
    if is_live or "cpu_job" in request.fixturenames:
        monkeypatch.delenv("CACHEDOCTOR_VECTOR_BITS")


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def entry(root):
    """A healthy Triton 3.6 entry of the kernel `add_one`."""
    return place_fixture("triton-3.6.0", root)


@pytest.fixture(scope="session")
def triton_site():
    def site(version):
        assert site_of(version).is_dir(), f"run `make .tools/triton-{version}`"
        return site_of(version)

    return site


@pytest.fixture(scope="session")
def judges(triton_site):
    started = {}

    def judge(version="3.6.0", hook=False):
        if (version, hook) not in started:
            triton_site(version)
            started[version, hook] = Judge(version, hook)
        return started[version, hook]

    yield judge
    for process in started.values():
        process.close()


@pytest.fixture(params=TESTED)
def version(request):
    return request.param


@pytest.fixture(scope="session")
def _filled_cpu_job(tmp_path_factory):
    assert importlib.util.find_spec("torch"), "run `make test`, which installs torch"
    return CpuJob(tmp_path_factory.mktemp("cpu"))


@pytest.fixture
def cpu_job(_filled_cpu_job):
    return _filled_cpu_job.restore()


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """An interpreter with neither torch nor Triton."""
    home = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    return home / "bin/python"


@pytest.fixture
def mount(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(kind, **settings):
            try:
                point = tmp_path / kind
                if point.exists():
                    point = tmp_path / f"another-{kind}"
                return stack.enter_context(mounts.mounted(kind, point, **settings))
            except mounts.CannotMount as error:
                pytest.skip(str(error))

        yield make


@pytest.fixture(scope="session")
def latin_1(tmp_path_factory):
    home = tmp_path_factory.mktemp("locale")
    command = ["localedef", "-i", "en_US", "-f", "ISO-8859-1", home / "en_US.ISO-8859-1"]
    if not shutil.which("localedef") or run(*command).returncode:
        pytest.skip("cannot build a Latin-1 locale here")
    return {"LOCPATH": home, "LC_ALL": "en_US.ISO-8859-1", "PYTHONUTF8": 0}
