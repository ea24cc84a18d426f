"""What Inductor needs of a host: variables that leave its caches on, plain paths, and a header.

From 2.8, torch builds or locks a precompiled header whenever it loads a C++ kernel, even on a hit.
It lies below TMPDIR, wherever the cache is.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace

from cachedoctor import words
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.protocols import JobDirectory
from cachedoctor.kinds.inductor import checks, layout
from cachedoctor.kinds.inductor.location import LOCATION, default_root
from cachedoctor.kinds.shared_checks import (
    BLANK_FAILS,
    NO_REDIS,
    UNQUOTED,
    check_blank_folder,
    disabled_by,
    is_blank,
    unquoted,
)
from cachedoctor.system import files, paths, settings
from cachedoctor.system.folders import names_in
from cachedoctor.system.interpreter import Interpreter, Python, Torch
from cachedoctor.system.limits import why_unwritable
from cachedoctor.system.versions import release

_FX_CACHE = "TORCHINDUCTOR_FX_GRAPH_CACHE"
# By a value of torch's configuration: what it turns off, and the variables that set it.
_OFF = {
    ("force_disable_caches", True): (
        "all of torch's caches",
        ("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "TORCH_COMPILE_FORCE_DISABLE_CACHES"),
    ),
    ("fx_graph_cache", False): ("Inductor's graph cache", (_FX_CACHE, f"{_FX_CACHE}_DEFAULT")),
    ("enable_autograd_cache", False): ("the AOTAutograd cache", ("TORCHINDUCTOR_AUTOGRAD_CACHE",)),
}
_REMOTE = {
    "fx_graph_remote_cache": "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE",
    "enable_remote_autograd_cache": "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE",
    "autotune_remote_cache": "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE",
    "bundled_autotune_remote_cache": "TORCHINDUCTOR_BUNDLED_AUTOTUNE_REMOTE_CACHE",
    "automatic_dynamic_remote_pgo": "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_REMOTE_PGO",
}
_EVEN_FOR_A_HIT = "even for a hit on a C++ kernel"
_LAST_KNOWN_NOT_TO_QUOTE = (2, 16)


def check_variables(interpreter: Interpreter) -> Iterator[Finding]:
    if interpreter.torch:
        yield from _check_switches(interpreter, interpreter.torch)
    variable, python = LOCATION.variable, interpreter.python
    if python.torch_version and is_blank(variable) and not _can_use_blank_root(python):
        yield disabled_by(interpreter, [variable], BLANK_FAILS, "error")
    else:
        yield from check_blank_folder(interpreter, variable)


def _can_use_blank_root(python: Python) -> bool:
    """Before 2.13, torch tries to make a folder with no name."""
    try:
        root = os.path.abspath(os.environ[LOCATION.variable])
    except FileNotFoundError:
        return False
    is_usable = files.is_writable(root) and not paths.breaks_compiler(root)
    return is_usable and release(python.torch_version) >= (2, 13)


def _check_switches(interpreter: Interpreter, torch: Torch) -> Iterator[Finding]:
    for (name, value), (what, variables) in _OFF.items():
        if torch.switches.get(name) != value:
            continue
        present = [variable for variable in variables if variable in os.environ]
        if name == "fx_graph_cache" and release(torch.version) < (2, 5):
            message = f"torch {torch.version} has {what} off."
            advice = f"Turn it on: `{words.export({_FX_CACHE: '1'})}`."
            yield finding("cache-disabled", interpreter.path, message, advice=advice)
        elif present:
            yield disabled_by(interpreter, present, f"turns off {what}")
    remote = [variable for name, variable in _REMOTE.items() if torch.switches.get(name)]
    if remote and not interpreter.python.has_redis:
        yield disabled_by(interpreter, remote, f"turns on a remote cache, {NO_REDIS}")


def check_directories(directories: list[JobDirectory], interpreter: Interpreter) -> list[Finding]:
    """Check the folders that Inductor may use, and the header that goes with any of them."""
    if not (directories and interpreter.python.torch_version):
        return []
    found = [unquoted(path) for path, used, _ in directories if paths.breaks_compiler(used)]
    if not _is_known_not_to_quote(interpreter):
        found = _as_warnings(found)
    found += check_header(interpreter)
    # A job on a GPU seldom compiles C++.
    return _as_warnings(found) if interpreter.gpus else found


def _as_warnings(found: list[Finding]) -> list[Finding]:
    return [replace(fault, severity="warning") for fault in found]


def _is_known_not_to_quote(interpreter: Interpreter) -> bool:
    return release(interpreter.python.torch_version)[:2] <= _LAST_KNOWN_NOT_TO_QUOTE


def check_header(interpreter: Interpreter) -> Iterator[Finding]:
    if not interpreter.precompiles_headers:
        return
    root = default_root()
    if paths.breaks_compiler(temporary := os.path.dirname(root)):
        yield finding(
            "dir-unquoted",
            temporary,
            f"{UNQUOTED} TMPDIR, where it compiles a header even for a hit.",
            severity="error" if _is_known_not_to_quote(interpreter) else "warning",
            advice=_with_other_tmpdir("Set another"),
        )
    elif closed := _unwritable_for_header(root):
        yield finding(
            "dir-unwritable",
            closed,
            f"This user cannot write there, and torch keeps a header there {_EVEN_FOR_A_HIT}.",
            advice=_with_other_tmpdir("Make it writable, or set another TMPDIR"),
        )
    if os.name != "nt" and not shutil.which("openssl"):
        yield finding(
            "compiler-missing",
            interpreter.path,
            f"There is no openssl on PATH. torch runs it to hash a header, {_EVEN_FOR_A_HIT}.",
            advice="Install it: `apt-get install openssl`.",
        )


def _unwritable_for_header(root: str) -> str | None:
    """A header that is built already needs only its lock."""
    folder = os.path.join(root, layout.HEADERS)
    is_built = any(name.endswith((".gch", ".pch")) for name in names_in(folder))
    needed = [*([] if is_built else [folder]), os.path.join(folder, layout.LOCKS)]
    closed = [*filter(why_unwritable, needed), *checks.unwritable_locks(folder)]
    return closed[0] if closed else None


def _with_other_tmpdir(lead: str) -> str:
    """Advise the variables that lead jobs to another default root, and leave their cache be."""
    default = default_root()
    would_move = LOCATION.configured().path == default and not paths.breaks_compiler(default)
    for parent in filter(files.is_writable, settings.candidate_folders()):
        if not _unwritable_for_header(os.path.join(parent, os.path.basename(default))):
            values = {"TMPDIR": parent, **({LOCATION.variable: default} if would_move else {})}
            return f"{lead}: `{words.export(values)}`."
    return f"{lead}."
