"""A pull by a job whose environment lies at another path, judged by the real torch."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from cachedoctor import fingerprint, preflight, pull, push
from cachedoctor.archives import streams
from cachedoctor.kinds.inductor.builds import command_for
from cachedoctor.store import index
from cachedoctor.system.interpreter import Interpreter
from tests.support.common import CLI, run
from tests.support.cpu_job import WARM


@pytest.fixture
def moved_python(tmp_path):
    """The same packages in an environment at another path."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv", check=True)
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        (site / package.name).symlink_to(package)
    return tmp_path / "venv/bin/python"


def messages(report):
    return " ".join(f.message for f in report.findings if f.severity != "info")


def test_a_plain_job_hits_its_cpp_and_the_store_does_not_grow(
    cpu_job, moved_python, folder_store, tmp_path
):
    new = tmp_path / "new"
    assert push(cpu_job.root, folder_store).exit_code() == 0
    assert pull(folder_store, new, python=moved_python).findings == []
    # The header is built for the new folders, and is no kernel.
    assert cpu_job.report(new, python=[moved_python]) == WARM
    assert pull(folder_store, new, python=moved_python).transfer.entries == 0
    assert push(new, folder_store, python=moved_python).transfer.kernels == 0
    assert messages(preflight(new, python=moved_python, no_compile=True)) == ""
    # Both environments can share the cache.
    assert pull(folder_store, new).transfer.kernels == 1


def test_what_cannot_hit_is_named_by_pull_and_preflight(
    cpu_job, moved_python, folder_store, tmp_path
):
    here, there = fingerprint(), fingerprint(python=moved_python)
    # With a saved fingerprint and no record, nothing tells the compiler's command.
    push(cpu_job.root, folder_store, fingerprint=here)
    assert "not recorded" in messages(pull(folder_store, tmp_path / "a", fingerprint=there))
    assert messages(pull(folder_store, tmp_path / "b", fingerprint=here)) == ""
    report = preflight(cpu_job.root, python=moved_python, no_compile=True)
    assert "1 C++ kernel will be built again" in messages(report)

    push(cpu_job.root, tmp_path / "second")
    there.environment["compiler"] = "g++ (Other) 99.1.0"
    assert "another compiler" in messages(
        pull(tmp_path / "second", tmp_path / "c", fingerprint=there)
    )


@pytest.mark.slow
def test_a_job_with_flags_of_its_own_hits_through_its_records(
    cpu_job, moved_python, folder_store, tmp_path
):
    prefix = [*CLI, "run", "--store", folder_store, "--"]
    flags = {
        "TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG": 1,
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0,
    }
    assert cpu_job.report(tmp_path / "old", prefix=prefix, **flags)["compiles"] == 1
    done = cpu_job.start(tmp_path / "new", prefix=prefix, python=[moved_python], **flags)
    assert json.loads(done.stdout) == WARM and "compiled 0, pushed 0." in done.stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "g++ -I/usr/include/python3.11 -I/v/torch/include -I/usr/local/cuda/include -L/usr/lib/x86_64-linux-gnu -L/v/torch/lib ",
            "g++ -I/p/include/python3.11 -I/t/torch/include -I/usr/local/cuda/include -L/p/lib -L/t/torch/lib ",
        ),
        (
            "'/c/bin/c++ -I/c/include/python3.11 -I/c/lib/s/torch/include -I/c/include -L/c/lib/s/torch/lib -L/c/lib'",
            "'/p/bin/c++ -I/p/include/python3.11 -I/t/torch/include -I/p/include -L/t/torch/lib -L/p/lib'",
        ),
        ("g++ -I/elsewhere", "g++ -I/elsewhere"),
    ],
)
def test_only_the_environments_own_folders_move(old, new):
    folders = {
        "torch": "/t/torch",
        "include": "/p/include/python3.11",
        "lib": "/p/lib",
        "prefix": "/p",
    }
    assert command_for(old, folders) == new


@pytest.mark.compiler
def test_the_fingerprint_is_remembered_until_torch_changes(moved_python, monkeypatch):
    (torch,) = moved_python.parents[1].glob("lib/*/site-packages/torch")
    original = torch.resolve()
    torch.unlink()
    torch.mkdir()
    for part in original.iterdir():
        (torch / part.name).symlink_to(part)
    (source := torch / "version.py").unlink()
    shutil.copy2(original / "version.py", source)

    first, asked = fingerprint(python=moved_python), []
    ask = Interpreter.ask
    monkeypatch.setattr(Interpreter, "ask", lambda s, *a: (asked.append(a[-1]), ask(s, *a))[1])
    assert fingerprint(python=moved_python) == first and "torch" not in asked

    # An edit that keeps the file's size and time.
    before = source.stat()
    source.write_text(source.read_text().replace("debug = False", "debug = 0 > 1"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint(python=moved_python).torch_build != first.torch_build


def test_a_frozen_index_with_a_build_and_a_record_opens():
    frozen = (
        '{"version": 1, "revision": 2, "kind": "inductor", "place": "", "sha256": "", "size": 1, '
        '"entries": [{"id": "aa/caa.main.so", "role": "kernel", "files": ["aa/caa.main.so"], '
        '"size": 1, "pushed": 1, "unit": "", "build": {"kind": "inductor", "source": "0123456789", '
        '"compiler": "GCC: (Debian 12.2.0-14) 12.2.0", "torch": "/v/torch", "command": "g++"}}, '
        '{"id": ".cachedoctor/caa.key", "role": "record", "files": [".cachedoctor/caa.key"], '
        '"size": 1, "pushed": 1, "unit": ""}]}'
    )
    kernel, record = index.parse(streams.compress(frozen.encode())).entries
    assert (kernel.build["command"], record.role, record.build) == ("g++", index.RECORD, {})
