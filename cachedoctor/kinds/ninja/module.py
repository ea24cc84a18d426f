"""One module of a ninja cache: what keeps a job from hitting it, and the cheapest cure."""

from __future__ import annotations

import os
import posixpath
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from cachedoctor.core.finding import Finding, RemoveEntry, RewriteEntry, finding
from cachedoctor.core.model import Root
from cachedoctor.core.options import ScanOptions
from cachedoctor.formats.ninja import BUILD_FILE
from cachedoctor.kinds.ninja import tools
from cachedoctor.kinds.ninja.build import Build, Locate, time_of
from cachedoctor.kinds.ninja.receipt import Receipt, are_as_built
from cachedoctor.kinds.shared_checks import check_binary
from cachedoctor.system import paths
from cachedoctor.system.folders import Listing
from cachedoctor.system.interpreter import Interpreter

_SECOND = 10**9
_PYTHON_HEADERS = r"(?<=-isystem )/\S+/include/python3[.\w]+(?=\s)"


class Package(NamedTuple):
    """A Python package whose headers a build includes."""

    distribution: str
    folder: str
    version_file: str
    """It stands for the headers that a compiler takes for the system's, and does not report."""

    def named_in(self, text: str) -> str | None:
        match = re.search(rf"(?:-I|-isystem )(/\S*/{self.folder})/(data/)?include\s", text)
        return match[1] if match else None

    def of(self, interpreter: Interpreter) -> str | None:
        installed = interpreter.python.distributions.get(self.distribution)
        return os.path.realpath(os.path.join(installed[1], self.folder)) if installed else None


class Module:
    def __init__(
        self, root: Root, listing: Listing, library: str, packages: Sequence[Package]
    ) -> None:
        self.build = Build.read(listing.path)
        self._root, self._listing, self._library = root, listing, library
        self._packages = packages
        self._checked: tuple[ScanOptions, list[Finding]] | None = None

    @cached_property
    def old_root(self) -> str:
        """Return the root that the build names, or '' if it names none."""
        named = (*self.build.outputs, *(p for edge in self.build.edges for p in edge.inputs))
        folders = (posixpath.dirname(path) for path in named if path.startswith("/"))
        roots = (self._root.old_path(self._listing.path, folder) for folder in folders)
        return next(filter(None, roots), "")

    @cached_property
    def _receipt(self) -> Receipt | None:
        return Receipt.read(self.build, self._listing)

    def locate(self, path: str) -> str:
        """Return where a file that the build names lies now."""
        if self.old_root and paths.is_within(path, self.old_root):
            return self._root.path + path[len(self.old_root) :]
        return os.path.join(self._listing.path, path)

    def _inputs(self, build: Build) -> list[str]:
        folders = ((package.named_in(build.text), package) for package in self._packages)
        return build.sources + [f"{folder}/{p.version_file}" for folder, p in folders if folder]

    def new_receipt(self) -> Receipt | None:
        """Make the receipt that a copy needs, if the inputs here are those that were compiled."""
        build = self.build
        if self._receipt or not build.edges or build.outdated(self.locate):
            return None
        inputs = list(map(self.locate, self._inputs(build)))
        outside = [path for path in inputs if not paths.is_within(path, self._root.path)]
        is_proven = are_as_built(build, outside, self.locate)
        return Receipt.of(build, inputs, self._listing) if is_proven else None

    # Checks.

    def check(self, options: ScanOptions) -> list[Finding]:
        if self._checked is None or self._checked[0] is not options:
            self._checked = options, self._check(options)
        return self._checked[1]

    def _check(self, options: ScanOptions) -> list[Finding]:
        damage = list(self._check_binaries(options))
        if not self.build.edges:
            return damage
        is_here = options.is_used_here(self._root.path, self._root.job_path)
        # Both producers resolve links.
        new_root = paths.real(self._root.job_path) if is_here else self._root.job_path
        is_moved = self.old_root not in ("", new_root)
        build = self.build.moved({self.old_root: new_root} if is_moved else {})
        if build is None:
            unmovable = self._builds_again(f"ninja cannot be given the path {new_root}")
            return [*damage, unmovable.advising("Choose a path with no space, `$` or `:`.")]
        found = None
        if is_here and not damage and self._library in self._listing.files:
            found = self._check_inputs(build, new_root, options) or self._check_tools(options)
        if found and isinstance(found.fix, RemoveEntry):
            return [found]
        if not is_moved:
            return [*damage, *filter(None, [found])]
        if found and isinstance(found.fix, RewriteEntry):
            fix, found = found.fix, None
        else:
            fix = RewriteEntry(self._ninja_files(build))
        message = f"Its build names {self.old_root}."
        moved = finding("build-moved", self._path, message, fix=fix, old_root=self.old_root)
        return [*damage, moved, *filter(None, [found])]

    @property
    def _path(self) -> str:
        has_library = self._library in self._listing.files
        return self._listing.child(self._library if has_library else BUILD_FILE)

    def _check_binaries(self, options: ScanOptions) -> Iterator[Finding]:
        """Check the library, and the objects if they will be linked. ninja trusts them all."""
        listing = self._listing
        if self._library in listing.files:
            if not (damage := check_binary("library-corrupt", listing, self._library, options)):
                return
            yield damage
        made = map(posixpath.basename, {*self.build.outputs, *self.build.log.records})
        objects = sorted({name for name in made if name.endswith(".o") and name in listing.files})
        checked = (check_binary("library-corrupt", listing, name, options) for name in objects)
        yield from filter(None, checked)

    def _ninja_files(self, build: Build) -> dict[str, bytes]:
        """Return ninja's files for a build. A log of an unknown version stays as it is."""
        contents = build.render() if build.log.hash_of("") is not None else {}
        contents[BUILD_FILE] = os.fsencode(build.text)
        return {name: data for name, data in contents.items() if name in self._listing.files}

    def _check_inputs(self, build: Build, new_root: str, options: ScanOptions) -> Finding | None:
        """Compare what ninja would do on this host with what the receipt knows."""

        def locate(path: str) -> str:
            if not paths.is_within(path, new_root):
                return os.path.join(self._listing.path, path)
            own = self._root.path + path[len(new_root) :]
            # A copy does not replace a source that its destination has.
            is_kept = os.path.dirname(own) != self._listing.path and os.path.exists(path)
            return path if is_kept else own

        receipt = self._receipt
        installs = self._new_installs(options.interpreter) if receipt else {}
        wanted = build.moved(installs) or build
        outdated = wanted.outdated(locate)
        if receipt is None:
            return self._builds_again(outdated.why) if outdated else None
        inputs = list(map(locate, self._inputs(wanted)))
        if changed := receipt.changed_input(inputs, self._listing):
            why = f"{changed} is not the file that it was built from"
            if outdated or wanted is not build:
                return self._builds_again(why)
            return finding("build-stale", self._path, f"{why}.", fix=RemoveEntry(self._library))
        if outdated is None and wanted is build:
            return None
        why = outdated.why if outdated else f"it was built with {min(installs)}"
        is_curable = outdated is None or outdated.is_only_by_time
        if not (is_curable and receipt.proves(wanted, inputs, self._listing)):
            return self._builds_again(why)
        message = f"ninja would build it again, as {why}. Every input has the same content."
        return finding("build-outdated", self._path, message, fix=self._renewal(wanted, locate))

    def _check_tools(self, options: ScanOptions) -> Finding | None:
        for why, advice in tools.differences(self.build, options.interpreter):
            return replace(self._builds_again(why), severity="warning").advising(advice)
        return None

    def _new_installs(self, interpreter: Interpreter) -> dict[str, str]:
        """Map the build's Python folders to the job's, if those are known to be others."""
        text = self.build.text
        old = {package: name for package in self._packages if (name := package.named_in(text))}
        if not interpreter.is_named and all(map(os.path.isdir, old.values())):
            return {}
        new = {folder: package.of(interpreter) or "" for package, folder in old.items()}
        if not all(new.values()):
            return {}
        if headers := re.search(_PYTHON_HEADERS, text):
            new[headers[0]] = interpreter.python.folders["include"]
        return {folder: other for folder, other in new.items() if other != folder}

    def _renewal(self, build: Build, locate: Locate) -> RewriteEntry:
        newest = max(time_of(locate(path)) or 0 for path in (*build.outputs, *build.sources))
        # Some file systems keep whole seconds. A time to come would hide the next edit.
        rounded = newest + -newest % _SECOND
        newest = rounded if rounded <= time.time_ns() else newest
        times = dict.fromkeys(map(posixpath.basename, build.outputs), newest)
        return RewriteEntry(self._ninja_files(build.built_at(newest)), times)

    def _builds_again(self, why: str) -> Finding:
        message = f"A job on this host builds it again, as {why}."
        advice = "Nothing proves that its inputs are the same, so let the job build it once."
        return finding("build-outdated", self._path, message, advice=advice)
