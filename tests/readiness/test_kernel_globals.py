"""`kernel-global` against the real Triton."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from cachedoctor.readiness.source import ALLOW, check_file
from cachedoctor.system.interpreter import release
from tests.support.common import cli, cli_json, run

HEAD = "import math, os, triton, triton.language as tl\n"
KERNEL = "@triton.jit\ndef kernel(out):\n    tl.store(out, {})\n"
# Each is compiled with VALUE as 2 and then as 3, from the same line of the same file.
CASES = {
    "plain": "X = VALUE\n" + KERNEL.format("X"),
    "constexpr": "X = tl.constexpr(VALUE)\n" + KERNEL.format("X"),
    "annotated": "X: tl.constexpr = VALUE\n" + KERNEL.format("X"),
    "both": "X: tl.constexpr = tl.constexpr(VALUE)\n" + KERNEL.format("X"),
    "computed": "Y = VALUE\nX = math.sqrt(Y) * 2\n" + KERNEL.format("X"),
    "from the environment": "X = int(os.getenv('NONE', VALUE))\n" + KERNEL.format("X"),
    "unpacked": "X, Y = VALUE, 1\n" + KERNEL.format("X"),
    "imported": "from constants import X\n" + KERNEL.format("X"),
    "aliased jit": "from triton import jit as j\nX = VALUE\n"
    + KERNEL.format("X").replace("triton.jit", "j"),
    "aliased constexpr": "from triton.language import constexpr as c\nX = c(VALUE)\n"
    + KERNEL.format("X"),
    "in a helper": "X = VALUE\n@triton.jit\ndef get():\n    return tl.full((), X, tl.int32)\n"
    + KERNEL.format("get()"),
    "python function": "def get():\n    return VALUE\n" + KERNEL.format("get()"),
    "jit function": "@triton.jit\ndef get():\n    return VALUE\n" + KERNEL.format("get()"),
    "shadowed by a parameter": "out = 5\n" + KERNEL.format("VALUE"),
    "shadowed by a local": "X = 5\n"
    + KERNEL.format("X").replace("    tl", "    X = VALUE\n    tl"),
    "module alias": "lang = tl\n" + KERNEL.format("VALUE").replace("tl.store", "lang.store"),
    "dtype": "T = tl.float32\n" + KERNEL.format("tl.full((), VALUE, T)"),
    "unused": "X = 5\n" + KERNEL.format("VALUE"),
}
TRY = """
import importlib.util, json, linecache, os, sys, triton
from pathlib import Path
from triton.backends.compiler import GPUTarget
results = {}
for path in map(Path, sys.argv[1:]):
    template, texts = path.read_text(), []
    os.environ["TRITON_CACHE_DIR"] = f"{path}.cache"
    try:
        for value in "23":
            path.write_text(template.replace("VALUE", value))
            path.with_name("constants.py").write_text(f"X = {value}")
            sys.modules.pop("constants", None)
            sys.path[0] = str(path.parent)
            linecache.clearcache()
            spec = importlib.util.spec_from_file_location("case", path)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            signature = {0 if triton.__version__ < "3.2" else "out": "*fp32"}
            source = triton.compiler.ASTSource(module.kernel, signature)
            texts.append(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ttir"])
        results[path.stem] = "warning" if texts[0] == texts[1] else None
    except Exception:
        results[path.stem] = "error"
print(json.dumps(results))
"""


@pytest.mark.parametrize("allowed", ["0", "1"])
def test_it_agrees_with_triton(tmp_path, triton_site, version, allowed, monkeypatch):
    paths = [tmp_path / f"{name}.py" for name in CASES]
    for path in paths:
        path.write_text(HEAD + CASES[path.stem])
    monkeypatch.setenv(ALLOW, allowed)
    env = {"PYTHONPATH": triton_site(version)}
    done = run(sys.executable, "-B", "-c", TRY, *paths, env=env)
    found = {path.stem: check_file(str(path), release(version)) for path in paths}
    severities = {name: each[0].severity if each else None for name, each in found.items()}
    assert severities == json.loads(done.stdout)


def test_the_finding_names_file_line_and_variable(tmp_path, bare_python):
    path = tmp_path / "kernels.py"
    path.write_text(
        HEAD + "raise SystemExit('never imported')\nBLOCK = 64\n" + KERNEL.format("BLOCK")
    )
    arguments = ["preflight", tmp_path / "none", "--source", tmp_path, "--python", bare_python]
    (finding,) = cli_json(*arguments, "--select", "kernel-global")["findings"]
    assert (finding["path"], finding["line"]) == (str(path), 6) and "BLOCK" in finding["message"]
    assert ALLOW in cli(*arguments, env={ALLOW: 1}).stdout


@pytest.mark.slow
def test_no_false_alarm_on_shipped_kernels(triton_site, version):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    folders = [triton_site(version)]
    # torch is written for a recent Triton.
    if version != "3.1.0":
        folders.append(torch)
    paths = [
        path for folder in folders for path in folder.rglob("*.py") if b"jit" in path.read_bytes()
    ]
    found = [f for path in paths for f in check_file(str(path), release(version))]
    found = [f for f in found if f.rule != "autotune-unsaved"]
    assert len(paths) > 10
    assert [(f.path, f.line, f.message) for f in found if f.rule == "kernel-global"] == []
