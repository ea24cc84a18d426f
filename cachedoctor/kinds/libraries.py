"""Whether the job's interpreter can load a library that a cache holds."""

import re

from cachedoctor.formats.elf import MACHINES, Elf
from cachedoctor.host import files
from cachedoctor.host.interpreter import Interpreter, Python
from cachedoctor.host.versions import release

_SAME_MACHINE = {"amd64": "x86_64", "arm64": "aarch64"}


def why_unloadable(path: str, interpreter: Interpreter) -> str | None:
    """None for a damaged library too, which `scan` reports."""
    python = interpreter.python
    try:
        data = files.read(path, files.MAX_BINARY)
        if data[:2] == b"MZ":
            return _why_not_on_windows(data, python)
        library = Elf(data)
        needed = {name for name in library.symbols(defined=False) if re.fullmatch(r"_?Py\w+", name)}
    except (OSError, ValueError):
        return None
    if why := _why_not_on_this_host(library, python):
        return why
    # Python 3.13 dropped the _SizeT functions, and older ones refuse the plain one a '#' format.
    if "PyArg_ParseTuple" in needed and b"ss#ii" in data and release(python.version) < (3, 13):
        return f"It was built for Python 3.13 or later, not {python.version}."
    if missing := interpreter.lacks_symbols(needed):
        return f"It needs {min(missing)}, which Python {python.version} lacks."
    return None


def _why_not_on_this_host(library: Elf, python: Python) -> str | None:
    machine = _SAME_MACHINE.get(python.machine.lower(), python.machine)
    built_for = MACHINES.get(library.machine, "another processor")
    if machine in MACHINES.values() and built_for != machine:
        return f"It was built for {built_for}, not {machine}."
    versions = re.findall(rb"GLIBC_([0-9.]+)\0", library.named(".dynstr"))
    newest = max((version.decode() for version in versions), key=release, default="")
    if python.glibc and release(newest) > release(python.glibc):
        return f"It needs glibc {newest}, and this host has {python.glibc}."
    return None


def _why_not_on_windows(data: bytes, python: Python) -> str | None:
    built = re.search(rb"python3([0-9]+)t?\.dll\0", data, re.I)
    on_windows = python.extension_suffix.endswith(".pyd")
    if built and on_windows and (3, int(built[1][:3])) != release(python.version)[:2]:
        return f"It was built for Python 3.{built[1].decode()}, not {python.version}."
    return None
