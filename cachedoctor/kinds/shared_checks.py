"""Checks that several kinds make: of timings, binaries, names that must fit, and variables."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.core.finding import Finding, Fix, Remove, RemoveEntry, damaged, finding
from cachedoctor.core.model import Entry, Role, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.requirements import Requirements
from cachedoctor.core.rules import Severity
from cachedoctor.formats import gpu_code
from cachedoctor.formats.binaries import binary_problem, cubin_arch
from cachedoctor.system import files
from cachedoctor.system.folders import Listing
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Limits

START_ONCE = "Start the job once while the cache is writable, and bake it again."
NO_REDIS = "and this interpreter cannot import redis"
BLANK_FAILS = "is empty, so a compile fails here"
UNQUOTED = "torch does not quote the spaces, quotes or backslashes in"


def check_timings(listing: Listing, name: str) -> Finding | None:
    try:
        document = files.parse_json(listing.read(name, files.MAX_TEXT))
    except ValueError as error:
        return damaged("autotune-corrupt", listing, name, str(error))
    if not isinstance(document, dict):
        return damaged("autotune-corrupt", listing, name, "is not a JSON object")
    return None


def check_binary(rule: str, listing: Listing, name: str, options: ScanOptions) -> Finding | None:
    problem = binary_problem(listing, name, deep=options.deep)
    return damaged(rule, listing, name, problem) if problem else None


class LimitViolation(NamedTuple):
    rule: str
    words: str


def limit_violation(
    limits: Limits, folder: str, name: str, *, temporary_name: int = 0, temporary_path: int = 0
) -> LimitViolation | None:
    """Tell how a name breaks the limits: at rest, or with what its writer adds on the way."""
    name_length = limits.length(name)
    path_length = limits.length(folder) + 1 + name_length
    for what, length, added, limit in (
        ("name", name_length, temporary_name, limits.max_name),
        ("path", path_length, temporary_path, limits.max_path),
    ):
        ending = f"{limits.unit}; the limit is {limit}"
        if length > limit:
            return LimitViolation(f"{what}-too-long", f"{what} has {length} {ending}")
        if length + added > limit:
            words = f"temporary {what} has up to {length + added} {ending}"
            return LimitViolation(f"{what}-too-long", words)
    return None


def check_names(
    listing: Listing,
    names: list[str],
    job_folder: str,
    limits: Limits,
    shortening: Callable[[str], Fix | None] = lambda name: None,
) -> Iterator[Finding]:
    """Report names that are too long or collide, among files that are looked up by name.

    `shortening` gives the fix of a long name.
    """
    room = min(limits.max_name, limits.room(job_folder))
    first: dict[str, str] = {}
    for name in names:
        if limits.length(name) > room and (over := limit_violation(limits, job_folder, name)):
            message = f"The {over.words}."
            yield finding(over.rule, listing.child(name), message, fix=shortening(name))
        elif limits.folds and (other := first.setdefault(limits.fold(name), name)) != name:
            message = f"On the target it is one file with {other}, which stays."
            yield finding("name-collision", listing.child(name), message, fix=Remove(name))


def require_files(entry: Entry, names: Iterable[str]) -> Iterator[Finding]:
    """Report an entry that lacks any of those files."""
    if missing := [name for name in names if name not in entry.sizes]:
        path = os.path.join(entry.folder, missing[0])
        message = f"It lacks {words.listed(missing)}."
        yield finding("member-missing", path, message, fix=RemoveEntry())


def is_blank(variable: str) -> bool:
    """Tell whether a variable is set and empty, which producers do not take for unset."""
    return variable in os.environ and not os.environ[variable].strip()


def disabled_by(
    interpreter: Interpreter, variables: list[str], effect: str, severity: Severity | None = None
) -> Finding:
    """Report variables that keep a cache from working. Their values may hold a password."""
    message = f"{' with '.join(variables)} {effect}."
    advice = f"Remove the setting: `{words.unset(variables)}`."
    return finding("cache-disabled", interpreter.path, message, severity=severity, advice=advice)


def check_blank_folder(interpreter: Interpreter, variable: str) -> Iterator[Finding]:
    if interpreter.python.torch_version and is_blank(variable):
        yield disabled_by(interpreter, [variable], "is empty, which means the working folder")


def unquoted(path: str) -> Finding:
    return finding("dir-unquoted", path, f"{UNQUOTED} this path.")


def lock_entries(directory: ScannedDirectory, is_lock: Callable[[str], bool]) -> Iterator[Entry]:
    """Yield the empty files on which jobs take a `flock`. One that is left does no harm."""
    for name, status in sorted(directory.listing.files.items()):
        if is_lock(name) and not status.st_size:
            yield Entry(
                directory,
                [name],
                "lock",
                "it is empty, and named as the producer names its locks",
                Role.LOCK,
                pinned_reason="a job may be about to lock them",
                not_copied_reason="A lock, which a job makes again.",
            )


def target_of(listing: Listing, cubin: str) -> str:
    arch = cubin_arch(listing.head(cubin, 64) or b"")
    return f"cuda:{arch}" if arch else "cuda"


def gpu_requirements(entry: Entry, assumed: Sequence[str], **facts: str) -> Requirements:
    """Require the GPU that an entry names, and those facts. Its key may hold more."""
    arch = entry.target.partition(":")[2]
    return Requirements({"target": arch, **facts} if arch else facts, assumed, is_vague=True)


def embedded_target(path: str) -> dict[str, str]:
    """Return the `target` of the GPU code in a file, if that is for one GPU. Raises OSError."""
    arch = gpu_code.only_arch(files.read(path, files.MAX_BINARY))
    return {"target": arch} if arch else {}
