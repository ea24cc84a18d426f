"""From logs to causes."""

import csv
import gzip
import importlib.util
import io
import json
import lzma
import re
import shutil
import tracemalloc
from pathlib import Path

import pytest

from cachedoctor.archives import streams
from cachedoctor.logs import reader
from cachedoctor.logs.causes import CAUSES
from cachedoctor.logs.diagnose import diagnose
from cachedoctor.logs.signatures import MARKS, SIGNATURES, UNKNOWN
from tests.support.common import FIXTURES, cli, cli_json

LOGS = FIXTURES / "logs"
RULE_OF = {
    "name-max": "name-too-long",
    "windows-max-path": "path-too-long",
    "stale-handle": "concurrent-race",
    "manifest-json": "manifest-corrupt",
    "best-config": "autotune-corrupt",
    "short-library": "library-corrupt",
    "bundler": "member-missing",
    "python-abi": "library-foreign",
    "noexec": "dir-noexec",
    "no-passwd-entry": "user-unnamed",
    "python-headers": "python-headers-missing",
    "validator-mismatch": "tunableop-mismatch",
    "cuda-oom": "out-of-memory",
}
with (LOGS / "expected.tsv").open() as table:
    EXPECTED = list(csv.DictReader(table, delimiter="\t"))
FORMS = {
    "as is": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "coloured": lambda text: re.sub(r"(\w*Error)", "\x1b[1;35m\\1\x1b[0m", text).encode(),
    "64 ranks": lambda text: "".join(
        f"{n}: {line}\n" for line in text.splitlines() for n in range(64)
    ).encode(),
}


def found(data):
    data = data.encode() if isinstance(data, str) else data
    return diagnose(reader.blocks(io.BytesIO(data).read)).matches


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("row", EXPECTED, ids=lambda row: row["file"])
def test_sample_logs(row, form):
    (match,) = found(FORMS[form]((LOGS / row["file"]).read_text()))
    assert match.rule == RULE_OF[row["fault_kind"].partition("/")[2]]
    assert (match.path or "-") == row["cache_path"]


KEY = "XUID5ZZZZG6ZDMEN4KHVDGAJGXBENYJQWX6HH7566TFJGVQ6KBNQ"
ENTRY, MODULE = f"/data/kc/{KEY}", f"/data/ic/ab/cab{'c' * 49}"
FRAME = '  File "/env/site-packages/{}", line 9, in {}\n'
PUT, COMPILED = (
    FRAME.format("triton/runtime/cache.py", "put"),
    f'  File "{MODULE}.py", line 5, in call\n',
)
VARIANTS = [
    ("name-too-long", f"OSError: [Errno 63] File name too long: '{ENTRY}/k.ttir'"),
    ("path-too-long", PUT + "FileNotFoundError: [WinError 206] Der Dateiname ist zu lang: 'C:\\\\c\\\\x'"),
    ("rename-refused", PUT + "FileExistsError: [WinError 183] \u5f53\u6587\u4ef6\u5df2\u5b58\u5728: 'C:\\\\a' -> 'C:\\\\b'"),
    ("rename-refused", f"PermissionError: [WinError 5] Acc\xe8s refus\xe9: 'C:\\\\k\\\\{KEY}\\\\t' -> 'C:\\\\b'"),
    ("concurrent-race", f"OSError: [Errno 16] Device or resource busy: '{ENTRY}/tmp.pid_1_a'"),
    ("concurrent-race", f"FileNotFoundError: [Errno 2] No such file or directory: '{ENTRY}/tmp.pid_1_a/k.ptx' -> '{ENTRY}/k.ptx'"),
    ("concurrent-race", PUT + "OSError: [Errno 116] Stale file handle"),
    ("concurrent-race", "InductorError: ValueError: @jit functions should be defined in a Python file"),
    ("concurrent-race", f"FileNotFoundError: [Errno 2] No such file or directory: '{ENTRY}/k.cubin'"),
    ("member-missing", "KeyError: \"Unknown key: 'cubin'\""),
    ("dir-full", PUT + "OSError: [Errno 122] Disk quota exceeded"),
    ("dir-unwritable", "PermissionError: [Errno 13] Permission denied: '/.triton'"),
    ("graph-corrupt", FRAME.format("torch/_inductor/codecache.py", "load") + "_pickle.UnpicklingError: pickle data was truncated"),
    ("library-foreign", f"ImportError: /lib/libc.so.6: version `GLIBC_2.38' not found (required by {ENTRY}/cuda_utils.so)"),
    ("library-foreign", FRAME.format("triton/compiler/compiler.py", "_init_handles") + "SystemError: PY_SSIZE_T_CLEAN macro must be defined for '#' formats"),
    ("handle-stale", "FileNotFoundError: [Errno 2] No such file or directory: '/old/backbone/artifact_shape_None_subgraph_0'"),
    ("wrong-gpu", "RuntimeError: Triton Error [CUDA]: device kernel image is invalid"),
    ("torch-build", FRAME.format("torch/nn/functional.py", "relu") + "RuntimeError: CUDA error: no kernel image is available"),
    ("concurrent-race", COMPILED + "OSError: could not get source code"),
    ("out-of-memory", "CppCompileError: C++ compile error\ng++: fatal error: Killed signal terminated program cc1plus"),
    ("path-too-long", "ImportError: DLL load failed while importing cuda_utils: The filename or extension is too long."),
    ("compile-failed", "torch._inductor.exc.XPUCompileError: it broke"),
    ("triton-mismatch", "ImportError: cannot import name 'triton_key' from 'triton.compiler.compiler'"),
    ("kernel-global", "NameError('Cannot access global variable BLOCK from within @jit'ed function')"),
    ("compiler-missing", "RuntimeError: Failed to find C compiler. Please specify via CC environment variable."),
    ("cache-damaged", "Fatal Python error: Bus error\n"),
    ("manifest-corrupt", json.dumps({"log": PUT.join("\n\n").replace("put", "get_group") + "JSONDecodeError: Expecting value: line 1"})),
    ("shared-memory", COMPILED + "OutOfResources: out of resource: shared memory, Required: 262144"),
    ("shape-error", COMPILED + "AssertionError: expected size 8==16, stride 1==1 at dim=0"),
    ("host-shared-memory", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error."),
    ("entry-suspect", COMPILED + "ValueError: anything at all"),
    (None, COMPILED + '  File "/app/ops.py", line 3, in op\nValueError: the user\'s own'),
    (None, COMPILED + FRAME.format("app/save.py", "save") + "OSError: [Errno 28] No space left on device: '/ckpt/1.pt'"),
    (None, FRAME.format("app/config.py", "load") + "json.decoder.JSONDecodeError: Expecting value: line 1"),
    (None, "OSError: [Errno 36] File name too long: '/data/prompt of a thousand words.png'"),
    (None, f"ImportError: /env/site-packages/flash_attn.so: undefined symbol: _ZN3c10\nusing {ENTRY}"),
    (None, ""),
]  # fmt: skip


@pytest.mark.parametrize(("rule", "text"), VARIANTS, ids=lambda value: str(value)[:20])
def test_variants(rule, text):
    assert [match.rule for match in found(text)] == [rule] * bool(rule)


def test_another_ranks_traceback_is_not_this_ones():
    text = (
        f"[rank0]: {PUT}[rank1]: "
        + FRAME.format("app.py", "f")
        + "[rank1]: JSONDecodeError: Expecting value"
    )
    assert found(text) == []


@pytest.mark.compiler
def test_every_exception_class_of_inductor():
    source = Path(importlib.util.find_spec("torch").origin).with_name("_inductor") / "exc.py"
    names = re.findall(r"^class (\w+)", source.read_text(), re.M)
    assert len(names) > 10
    assert [name for name in names if not found(f"torch._inductor.exc.{name}: it broke")] == []


def test_every_signature_has_a_cause_and_every_cause_a_text():
    assert {signature.rule for signature in SIGNATURES} <= {*CAUSES, *MARKS, UNKNOWN}
    assert [cause["rule"] for cause in cli_json("explain", "rules")["causes"]] == list(CAUSES)
    assert "--for-root" in cli("explain", "manifest-stale").stdout
    assert "Did you mean manifest-stale" in cli("explain", "manifest-stail").stderr


def test_it_says_when_the_cache_is_innocent_and_when_it_does_not_know():
    assert "The cache is not to blame." in cli("explain", LOGS / "22-cuda-oom.txt").stdout
    assert cli("explain", "-", input="all is well").stdout.startswith("Cause unknown")


def test_an_empty_log_is_called_so():
    done = cli("explain", "-", input="")
    assert done.stdout.startswith("The log is empty.") and "2>&1" in done.stdout
    assert done.returncode == 0 and cli_json("explain", "-", input="")["causes"] == []


@pytest.mark.parametrize("text", [" \n\t\n", "\0" * 5000], ids=["spaces", "zeros"])
def test_a_blank_log_is_empty(text):
    assert cli("explain", "-", input=text).stdout.startswith("The log is empty.")


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, streams.compress])
def test_a_compressed_log_is_read(tmp_path, compress):
    text, path = b"step 1\nKeyError: 'cubin'\n", tmp_path / "log"
    path.write_bytes(text)
    causes = cli_json("explain", path)["causes"]
    path.write_bytes(compress(text))
    assert cli_json("explain", path)["causes"] == causes != []
    path.write_bytes(compress(text)[:-5])
    done = cli("explain", path)
    assert done.returncode == 2 and "is cut short" in done.stderr


@pytest.mark.parametrize("form", ["tar", "gztar", "zip"])
def test_an_archive_is_not_taken_for_a_log_without_faults(tmp_path, form):
    (tmp_path / "log").write_text("KeyError: 'cubin'\n")
    done = cli("explain", shutil.make_archive(tmp_path / "logs", form, tmp_path, "log"))
    assert done.returncode == 2 and "Unpack it" in done.stderr


def test_a_window_that_is_too_large_is_not_called_damage(tmp_path):
    # A frame with a window of 2 GiB and one raw block, of the text "x".
    (tmp_path / "log").write_bytes(bytes.fromhex("28b52ffd 00 a8 090000 78"))
    done = cli("explain", tmp_path / "log")
    assert done.returncode == 2 and "window of over 1 GiB" in done.stderr


def test_it_looks_at_a_path_that_exists(root, entry):
    (entry / "cuda_utils.so").touch()
    done = cli("explain", "-", input=f"ImportError: {entry}/cuda_utils.so: file too short")
    assert "The file is empty" in done.stdout and done.stdout.endswith(f"cachedoctor fix {root}\n")


@pytest.mark.parametrize("filler", [b"step 1 took 0.3 s\n", b"no line ends "])
def test_memory_stays_small(filler):
    stream = io.BytesIO(filler * ((30 << 20) // len(filler)) + b"\nKeyError: 'cubin'\n")
    tracemalloc.start()
    matches = diagnose(reader.blocks(stream.read)).matches
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [match.rule for match in matches] == ["member-missing"] and peak < 25 << 20


@pytest.mark.parametrize("zeros", [0, 200, 4096])
def test_a_log_that_begins_with_zeros(tmp_path, zeros):
    line = b"OSError: [Errno 36] File name too long: '/tmp/torchinductor_me/triton/0/AB/k.json'\n"
    (tmp_path / "log").write_bytes(bytes(zeros) + line)
    assert [cause["rule"] for cause in cli_json("explain", tmp_path / "log")["causes"]] == [
        "name-too-long"
    ]


def test_a_line_end_across_two_blocks_counts_once(tmp_path):
    line = b"OSError: [Errno 36] File name too long: '/tmp/torchinductor_me/triton/0/AB/k.json'\r\n"
    (tmp_path / "log").write_bytes(b"step\r\n" * 174_762 + b"abc\r\n" + line)
    (cause,) = cli_json("explain", tmp_path / "log")["causes"]
    assert cause["line"] == 174_764
