"""Can a job have Inductor's precompiled header?

From 2.8, torch builds or locks it whenever it loads a C++ kernel, even on a hit. It lies below
TMPDIR, wherever the cache is.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace

from cachedoctor import words
from cachedoctor.core.finding import Finding, finding
from cachedoctor.kinds.inductor import checks, layout
from cachedoctor.kinds.inductor import location as inductor
from cachedoctor.readiness import directory, elsewhere
from cachedoctor.system import paths
from cachedoctor.system.folders import names_in
from cachedoctor.system.interpreter import Interpreter

_EVEN_FOR_A_HIT = "even for a hit on a C++ kernel"


def check(interpreter: Interpreter, *, needs_cpp: bool) -> list[Finding]:
    """Without `needs_cpp`, the faults are warnings."""
    found = list(_faults(interpreter)) if interpreter.precompiles_headers else []
    return found if needs_cpp else [replace(fault, severity="warning") for fault in found]


def _faults(interpreter: Interpreter) -> Iterator[Finding]:
    root = inductor.default_root()
    if paths.breaks_compiler(temporary := os.path.dirname(root)):
        yield finding(
            "dir-unquoted",
            temporary,
            f"{directory.UNQUOTED} TMPDIR, where it compiles a header even for a hit.",
            severity="error" if directory.is_known_not_to_quote(interpreter) else "warning",
            cure=_with_other_tmpdir("Set another"),
        )
    elif place := _unwritable(root):
        yield finding(
            "dir-unwritable",
            place,
            f"This user cannot write there, and torch keeps a header there {_EVEN_FOR_A_HIT}.",
            cure=_with_other_tmpdir("Make it writable, or set another TMPDIR"),
        )
    if os.name != "nt" and not shutil.which("openssl"):
        yield finding(
            "compiler-missing",
            interpreter.path,
            f"There is no openssl on PATH. torch runs it to hash a header, {_EVEN_FOR_A_HIT}.",
            cure="Install it: `apt-get install openssl`.",
        )


def _unwritable(root: str) -> str | None:
    """A header that is built already needs only its lock."""
    folder = os.path.join(root, layout.HEADERS)
    is_built = any(name.endswith((".gch", ".pch")) for name in names_in(folder))
    needed = [*([] if is_built else [folder]), os.path.join(folder, layout.LOCKS)]
    closed = [*filter(directory.why_unwritable, needed), *checks.unwritable_locks(folder)]
    return closed[0] if closed else None


def _with_other_tmpdir(lead: str) -> str:
    values = elsewhere.other_tmpdir(lambda root: not _unwritable(root))
    return f"{lead}: `{words.export(values)}`." if values else f"{lead}."
