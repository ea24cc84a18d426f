"""What each of Triton's entries requires of a host."""

import re
from collections.abc import Iterator, Mapping

from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Entry, Role
from cachedoctor.core.requirements import Fact, Fingerprint, Mismatch, Requirements
from cachedoctor.core.rules import Severity
from cachedoctor.kinds import libraries
from cachedoctor.kinds.triton.classify import LIBRARY
from cachedoctor.kinds.triton.versions import scheme_of_version, stored_version
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.versions import release

# The end of a helper library's name, as in `.cpython-311-x86_64-linux-gnu.so`.
_ABI_TAG = re.compile(r"\.(?:(?:cpython-|cp)3([0-9]+t?)|pypy)[^.]*\.(?:so|pyd)$")


def _versions(host: Fingerprint) -> list[str]:
    triton = host.triton
    return [stored_version(triton), scheme_of_version(triton).versions] if triton else []


VERSION = Fact(
    "triton", "Triton {}", _versions, proves_stale=lambda host: bool(release(host.triton))
)


def requirements_for(entry: Entry) -> Requirements:
    """An entry tells its Triton and its GPU, so any host can push it."""
    facts = {"triton": stored_version(entry.version)}
    backend, _, arch = entry.target.partition(":")
    if entry.category == LIBRARY:
        if tag := _ABI_TAG.search(entry.path):
            facts["python"] = f"3.{tag[1]}" if tag[1] else "pypy"
        return Requirements(facts, libraries.LIBRARY_FACTS, library=entry.path)
    if backend == "cpu":
        return Requirements({**facts, "target": backend}, ("vector", *libraries.LIBRARY_FACTS))
    if entry.role is Role.KERNEL:
        facts["target"] = arch or backend
    return Requirements(facts)


def unloadable_helpers(
    entries: list[Entry], missed: Mapping[Entry, Mismatch], interpreter: Interpreter
) -> Iterator[tuple[Entry, Finding]]:
    # From 3.4 Triton tags its helpers, and rebuilds one that fails to import.
    heals = release(interpreter.python.triton_version) >= (3, 4)
    helpers = {
        entry.path: entry
        for entry in entries
        if entry.category == LIBRARY
        and entry not in missed
        and heals == bool(_ABI_TAG.search(entry.path))
    }
    for path, why in libraries.why_unloadable(helpers, interpreter).items():
        severity: Severity | None = "warning" if heals else None
        yield helpers[path], finding("library-foreign", path, why, severity=severity)
