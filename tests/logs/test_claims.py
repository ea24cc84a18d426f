"""`explain` claims what a log shows, and no more."""

import csv
import io
import re

import pytest

from cachedoctor import explain
from cachedoctor.logs import reader
from cachedoctor.logs.diagnose import diagnose
from tests.logs.test_explain import COMPILED, ENTRY, FORMS, FRAME, LOGS, MODULE
from tests.support.common import cli, cli_json, cut, one, snapshot, unpack
from tests.support.pasting import commands_in, paste


def rows_of(folder):
    with (LOGS / folder / "expected.tsv").open() as table:
        return list(csv.DictReader(table, delimiter="\t"))


@pytest.fixture
def said(tmp_path):
    def say(text):
        (tmp_path / "job.log").write_text(text)
        return explain(tmp_path / "job.log").to_json()

    return say


def blames(report):
    return [(cause["rule"], cause["blame"]) for cause in report["causes"]]


# By the number of the log: its rule, words of the answer, and the end of its path.
REPORTS = {
    "07": ("concurrent-race", "Upgrade Triton", ".tmp.pid_72_318204"),
    "13": ("artifact-corrupt", "cachedoctor fix", None),
    "14": ("entry-partial", "vLLM's folder unfinished", None),
    "24": ("name-too-long", "A back end made it", "_k2x9a1bq"),
    "28": ("library-foreign", "--stale", "cuda_utils.so"),
    "30": ("library-foreign", "another processor", "cuda_utils.so"),
    "33": ("dir-unwritable", "another user", ".lock"),
    "37": ("bundle-incomplete", "The files are valid", ".cubin"),
    "71": ("entry-suspect", "cachedoctor bisect", "rank_0_0/model"),
    "73": ("entry-suspect", "cachedoctor bisect", ".py"),
    "75": ("entry-suspect", "no compiled graph", "rank_0_0/model"),
    "78": ("autotune-unsaved", "cachedoctor why", None),
    "81": ("cache-disabled", "pip install redis", None),
    "82": ("lock-stale", "cachedoctor fix", "torch_extensions/py311_cu128"),
    "85": ("other-cache", "DG_JIT_CACHE_DIR", "kernel.cu"),
    "93": ("worker-crash", "num_workers=0", None),
}


@pytest.mark.parametrize("row", rows_of("reports"), ids=lambda row: row["file"])
def test_public_reports(row):
    rule, phrase, path_end = REPORTS[row["file"][:2]]
    report = explain(LOGS / "reports" / row["file"]).to_json()
    cause = report["causes"][0]
    assert (cause["rule"], report["unknown"]) == (rule, None)
    assert {each["cache_fault"] for each in report["causes"]} == {row["cache_fault"] == "yes"}
    assert phrase in f"{cause['meaning']} {cause['advice']}"
    assert cause["path"].endswith(path_end) if path_end else cause["path"] is None


def from_another_job(text):
    """The same kind of log, with other users, hashes, line numbers and ranks."""
    text = re.sub(r"\b[0-9a-f]{32,64}\b", lambda match: match[0][::-1], text)
    text = re.sub(r"(line |pid=|pid )\d+", r"\g<1>7", text)
    text = text.replace("u1", "maria").replace("/opt/env/lib/python3.11", "/v/lib64/python3.13")
    return text.replace("'weight'", "'bias'").replace("KeyError", "IndexError")


@pytest.mark.parametrize("form", FORMS)
def test_public_reports_in_other_forms(form):
    for row in rows_of("reports"):
        data = FORMS[form](from_another_job((LOGS / "reports" / row["file"]).read_text()))
        matches, unknown = diagnose(reader.blocks(io.BytesIO(data).read))
        assert ([m.rule for m in matches], unknown) == ([REPORTS[row["file"][:2]][0]], None), row


VARIABLES = {
    "flashinfer": "FLASHINFER_WORKSPACE_BASE",
    "deepgemm": "DG_JIT_CACHE_DIR",
    "tilelang": "TILELANG_CACHE_DIR",
    "cutedsl": "CUTE_DSL_CACHE_DIR",
    "unsloth": "UNSLOTH_COMPILE_LOCATION",
    "cudadriver": "CUDA_CACHE_PATH",
}


@pytest.mark.parametrize("row", rows_of("tools"), ids=lambda row: row["file"])
def test_other_tools(row):
    causes = explain(LOGS / "tools" / row["file"]).to_json()["causes"]
    if row["cache_fault"] == "no":
        assert not any(cause["cache_fault"] for cause in causes)
        return
    (cause,) = causes
    assert (cause["rule"], cause["tool"]["variable"]) == ("other-cache", VARIABLES[row["tool"]])
    assert cause["tool"]["folder"] in cause["meaning"]
    is_repaired = row["tool"] in ("flashinfer", "deepgemm", "tilelang", "cutedsl")
    assert ("cachedoctor fix" in cause["advice"]) == is_repaired


def test_deepep_is_not_taken_for_deepgemm():
    log = "RuntimeError: Assertion exception (/DeepEP/csrc/jit/compiler.hpp:9): runtime != nullptr"
    (cause,) = cli_json("explain", "-", input=log)["causes"]
    assert (cause["rule"], cause["tool"]["variable"]) == ("other-cache", "EP_JIT_CACHE_DIR")


def test_another_tools_cache_is_not_looked_at(tmp_path):
    library = tmp_path / ".cache/flashinfer/90a/cached_ops/norm/norm.so"
    library.parent.mkdir(parents=True)
    library.touch()
    before = snapshot(tmp_path)
    (cause,) = cli_json("explain", "-", input=f"OSError: {library}: file too short")["causes"]
    assert (cause["path"], cause["scanned"], cause["root"]) == (str(library), False, None)
    assert snapshot(tmp_path) == before


START = "Traceback (most recent call last):\n"
ODD = START + '  File "/app/train.py", line 3, in step\nZeroDivisionError: division by zero\n'
LOAD = "INFO [backends.py:9] Directly load the compiled graph(s) for compile range (1, 8)\n"
IN_GRAPH = START + FRAME.format("vllm/compilation/piecewise_backend.py", "__call__")
SIZE = "AssertionError: expected size 8==16, stride 1==1 at dim=0\n"


@pytest.mark.parametrize(
    ("text", "expected", "is_unknown"),
    [
        (ODD, [], True),
        (LOAD + ODD, [], True),
        (IN_GRAPH + "KeyError: 'x'", [], True),
        (LOAD + IN_GRAPH + "KeyError: 'x'", [("entry-suspect", "suspect")], False),
        (LOAD + IN_GRAPH + SIZE, [("entry-suspect", "suspect")], False),
        (LOAD + IN_GRAPH + "torch.OutOfMemoryError: x", [("out-of-memory", "not-cache")], False),
        (COMPILED + SIZE, [("shape-error", "unknown")], False),
        (START + SIZE, [("shape-error", "not-cache")], False),
        ("torch._inductor.exc.InductorError: KeyError: 3", [("inductor-error", "unknown")], False),
        ("CUDA error: an illegal memory access", [("kernel-fault", "unknown")], False),
        ("CppCompileError: C++ compile error", [("compile-failed", "unknown")], False),
        ("[__recompiles] Recompiling function f in a.py:3", [("recompiles", "unknown")], False),
        ("I1226 10:00:00 fx graph cache miss for key fabc", [("recompiles", "unknown")], False),
        # What the job survived does not account for its crash.
        ("redis not available but required for remote cache\n" + ODD, [("cache-disabled", "cache")], True),
        ("out of resource: shared memory\n" + ODD, [("shared-memory", "not-cache")], True),
        ("W1226 10:00:00 out of resource: shared memory\n" + START + COMPILED + "KeyError: 3",
         [("shared-memory", "not-cache"), ("entry-suspect", "suspect")], False),
        ("OutOfMemoryError: x\n" + START + COMPILED + "TypeError: y",
         [("out-of-memory", "not-cache"), ("entry-suspect", "suspect")], False),
        ("OutOfMemoryError: x\nInductorError: KeyError: 3",
         [("out-of-memory", "not-cache"), ("inductor-error", "unknown")], False),
        (IN_GRAPH + "DistBackendError: failed (run with NCCL_DEBUG=INFO for details)", [], True),
        (IN_GRAPH + "StopIteration", [], True),
        (COMPILED + '  File "/home/me/lib/ops.py", line 3, in op\nValueError: x', [], True),
        (FRAME.format("flashinfer/jit/core.py", "build")
         + "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'", [], True),
        ("/a/unsloth_compiled_cache/m.py:12: UserWarning: No such file: vocab", [], False),
        (f"ImportError: {MODULE}.so: cannot open shared object file: No such file",
         [("concurrent-race", "cache"), ("library-foreign", "cache")], False),
        ("fatal error: Python.h: No such file\nCalledProcessError: Command gcc failed",
         [("python-headers-missing", "not-cache")], False),
        ("out of resource: shared memory. Ignoring this choice.\nSegmentation fault",
         [("shared-memory", "not-cache")], True),
        ("Cubin file saved by TritonBundler not found\nAborted (core dumped)",
         [("bundle-incomplete", "not-cache")], True),
        ("    except torch.OutOfMemoryError:\nE   AssertionError: 1 == 2", [], True),
        ('  File "/a.py", line 1, in f\n    log("CUDA out of memory")\nKeyError: 1', [], True),
        ("InductorError: PermissionError: [Errno 13] Permission denied: 'nvcc'",
         [("inductor-error", "unknown")], False),
        (COMPILED.replace("call", "<module>") + "ImportError: cannot import name 'grid'",
         [("entry-suspect", "suspect")], False),
        ('  File "/app/cache.py", line 1, in get_group\nJSONDecodeError: Extra data', [], True),
        ('  File "/app/dump.py", line 1, in f\nKeyError: \'cubin\'', [], True),
        ("celery: redis not available", [], False),
        ("PermissionError: [Errno 13] Permission denied: '/home/u/.dj/mix.m3u'", [], False),
        # A launcher's last words are no second fault.
        ("OutOfMemoryError: x\n" + START + "errors.ChildFailedError: \n",
         [("out-of-memory", "not-cache")], False),
    ],
)  # fmt: skip
def test_blame(said, text, expected, is_unknown):
    report = said(text)
    assert (blames(report), bool(report["unknown"])) == (expected, is_unknown)
    for cause in report["causes"]:
        if cause["blame"] in ("suspect", "unknown"):
            next_step = "why" if cause["rule"] == "recompiles" else "bisect"
            assert f"`cachedoctor {next_step} " in cause["advice"]
            assert "will not help" not in cause["advice"]


def test_an_unknown_error_is_quoted_and_offers_bisect():
    text = cli("explain", "-", input=ODD).stdout
    assert text.startswith("Cause unknown") and "Line 3: ZeroDivisionError" in text
    assert "not to blame" not in text and "Next: cachedoctor bisect -- " in text
    assert cli_json("explain", "-", input=ODD)["unknown"]["line"] == 3


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("ImportError: {}/cuda_utils.so: file too short", "cachedoctor bisect"),
        ("OSError: [Errno 36] File name too long: '{}/k.ttir'", "cachedoctor run"),
        ("OSError: [Errno 122] Disk quota exceeded: '{}/k.ttir'", "Make room"),
    ],
)
def test_no_fix_is_advised_for_a_sound_cache(entry, error, advice):
    text = cli("explain", "-", input=error.format(entry)).stdout
    assert "finds no damage now" in text and advice in text and "cachedoctor fix" not in text


def test_damage_that_only_a_deep_scan_shows(root, entry):
    one(entry, "*.ttir").write_bytes(b"\xff" * 100)
    text = cli("explain", "-", input=f"ImportError: {entry}/cuda_utils.so: file too short").stdout
    assert text.endswith(f"Next: cachedoctor fix {root} --deep\n")


def test_a_folder_that_is_no_cache_is_not_called_sound(tmp_path, said):
    (tmp_path / "triton_cache").mkdir()
    (tmp_path / "triton_cache/notes.txt").touch()
    (cause,) = said(f"OSError: [Errno 116] Stale file handle: '{tmp_path}/triton_cache'")["causes"]
    assert (cause["root"], cause["scanned"]) == (f"{tmp_path}/triton_cache", False)


def test_the_path_is_the_failing_files(tmp_path, said):
    loader = COMPILED + FRAME.format("torch/_inductor/codecache.py", "_load_library")
    (cause,) = said(loader + "ImportError: /data/x/helper.so: file too short")["causes"]
    assert cause["path"] == "/data/x/helper.so"
    (cause,) = said(f"using {ENTRY}\nKeyError: 'cubin'")["causes"]
    assert cause["path"] is None

    # This traceback names only the module that was running, so a scan has to find the file.
    text = (
        COMPILED
        + FRAME.format("torch/_inductor/runtime/autotune_cache.py", "_read")
        + "JSONDecodeError: Extra data: line 1"
    )
    assert f"While running: {MODULE}.py" in cli("explain", "-", input=text).stdout
    root = unpack("inductor-losses", tmp_path)
    damaged, module = min(root.rglob("*.best_config")), min(root.glob("*/c*.py"))
    cut(damaged)
    (cause,) = said(text.replace(f"{MODULE}.py", str(module)))["causes"]
    assert cause["path"] == str(damaged)


def test_a_path_from_a_log_stays_inside_its_cure(said):
    path = ENTRY.replace("/kc/", "/a`;touch x;`$b/")
    (cause,) = said(f"OSError: invalid ELF header: '{path}/cuda_utils.so'")["causes"]
    (line,) = commands_in(cause["advice"])
    shown = paste(line.replace("cachedoctor fix", "echo")).stderr
    assert shown == path.rpartition("/")[0] + "\n"


def test_a_log_that_names_no_cache_leads_to_this_environments(root, entry):
    log, env = (LOGS / "05-empty-manifest.txt").read_text(), {"TRITON_CACHE_DIR": root}
    assert "give it as a PATH" in cli("explain", "-", input=log, env=env).stdout
    cut(manifest := one(entry, "__grp__*"), 0)
    (cause,) = cli_json("explain", "-", input=log, env=env)["causes"]
    assert (cause["path"], commands_in(cause["advice"])) == (
        str(manifest),
        [f"cachedoctor fix {root}"],
    )


def test_no_cure_from_a_log_removes_anything_for_good(root, entry, triton_site):
    text = cli("explain", "-", input=f"ImportError: {entry}/a.so: undefined symbol: x").stdout
    before = snapshot(root)
    (line,) = (each for each in commands_in(text) if "CMD" not in each)
    assert paste(line, env={"PYTHONPATH": triton_site("3.9.0")}).returncode == 0
    assert snapshot(root) == before


@pytest.mark.parametrize(
    ("path", "setting"),
    [
        ("/far/.cache/vllm/torch_compile_cache/a", "export VLLM_CACHE_ROOT="),
        ("/far/torch_extensions/py311/a", "export TORCH_EXTENSIONS_DIR="),
        (r"C:\far\torchinductor_u\a", "set TORCHINDUCTOR_CACHE_DIR"),
    ],
)
def test_the_cure_moves_the_cache_that_failed(said, path, setting):
    (cause,) = said(f"OSError: [Errno 28] No space left on device: '{path}'")["causes"]
    assert setting in cause["advice"]
