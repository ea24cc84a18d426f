"""What Inductor needs of a host, and what a job still writes or builds there on a hit."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace

from cachedoctor import words
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Entry
from cachedoctor.core.protocols import FirstStart, JobDirectory
from cachedoctor.core.rules import Severity
from cachedoctor.formats import pickle_values
from cachedoctor.formats.pickle_values import field
from cachedoctor.kinds.inductor import checks, classify, keys, layout, megacache
from cachedoctor.kinds.inductor import graphs as graph_files
from cachedoctor.kinds.inductor.location import LOCATION, default_root
from cachedoctor.kinds.shared_checks import (
    BLANK_FAILS,
    NO_REDIS,
    START_ONCE,
    UNQUOTED,
    check_blank_folder,
    disabled_by,
    is_blank,
    unquoted,
)
from cachedoctor.kinds.triton.location import LOCATION as TRITON
from cachedoctor.system import files, paths, settings
from cachedoctor.system.folders import names_in
from cachedoctor.system.interpreter import Interpreter, Python, Torch, release
from cachedoctor.system.limits import why_unwritable
from cachedoctor.system.pool import Pool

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
_SETTING = re.compile(rb"inductor_config\[([\w.]+)\]: (True|False|None|-?[0-9]+)(?![\w.])")
_THREADS = re.compile(rb"\] cpp_runtime_thread_count: ([0-9]{1,6})")
_HEADER = "cpp_cache_precompile_headers"
_WRITABLE_LOCKS = "Mount a writable folder there, such as a tmpfs, or make it writable for all."
_HEADER_IS_ON = b"inductor_config[cpp_cache_precompile_headers]: True"
_BUILDS_HEADER = (
    "Inductor's precompiled header, which it keeps below the temporary folder. To avoid that, set "
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS=0 both when the cache is filled and in the image. "
    "In torch 2.8, set torch._inductor.config.cpp_cache_precompile_headers = False instead."
)
_COMPILER = (
    "Its C++ kernels need the same compiler, Python path, vector width and thread count in the "
    "container."
)
_USER = "Set USER in the image, since torch before 2.13 fails for a user id that has no name."


def check_variables(interpreter: Interpreter) -> Iterator[Finding]:
    if interpreter.torch:
        yield from _check_switches(interpreter, interpreter.torch)
    variable, python = LOCATION.variable, interpreter.python
    if python.torch_version and is_blank(variable) and not _can_use_blank_root(python):
        yield disabled_by(interpreter, [variable], BLANK_FAILS, "error")
    else:
        yield from check_blank_folder(interpreter, variable)


def _can_use_blank_root(python: Python) -> bool:
    """Tell whether torch can use a blank root. Before 2.13, it tries to make a nameless folder."""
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
    return [replace(original, severity="warning") for original in found]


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
    elif unwritable := _unwritable_for_header(root):
        yield finding(
            "dir-unwritable",
            unwritable,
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
    """Find a path that the header needs and this user cannot write.

    A header that is built already needs only its lock.
    """
    folder = os.path.join(root, layout.HEADERS)
    is_built = any(name.endswith((".gch", ".pch")) for name in names_in(folder))
    needed = [*([] if is_built else [folder]), os.path.join(folder, layout.LOCKS)]
    unwritable = [*filter(why_unwritable, needed), *checks.unwritable_locks(folder)]
    return unwritable[0] if unwritable else None


def _with_other_tmpdir(lead: str) -> str:
    """Advise the variables that lead jobs to another default root, and leave their cache be."""
    default = default_root()
    would_move = LOCATION.configured().path == default and not paths.breaks_compiler(default)
    for parent in filter(files.is_writable, settings.candidate_folders()):
        if not _unwritable_for_header(os.path.join(parent, os.path.basename(default))):
            values = {"TMPDIR": parent, **({LOCATION.variable: default} if would_move else {})}
            return f"{lead}: `{words.export(values)}`."
    return f"{lead}."


def check(
    root: str,
    entries: list[Entry],
    kept_elsewhere: set[str],
    interpreter: Interpreter,
    pool: Pool,
) -> Iterator[Finding]:
    """Check that a job can hit these entries without writing in the root.

    `kept_elsewhere` are the keys of Triton entries that the job will find in another folder.
    """
    locks = os.path.join(root, layout.LOCKS)
    if any(entry.category == classify.CPP_KERNEL for entry in entries):
        if not os.path.isdir(locks):
            message = "It does not exist, and a job cannot make it in a read-only cache."
            yield finding("locks-unwritable", locks, message, advice=_WRITABLE_LOCKS)
        elif unwritable := checks.unwritable_locks(root):
            message = "This user cannot write it."
            yield finding("locks-unwritable", unwritable[0], message, advice=_WRITABLE_LOCKS)
    graphs = [entry.path for entry in entries if entry.category == classify.FX_GRAPH]
    for missing in pool.map("Reading graphs", lambda path: _missing_paths(root, path), graphs):
        for path in missing:
            if os.path.basename(path) in kept_elsewhere:
                continue
            message = "It is missing, and a hit on its graph would write it."
            yield finding("dir-unwritable", path, message, advice=START_ONCE)
    if torch := interpreter.torch:
        known = zip(graphs, pool.map("Reading graphs", graph_files.read, graphs), strict=True)
        own = [
            path for path, graph in known if graph and graph.torch_hash in (None, torch.key_hash)
        ]
        yield from _check_libraries(root, own, interpreter)
        yield from _check_settings(root, own, interpreter)
        yield from _check_threads(root, own, torch.threads)
    yield from _check_traced(entries)


def _check_libraries(root: str, graphs: list[str], interpreter: Interpreter) -> Iterator[Finding]:
    """Find the libraries that a hit on these graphs would have to build.

    A library's name hashes the compiler's command, so only the job's torch can tell it.
    """
    candidates = (_module_path(root, _read_values(graph)) for graph in graphs)
    modules = [path for path in candidates if _has_cpp(path)]
    if not modules:
        return
    missing = interpreter.ask("lookups.py", "libraries", root, stdin=json.dumps(modules))
    if not isinstance(missing, list):
        message = f"torch could not look for its C++ kernels: {missing['error']}"
        yield finding("dir-unwritable", root, message, advice=START_ONCE)
        return
    for path in missing:
        message = "It is missing, and a hit on this host would build it."
        yield finding("dir-unwritable", path, message, advice=START_ONCE)


def _has_cpp(module: str) -> bool:
    with contextlib.suppress(OSError):
        return (
            re.search(r"async_compile\.cpp|CppWrapperCodeCache", files.read_text(module))
            is not None
        )
    return False


def _check_settings(root: str, graphs: list[str], interpreter: Interpreter) -> Iterator[Finding]:
    """Compare the settings that the graphs were made with to this job's.

    A job's own code may change any setting, so only those of the environment are compared.
    """
    used: dict[str, set[str]] = {}
    for path in graphs:
        with contextlib.suppress(OSError):
            for name, value in _SETTING.findall(files.read(path, files.MAX_BINARY)):
                used.setdefault(name.decode(), set()).add(value.decode())
    changed = dict(interpreter.changed_settings) if used else {}
    # We advise turning this one off for an image, with a variable that is easily forgotten there.
    if interpreter.precompiles_headers and release(interpreter.python.torch_version) >= (2, 9):
        changed[_HEADER] = ("False", "True")
    for name, (other, own) in sorted(changed.items()):
        if used.get(name) == {other}:
            message = f"Its graphs were made with {name}={other}, and miss with this job's {own}."
            advice = (
                "Give the job the same TORCHINDUCTOR_ variables as the one that filled the cache."
            )
            yield finding("cache-fit", root, message, severity="error", advice=advice)


def _check_threads(root: str, graphs: list[str], threads: int) -> Iterator[Finding]:
    counts: set[int] = set()
    for path in graphs:
        with contextlib.suppress(OSError):
            counts.update(map(int, _THREADS.findall(files.read(path, files.MAX_BINARY))))
    if counts and threads and threads not in counts:
        message = (
            f"Its C++ graphs are for {words.count(min(counts), 'thread')}, and miss with {threads}."
        )
        advice = f"Unless the job's code sets that number: `export OMP_NUM_THREADS={min(counts)}`."
        severity: Severity = "error" if os.environ.get("OMP_NUM_THREADS") else "warning"
        yield finding("cache-fit", root, message, severity=severity, advice=advice)


def _check_traced(entries: list[Entry]) -> Iterator[Finding]:
    """Check that AOT autograd's entries lead to graphs that are there."""
    present = {entry.id for entry in entries if entry.category == classify.FX_GRAPH}
    for traced in (entry for entry in entries if entry.category == classify.AOT_GRAPH):
        needs = [set(key.graphs) for key in keys.read(traced)]
        if any(needed and not needed & present for needed in needs):
            message = "The graphs that it leads to are missing, and a job would write them."
            yield finding("dir-unwritable", traced.path, message, advice=START_ONCE)


def _read_values(path: str) -> object:
    with contextlib.suppress(OSError, ValueError):
        return pickle_values.values(files.read(path, files.MAX_BINARY))
    return None


def _module_path(root: str, graph: object) -> str:
    key = field(graph, "cache_key")
    return paths.join(root, f"{key[1:3]}/{key}.py") if isinstance(key, str) else root


def _missing_paths(root: str, path: str) -> list[str]:
    """Return the paths that a hit on a graph would write.

    A graph writes its module and unpacks its kernels, unless they are there.
    """
    graph = _read_values(path)
    module = _module_path(root, graph)
    with contextlib.suppress(OSError, ValueError):
        kernels = (folder for folder in _bundled_folders(root, graph) if not names_in(folder))
        return list(kernels) if os.path.exists(module) else [module, *kernels]
    return []


def _bundled_folders(root: str, graph: object) -> Iterator[str]:
    chosen = settings.from_variable(TRITON.variable)
    for kernel in megacache.kernels_of(graph):
        parent = chosen.path if chosen else os.path.join(root, layout.TRITON, str(kernel.device))
        yield paths.join(parent, kernel.key)


def first_start(root: str, entries: list[Entry]) -> FirstStart:
    # A job looks for precompiled headers below its temporary folder, whatever its root.
    headers = [
        e for e in entries if layout.HEADERS in (os.path.basename(root), *e.root.parts_of(e.folder))
    ]
    start = FirstStart([os.path.join(root, layout.LOCKS)], [], [_USER], headers)
    graphs = (entry.path for entry in entries if entry.category == classify.FX_GRAPH)
    if any(entry.category == classify.CPP_KERNEL for entry in entries):
        start.settings.append(_COMPILER)
        if any(map(_uses_header, graphs)):
            start.builds.append(_BUILDS_HEADER)
    elif any(map(_binds_cpp, graphs)):
        start.builds.append("the C++ kernels of its graphs, which are not in the cache.")
    return start


def _file_contains(path: str, text: bytes) -> bool:
    with contextlib.suppress(OSError):
        return text in files.read(path, files.MAX_BINARY)
    return False


def _uses_header(path: str) -> bool:
    return _file_contains(path, _HEADER_IS_ON)


def _binds_cpp(path: str) -> bool:
    return _file_contains(path, b"async_compile.cpp_pybinding(")
