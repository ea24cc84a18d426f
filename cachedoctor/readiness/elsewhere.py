"""Where a cache can go when its directory is of no use, as a line for the user's shell."""

import os
from collections.abc import Callable, Iterator

from cachedoctor import words
from cachedoctor.kinds import extensions
from cachedoctor.kinds.inductor import location as inductor
from cachedoctor.kinds.triton import detect as triton
from cachedoctor.kinds.vllm import location
from cachedoctor.system import files, paths, settings

_INDUCTOR, _TRITON = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
# For each variable, the usual name of its folder, and the folder that a job would use now.
_CACHES = {
    _INDUCTOR: ("inductor", inductor.configured_root),
    _TRITON: ("triton", triton.configured_root),
    "VLLM_CACHE_ROOT": ("vllm", location.configured_root),
    "TORCH_EXTENSIONS_DIR": ("torch_extensions", extensions.configured_root),
}


def _named_in(path: str) -> list[str]:
    """The variables that lead to such a path, by its names alone."""
    parts = path.split("/")
    if "vllm" in parts or "torch_compile_cache" in parts:
        return ["VLLM_CACHE_ROOT"]
    return ["TORCH_EXTENSIONS_DIR"] if "torch_extensions" in parts else [_INDUCTOR, _TRITON]


def _variables_for(path: str, is_usable: Callable[[str], bool]) -> list[str]:
    """Those that lead a job to `path`, or to another folder that it would fail to make next."""
    roots = {name: root().path for name, (_, root) in _CACHES.items()}
    leading = [name for name, root in roots.items() if paths.overlap(path, root)] or _named_in(path)
    # One that exists may be a baked cache, whose hits must stay.
    failing = [
        name for name, root in roots.items() if not (os.path.exists(root) or is_usable(root))
    ]
    return [name for name in roots if name in leading + failing]


def _parents() -> Iterator[str]:
    """The folders that could take a cache."""
    found = [settings.user_cache_folder(), os.path.expanduser("~")]
    try:
        found += [settings.temporary_home(), "/var/tmp", "/tmp", os.getcwd(), "/dev/shm"]
    except FileNotFoundError:
        found += ["/var/tmp", "/dev/shm"]
    return (each for each in found if os.path.isdir(each) and not paths.breaks_compiler(each))


def other_tmpdir(is_usable: Callable[[str], bool]) -> dict[str, str]:
    """The variables that lead jobs to another default root, and leave their cache where it is."""
    default = inductor.default_root()
    would_move = inductor.configured_root().path == default and not paths.breaks_compiler(default)
    for parent in _parents():
        if files.is_writable(parent) and is_usable(os.path.join(parent, os.path.basename(default))):
            return {"TMPDIR": parent, **({_INDUCTOR: default} if would_move else {})}
    return {}


def for_another_host(path: str) -> str:
    """The same for a path in a log, as a phrase. No folder can be checked there."""
    if paths.is_windows(path):
        return f"set {_INDUCTOR} and {_TRITON} to a local folder"
    pairs = (f"{name}=/var/tmp/{_CACHES[name][0]}-$(id -u)" for name in _named_in(path))
    return f"`export {' '.join(pairs)}`"


def export_line(path: str, is_usable: Callable[[str], bool]) -> str | None:
    """The line that leads jobs from `path` to a usable folder. None if there is no such folder."""
    variables = _variables_for(path, is_usable)
    # Precompiled headers go to the default root whatever the variable says.
    headers = inductor.default_root()
    can_keep_headers = is_usable(headers) and not paths.breaks_compiler(headers)
    must_move_headers = _INDUCTOR in variables and not can_keep_headers
    owner = f"-{os.getuid()}" if hasattr(os, "getuid") else ""
    for parent in _parents():
        folder = os.path.join(parent, f"compile-cache{owner}")
        values = {name: os.path.join(folder, _CACHES[name][0]) for name in variables}
        wanted = list(values.values())
        if must_move_headers:
            values["TMPDIR"] = parent
            wanted.append(os.path.join(parent, os.path.basename(headers)))
        if all(is_usable(each) and not paths.is_within(each, path) for each in wanted):
            return words.export(values)
    return None
