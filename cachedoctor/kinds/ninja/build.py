"""One build folder as ninja sees it: whether it is up to date, and how it reads at other paths."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cachedoctor.formats import ninja
from cachedoctor.formats.ninja import BUILD_FILE, DEPS, LOG, DepsRecord, Edge, Log
from cachedoctor.system import files

Locate = Callable[[str], str]
"""From a path as the build spells it to that of the file on this host."""


class Outdated(NamedTuple):
    why: str
    is_only_by_time: bool = False


class Build(NamedTuple):
    text: str
    edges: list[Edge]
    """Empty if the build file is damaged. Its producer writes that again, and loses nothing."""
    log: Log
    deps: dict[str, DepsRecord]

    @classmethod
    def read(cls, folder: str) -> Build:
        """Read a folder's three files. Raises OSError if one is there and cannot be read."""

        def content(name: str) -> bytes:
            with contextlib.suppress(FileNotFoundError):
                return files.read(os.path.join(folder, name), files.MAX_TEXT)
            return b""

        text = os.fsdecode(content(BUILD_FILE))
        log, deps = ninja.parse_log(content(LOG)), ninja.parse_deps(content(DEPS))
        return cls(text, _edges(text), log, deps)

    def render(self) -> dict[str, bytes]:
        return {
            BUILD_FILE: os.fsencode(self.text),
            LOG: ninja.render_log(self.log),
            DEPS: ninja.render_deps(self.deps),
        }

    @property
    def outputs(self) -> list[str]:
        return [edge.output for edge in self.edges]

    def inputs_of(self, edge: Edge) -> list[str]:
        record = self.deps.get(edge.output) if edge.has_deps else None
        return edge.inputs + (record.inputs if record else [])

    @property
    def sources(self) -> list[str]:
        """List every input that the build does not make itself, in an order that a move keeps."""
        made = set(self.outputs)
        inputs = (path for edge in self.edges for path in self.inputs_of(edge))
        return [path for path in dict.fromkeys(inputs) if path not in made]

    def _is_logged(self, edge: Edge) -> bool:
        record = self.log.records.get(edge.output)
        return record is not None and record.command_hash == self.log.hash_of(edge.command)

    def outdated(self, locate: Locate) -> Outdated | None:
        """Say why ninja would run a command, or return None if it has no work to do."""
        times = {path: time_of(locate(path)) for path in (*self.outputs, *self.sources)}
        for edge in self.edges:
            name = posixpath.basename(edge.output)
            if not self._is_logged(edge) or (edge.has_deps and edge.output not in self.deps):
                return Outdated(f"ninja's logs have no record of {name} with this command")
        if missing := [path for path, time in times.items() if time is None]:
            return Outdated(f"{locate(missing[0])} is missing")
        known = {path: time or 0 for path, time in times.items()}
        for edge in self.edges:
            name, written = posixpath.basename(edge.output), known[edge.output]
            if edge.has_deps and written > self.deps[edge.output].time_ns:
                return Outdated(f"{name} is newer than ninja's record of it", is_only_by_time=True)
            built = min(written, self.log.records[edge.output].time_ns)
            if newer := [path for path in self.inputs_of(edge) if known[path] > built]:
                return Outdated(f"{locate(newer[0])} is newer than {name}", is_only_by_time=True)
        return None

    def moved(self, folders: Mapping[str, str]) -> Build | None:
        """Return the build with some folders renamed, or None if ninja cannot be told their names.

        A command keeps its record only if it had one, so what was out of date stays so.
        """
        if not folders:
            return self
        old = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
        pattern = re.compile(rf"""(?:^|(?<=[\s=",])|(?<=-[IL]))({old})(?=[/\s"]|$)""")

        def move(text: str) -> str:
            return pattern.sub(lambda match: folders[match[1]], text)

        edges = _edges(text := move(self.text))
        expected = [[move(path) for path in (edge.output, *edge.inputs)] for edge in self.edges]
        if [[edge.output, *edge.inputs] for edge in edges] != expected:
            return None
        records = {
            new.output: self.log.records[edge.output]._replace(command_hash=command_hash)
            for edge, new in zip(self.edges, edges, strict=True)
            if self._is_logged(edge) and (command_hash := self.log.hash_of(new.command))
        }
        deps = {
            move(output): record._replace(inputs=list(map(move, record.inputs)))
            for output, record in self.deps.items()
        }
        return Build(text, edges, self.log._replace(records=records), deps)

    def built_at(self, time_ns: int) -> Build:
        """Return the build with logs that give every output that time."""
        records = {path: r._replace(time_ns=time_ns) for path, r in self.log.records.items()}
        deps = {path: record._replace(time_ns=time_ns) for path, record in self.deps.items()}
        return self._replace(log=self.log._replace(records=records), deps=deps)


def _edges(text: str) -> list[Edge]:
    # Both producers end the file with its default target.
    with contextlib.suppress(ValueError):
        if re.search(r"\ndefault [^\n]+\n$", text):
            return ninja.parse_build_file(text)
    return []


def time_of(path: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return os.stat(path).st_mtime_ns
    return None
