"""Log each kernel and graph that this process compiles, for `run --expect-hits`.

Python imports this at start-up because its folder is on PYTHONPATH. It watches the job's own file
operations, so other jobs that share the cache do not count.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import re
import sys
from types import FrameType
from typing import Any

_LOG = os.environ.get("CACHEDOCTOR_COMPILE_LOG")
_GRAPH = re.compile(r"[/\\]fxgraph[/\\]\w\w[/\\]\w+[/\\]\w+$")
_VLLM_MODEL = re.compile(r"torch_aot_compile[/\\]\w+[/\\]rank_\w+[/\\]model$")
# Instruction-set probes are built the same way. The reader of the log tells them apart.
_CPP_SOURCE = re.compile(r"[/\\]c[a-z2-7]{51}(\.main)?\.cpp$")


def _record(kind: str, path: str) -> None:
    descriptor = os.open(_LOG or "", os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, json.dumps([kind, os.path.abspath(path)]).encode() + b"\n")
    finally:
        os.close(descriptor)


def _is_loading_a_blob() -> bool:
    """Loading a Mega-Cache blob or an artifact of vLLM's writes graphs, and compiles none."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "load_cache_artifacts":
        frame = frame.f_back
    return frame is not None


def _watch(event: str, arguments: tuple[Any, ...]) -> None:
    try:
        if event == "os.rename":
            path = os.fsdecode(arguments[1])
            if os.path.basename(path).startswith("__grp__"):
                _record("triton", path)
            elif _GRAPH.search(path) and not _is_loading_a_blob():
                _record("graph", path)
            elif _VLLM_MODEL.search(path):
                _record("model", path)
        elif event == "subprocess.Popen":
            command = arguments[1]
            words = command.split() if isinstance(command, str) else map(os.fsdecode, command)
            for word in words:
                if _CPP_SOURCE.search(word):
                    _record("cpp", word)
    except (OSError, TypeError):
        pass


def _run_shadowed() -> None:
    """The job's environment may have a sitecustomize of its own."""
    here = os.path.dirname(os.path.abspath(__file__))
    rest = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if _LOG:
        sys.addaudithook(_watch)
        _record("python", sys.executable)
    _run_shadowed()
