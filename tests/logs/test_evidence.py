"""`explain` blames nothing without evidence."""

import pytest

from tests.support.common import cli_json

START = 'Traceback (most recent call last):\n  File "/v/triton/compiler/compiler.py", line 9, in compile\n'


def explained(tmp_path, text):
    (tmp_path / "log").write_text(text)
    report = cli_json("explain", tmp_path / "log")
    assert report["unknown"] is None
    return report["causes"]


def test_a_gpu_newer_than_triton_has_one_cause(tmp_path):
    (cause,) = explained(
        tmp_path,
        f"{START}subprocess.CalledProcessError: Command 'ptxas --gpu-name=sm_130' returned 255.\n"
        f"{START}RuntimeError: Internal Triton PTX codegen error:\n"
        "ptxas fatal   : Value 'sm_130' is not defined for option 'gpu-name'\n",
    )
    assert cause["advice"].startswith("Upgrade") and "bisect" not in cause["advice"]


@pytest.mark.parametrize(
    ("error", "rule"),
    [
        ("UnicodeDecodeError: 'ascii' codec can't decode byte 0xe2 in position 7", "locale"),
        ("UnicodeEncodeError: 'ascii' codec can't encode character '\\xe9'", "locale"),
        ("UnicodeDecodeError: 'utf-8' codec can't decode byte 0xe2 in position 7", "cache-damaged"),
    ],
)
def test_an_ascii_locale_is_no_damage(tmp_path, error, rule):
    assert [cause["rule"] for cause in explained(tmp_path, START + error)] == [rule]


@pytest.mark.parametrize(("value", "rules"), [("1", []), ("", ["entry-partial"])])
def test_vllms_failure_has_two_causes_unless_the_variable_shows(
    tmp_path, monkeypatch, value, rules
):
    monkeypatch.setenv("TORCHINDUCTOR_FORCE_DISABLE_CACHES", value)
    causes = explained(tmp_path, "RuntimeError: vLLM failed to compile the model. The most likely")
    assert [cause["rule"] for cause in causes] == [*rules, "cache-disabled"]
