"""The job's own file operations, which show what it uses and what it stores."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import Any

from . import cpp, graphs, kernels, log, models, trial

# Below an Inductor root. The group that matches is the name that all of an entry's files share.
_ENTRY = re.compile(
    r"(?:fxgraph.\w\w|aotautograd)[/\\]([af][a-z2-7]{51})[/\\][^.]"
    r"|(?:\w\w|locks|cache|dynamo)[/\\](c[a-z2-7]{51}|[0-9a-f]{64}|code_state_[^.]+)"
)
_is_installed = False


def _text(path: Any) -> str:
    return "" if path is None or isinstance(path, int) else os.fsdecode(path)


def _match_entry(path: str) -> re.Match[str] | None:
    """Match a path against Inductor's entries, if torch is the caller.

    Only what torch itself touches is a use, and not a backup that the job makes.
    """
    for root in (os.environ.get("TORCHINDUCTOR_CACHE_DIR", "").rstrip(os.sep), graphs.root()):
        if root and path.startswith(root + os.sep):
            match = _ENTRY.match(path[len(root) :].lstrip(os.sep))
            return match if match and log.caller("torch.") else None
    return None


def _on_read(path: Any, *_: Any) -> None:
    match = _match_entry(_text(path))
    if match:
        log.use(graphs.root(), match[1] or match[2])
        if match[1]:
            graphs.opened_keys.add(match[1])


def _on_open(path: Any, mode: Any, flags: int) -> None:
    # Most files that a warm job opens are those of Triton's hits.
    if isinstance(path, str) and path.rpartition(os.sep)[0] in kernels.looked_up:
        return
    _on_read(path)
    if flags & os.O_WRONLY:
        models.on_write(_text(path))
    else:
        kernels.on_read(_text(path))


def _on_import(module: str, path: Any, *_: Any) -> None:
    _on_read(path)


def _on_listdir(path: Any) -> None:
    """Record the use of a static kernel.

    Static kernels are loaded from C++. Before that, torch looks whether they are there.
    """
    if _text(path) and log.caller("torch._inductor.triton_bundler", "read_and_emit"):
        root, key = os.path.split(os.path.abspath(_text(path)))
        if len(key) >= 32:
            kernels.use(root, key)


def _on_mkdir(path: Any, *_: Any) -> None:
    if trial.is_on and log.caller("torch._inductor.runtime.", "cache_dir"):
        trial.confine(graphs.root() or _text(path))
    kernels.on_mkdir(_text(path))
    models.on_mkdir(_text(path))


def _on_rename(old: Any, new: Any, *_: Any) -> None:
    path = _text(new)
    kernels.on_rename(path)
    models.on_write(path)
    cpp.on_rename(path)
    match = _match_entry(path)
    if not match:
        return
    log.use(graphs.root(), match[1] or match[2])
    # Loading a Mega-Cache blob or an artifact of vLLM's writes entries, and compiles none.
    if log.caller("torch.", "load_cache_artifacts"):
        log.tell("blob", "unpacked", id=match[1] or match[2])
        return
    if match[1]:
        log.lookup(graphs.root(), "fx" if match[1][0] == "f" else "aot", match[1], "stored")
        if log.keeps_events:
            graphs.note_packages(match[1])
    elif path.endswith(".best_config"):
        kernels.on_best_config(graphs.root(), match[2], was_there=os.path.exists(path))


def _on_process(program: Any, command: Any, *_: Any) -> None:
    cpp.on_process(command)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "import": _on_import,
    "ctypes.dlopen": _on_read,
    "os.listdir": _on_listdir,
    "os.mkdir": _on_mkdir,
    "os.rename": _on_rename,
    "subprocess.Popen": _on_process,
}


def _on_event(
    event: str,
    arguments: tuple[Any, ...],
    handlers: dict[str, Callable[..., None]] = _HANDLERS,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> None:
    # Python calls this for every `id()` too, and until the very end, when all globals are gone.
    if event in handlers and not is_finalizing():
        log.guarded(handlers[event], *arguments)


def _install() -> None:
    global _is_installed
    if not _is_installed:
        _is_installed = True
        sys.addaudithook(_on_event)


def watch_inductor(module: Any) -> None:
    _install()
    log.tell("recorder", "torch", reason=graphs.version())
    cpp.wrap_write(module)


def watch_triton(module: Any) -> None:
    _install()
