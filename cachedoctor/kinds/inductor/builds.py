"""C++ kernels on a node whose environment lies at another path.

A kernel's key is a hash of its source and of the compiler's command, which names the folders of
torch and Python. The library does not depend on where they lie, so it serves under the other key.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence

from cachedoctor import words
from cachedoctor.core import records
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Entry, Root
from cachedoctor.core.protocols import Build, KeyedByEnvironment
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.formats.elf import Elf
from cachedoctor.kinds.inductor import classify, cpp
from cachedoctor.kinds.inductor.sources import content_hash
from cachedoctor.recorder import names, parts
from cachedoctor.recorder import records as record_files
from cachedoctor.system import disk, files
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.words import grouped

_TORCH = re.compile(r"-I(/[^\s']*/torch)/include[\s']")
_PYTHON = re.compile(r"-I((/[^\s']*?)?/include/python3\.[0-9]+[a-z]*)[\s']")
_PATH = re.compile(r"(?<![^\s'])(-[IL]|-Wl,-rpath,|-isystem|)(/[^\s']*)")
# A failed check in a kernel names its header.
_TORCH_IN_A_LIBRARY = re.compile(rb"\0(/[^\0\n]{0,1000}?/torch)/include/")
_SYSTEM = ("", "/usr", "/usr/local")
# That of a C++ wrapper also holds the source of its kernels.
_LONGEST_COMMAND = 16 << 10
_FILL_IT = "Fill the store under `cachedoctor run --store`, or give every node the same path."


def key_of(source: str, command: str) -> str:
    return "c" + content_hash(f"{source.strip()}||{command}".encode(errors="replace"))


def command_for(command: str, environment: Mapping[str, str]) -> str:
    """Return a compiler's command as torch would give it in another environment."""
    torch, python = _TORCH.search(command), _PYTHON.search(command)
    if not (torch and python and environment.keys() >= {"torch", "include", "lib", "prefix"}):
        return command
    prefix = python[2] or ""
    libraries = (m[2] for m in _PATH.finditer(command) if m[1] == "-L")
    # Python's is the first that lies below its prefix.
    own = next((p for p in libraries if _is_below(p, prefix) and not _is_below(p, torch[1])), None)

    def move(match: re.Match[str]) -> str:
        flag, path = match[1], match[2]
        if _is_below(path, torch[1]):
            return flag + environment["torch"] + path[len(torch[1]) :]
        if path == python[1] or (flag, path) == ("-L", own):
            return flag + environment["lib" if flag == "-L" else "include"]
        if prefix not in _SYSTEM and _is_below(path, prefix):
            return flag + environment["prefix"] + path[len(prefix) :]
        return match[0]

    return _PATH.sub(move, command)


def _is_below(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder + "/")


def _source_of(kernel_path: str) -> str:
    with contextlib.suppress(OSError):
        return files.read_text(cpp.source_of(kernel_path))
    return ""


def _recorded_commands(root: Root, keys: set[str]) -> set[str]:
    found = (key.parts.get("command") for key in records.keys_named(root.path, keys))
    return {part[1] for part in found if part and len(part[1]) <= _LONGEST_COMMAND}


def _read_library(path: str) -> dict[str, str]:
    """Return the compilers that a library names, and the torch whose headers it was built with."""
    with contextlib.suppress(OSError, ValueError):
        data = files.read(path, files.MAX_BINARY)
        torch = _TORCH_IN_A_LIBRARY.search(data)
        compilers = Elf(data).named(".comment")[:500].replace(b"\0", b" ")
        return {"compiler": os.fsdecode(compilers), "torch": os.fsdecode(torch[1] if torch else "")}
    return {}


def _builds_in(root: Root, kernels: list[Entry], ask: Interpreter | None) -> dict[Entry, Build]:
    """Describe kernels. A command counts as a kernel's only if the two give the kernel's key."""
    sources = {kernel: _source_of(kernel.path) for kernel in kernels}
    commands = _recorded_commands(root, {kernel.id for kernel in kernels})

    def command_of(kernel: Entry) -> str:
        return next((c for c in commands if key_of(sources[kernel], c) == kernel.id), "")

    if ask and not all(map(command_of, kernels)):
        commands |= set(ask.cpp_commands)
    found: dict[Entry, Build] = {}
    for kernel in kernels:
        build = {"source": parts.digest(sources[kernel].strip()), **_read_library(kernel.path)}
        if command := command_of(kernel):
            torch = _TORCH.search(command)
            build |= {"command": command, "torch": torch[1] if torch else ""}
        found[kernel] = build
    return found


class CppBuilds(KeyedByEnvironment):
    def builds(self, entries: Sequence[Entry], ask: Interpreter | None) -> dict[Entry, Build]:
        kernels = (entry for entry in entries if entry.category == classify.CPP_KERNEL)
        return {
            kernel: build
            for root, own in grouped(kernels, lambda entry: entry.root).items()
            for kernel, build in _builds_in(root, own, ask).items()
        }

    def is_from_elsewhere(self, build: Build, host: Fingerprint) -> bool:
        if command := build.get("command"):
            return command_for(command, host.environment) != command
        torch = build.get("torch")
        return bool(torch and host.environment.get("torch", torch) != torch)

    def why_built_again(self, build: Build, host: Fingerprint) -> tuple[str, str] | None:
        where = f"C++ kernel built beside another copy of torch ({build.get('torch')})"
        if "command" not in build:
            return f"{where}, by a command that was not recorded", _FILL_IT
        # Its first word is the name that the compiler was called by.
        compiler = host.environment.get("compiler", "").partition(" ")[2]
        if not (compiler and compiler in build.get("compiler", "")):
            return f"{where} and by another compiler", "Give every node the same compiler."
        return None

    def counterparts(
        self, entries: Sequence[Entry], stored: Mapping[str, Build], host: Fingerprint
    ) -> Iterator[tuple[Entry, str]]:
        usable = (path for path, build in stored.items() if "command" in build)
        by_source = grouped(usable, lambda path: (_root_of(path), stored[path].get("source")))
        for kernel in (entry for entry in entries if entry.category == classify.CPP_KERNEL):
            source = _source_of(kernel.path)
            for path in by_source.get((kernel.root.path, parts.digest(source.strip())), ()):
                command = command_for(stored[path]["command"], host.environment)
                if key_of(source, command) == kernel.id:
                    yield kernel, path

    def adapt(self, paths: Sequence[str], build: Build, host: Fingerprint) -> None:
        library = next((path for path in paths if path.endswith(".so")), "")
        source, old = _source_of(library), os.path.basename(library).partition(".")[0]
        if key_of(source, build["command"]) != old:
            return
        command = command_for(build["command"], host.environment)
        root, key = _root_of(library), key_of(source, command)
        disk.make_folders(os.path.join(root, key[1:3]))
        for path in paths:
            name = key + os.path.basename(path).removeprefix(old)
            disk.replace(path, os.path.join(root, key[1:3], name))
        _record(root, key, source, command)

    def check_environment(self, entries: Sequence[Entry], host: Fingerprint) -> Iterator[Finding]:
        builds = self.builds(entries, None)
        foreign = {k for k, build in builds.items() if self.is_from_elsewhere(build, host)}
        served = {build["source"] for kernel, build in builds.items() if kernel not in foreign}
        if lost := [k for k in builds if k in foreign and builds[k]["source"] not in served]:
            message = (
                f"{words.count(len(lost), 'C++ kernel')} will be built again, as the job's torch "
                f"or Python lies at another path. They were built with {builds[lost[0]]['torch']}."
            )
            advice = "Use that environment, or share the cache with `cachedoctor run --store`."
            yield finding(
                "cache-fit", lost[0].root.outer.path, message, severity="warning", advice=advice
            )


def _root_of(kernel_path: str) -> str:
    return os.path.dirname(os.path.dirname(kernel_path))


def _record(root: str, key: str, source: str, command: str) -> None:
    """Record a kernel's new command, since its library still names the old folders."""
    fields = {
        "layer": "cpp",
        "id": key,
        "time": time.time(),
        "family": parts.digest(source.strip()),
        "is_generated": True,
        "parts": {"command": parts.part(command)},
    }
    disk.make_folders(folder := os.path.join(root, names.FOLDER))
    with contextlib.suppress(FileExistsError):
        data = record_files.render_key(fields)
        disk.create(os.path.join(folder, key + names.KEY), [data], mode=0o666)
