"""Whether the job's interpreter can load a library that a cache holds."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cachedoctor.core.requirements import Facts, Fingerprint
from cachedoctor.formats import elf
from cachedoctor.formats.elf import MACHINES, Elf
from cachedoctor.system import files
from cachedoctor.system.interpreter import Interpreter, LinkNeeds, Python, release

_SAME_MACHINE = {"amd64": "x86_64", "arm64": "aarch64"}
_SYSTEM = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s)|ld-linux.*)\.so\.[0-9]")
# A login node or an image build has no driver, and the library is none the worse for that.
_DRIVER = re.compile(r"libcuda\.so\.1|lib(amdhip64|ze_loader|sycl)\.so.*")
_DRIVER_SYMBOL = re.compile(r"(cu|hip|ze)[A-Z]|_ZN?K?\w{0,3}4sycl")
LIBRARY_FACTS = ("platform", "python", "glibc")
"""What a library that a host has built depends on."""


def why_unloadable(paths: Iterable[str], interpreter: Interpreter) -> dict[str, str]:
    """Map the path of each library that the interpreter cannot load to the reason.

    Nothing is run, and a damaged library is left for `scan` to report.
    """
    reasons, needs = {}, {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            data = files.read(path, files.MAX_BINARY)
            if why := _why_built_for_another(data, interpreter.python):
                reasons[path] = why
            elif data[:2] != b"MZ":
                needs[path] = _link_needs(path, Elf(data))
    for path, missing in zip(needs, interpreter.cannot_link(list(needs.values())), strict=True):
        if why := _describe(missing, interpreter.python):
            reasons[path] = why
    return reasons


def _why_built_for_another(data: bytes, python: Python) -> str | None:
    if data[:2] == b"MZ":
        return _why_not_on_windows(data, python)
    library = Elf(data)
    if why := _why_not_on_this_host(library, python):
        return why
    # Python 3.13 dropped the _SizeT functions, and older ones refuse the plain one a '#' format.
    is_plain = b"ss#ii" in data and "PyArg_ParseTuple" in library.imports()
    if is_plain and release(python.version) < (3, 13):
        return f"It was built for Python 3.13 or later, not {python.version}."
    return None


def _link_needs(path: str, library: Elf) -> LinkNeeds:
    """List the libraries and symbols that the interpreter must supply to a library.

    The files that a library itself points to may be anybody's, so they are read, not loaded.
    """
    names, symbols = [], library.imports()
    for name, file in _dependencies(path, library):
        if file is None:
            names.append(name)
        elif (defined := _read_symbols(file)) is not None:
            symbols = {symbol for symbol in symbols if symbol.partition("@")[0] not in defined}
        else:
            symbols = {symbol for symbol in symbols if re.match("_?Py", symbol)}
    return LinkNeeds(names, sorted(symbols))


def _dependencies(path: str, library: Elf) -> Iterator[tuple[str, str | None]]:
    """Yield each dependency's name, and the file that the library's own search path leads to."""
    listed = ":".join(library.dynamic_strings(elf.RPATH, elf.RUNPATH))
    listed = re.sub(r"\$ORIGIN|\$\{ORIGIN\}", lambda _: os.path.dirname(path), listed)
    for name in library.dynamic_strings(elf.NEEDED):
        candidates = (
            [name]
            if "/" in name
            else [f"{folder}/{name}" for folder in listed.split(":") if folder]
        )
        yield name, next(filter(os.path.isfile, candidates), None)


def _read_symbols(path: str) -> set[str] | None:
    """Read the symbols that a library defines.

    Return None if it is too large to read, or brings in more than the system's own libraries.
    """
    with contextlib.suppress(OSError, ValueError):
        library = Elf(files.read(os.path.realpath(path), files.MAX_TEXT))
        if all(map(_SYSTEM.fullmatch, library.dynamic_strings(elf.NEEDED))):
            return library.symbols()
    return None


def _describe(missing: LinkNeeds, python: Python) -> str | None:
    libraries = [name for name in missing.libraries if not _DRIVER.fullmatch(name)]
    if libraries:
        return f"It needs {libraries[0]}, which a job here would not find."
    has_driver = len(libraries) == len(missing.libraries)
    symbols = [name for name in missing.symbols if has_driver or not _DRIVER_SYMBOL.match(name)]
    if not symbols:
        return None
    return f"It needs {symbols[0]}, which neither Python {python.version} nor its libraries have."


def _why_not_on_this_host(library: Elf, python: Python) -> str | None:
    needs, machine = _machine_and_glibc(library), _machine_name(python.machine)
    if machine in MACHINES.values() and needs.machine != machine:
        return f"It was built for {needs.machine or 'another processor'}, not {machine}."
    if python.glibc and release(needs.glibc) > release(python.glibc):
        return f"It needs glibc {needs.glibc}, and this host has {python.glibc}."
    return None


class _BuiltFor(NamedTuple):
    machine: str | None
    glibc: str


def _machine_and_glibc(library: Elf) -> _BuiltFor:
    versions = re.findall(rb"GLIBC_([0-9.]+)\0", library.named(".dynstr"))
    newest = max((version.decode() for version in versions), key=release, default="")
    return _BuiltFor(MACHINES.get(library.machine), newest)


def _machine_name(machine: str) -> str:
    return _SAME_MACHINE.get(machine.lower(), machine)


def requirements_beyond_host(path: str, host: Fingerprint) -> Facts:
    """Return the facts in which a library needs another host than the one that pushes it."""
    facts = {}
    with contextlib.suppress(OSError, ValueError):
        needs = _machine_and_glibc(Elf(files.read(path, files.MAX_BINARY)))
        system, _, machine = host.platform.partition("-")
        if needs.machine not in (None, _machine_name(machine)):
            facts["platform"] = f"{system}-{needs.machine}"
        if release(needs.glibc) > release(host.glibc):
            facts["glibc"] = needs.glibc
    return facts


def _why_not_on_windows(data: bytes, python: Python) -> str | None:
    built = re.search(rb"python3([0-9]+)t?\.dll\0", data, re.I)
    on_windows = python.extension_suffix.endswith(".pyd")
    if built and on_windows and (3, int(built[1][:3])) != release(python.version)[:2]:
        return f"It was built for Python 3.{built[1].decode()}, not {python.version}."
    return None
