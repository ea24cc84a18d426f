"""Logs of the compilers beside torch's and Triton."""

import pytest

from tests.support.common import cli, cli_json

LOADING = "12:00:01 - INFO - flashinfer.jit: Loading JIT ops: batch_decode\n"


def explained(tmp_path, text):
    (tmp_path / "log").write_text(text)
    return cli_json("explain", tmp_path / "log")["causes"]


@pytest.mark.parametrize(
    ("text", "tool"),
    [
        (f"starting\n{LOADING}\n", "FlashInfer"),
        ("[aiter] waiting for baton release at /x/build/lock_module_gemm", "AITER"),
        ("quack cache: corrupt cached object for key 0f (OSError: bad); deleting", "quack"),
        ("Cached JIT module sgl_kernel_jit_rope failed to load; rebuilding.", "SGLang's JIT"),
        (
            "Traceback (most recent call last):\n"
            '  File "/v/site-packages/deepspeed/ops/transformer/inference/triton/matmul_ext.py", '
            "line 9, in load\n    table = pickle.load(file)\nEOFError: Ran out of input\n",
            "DeepSpeed",
        ),
    ],
)
def test_the_tool_is_named(tmp_path, text, tool):
    (cause,) = explained(tmp_path, text)
    assert (cause["rule"], cause["tool"]["name"]) == ("other-cache", tool)


def test_a_load_that_the_job_outlived_is_no_hang(tmp_path):
    assert explained(tmp_path, f"{LOADING}The server is up.\n") == []


@pytest.mark.parametrize("line", ["Bus error (core dumped)", "Segmentation fault (core dumped)"])
def test_a_bare_signal_can_be_a_cut_library(tmp_path, line):
    (tmp_path / "log").write_text(line)
    text = " ".join(cli("explain", tmp_path / "log").stdout.split())
    assert "cut library" in text and "cachedoctor scan" in text
