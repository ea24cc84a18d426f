"""Where jobs keep one kind of cache, and the variables that move it."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cachedoctor.core.engines import Base, Engine, InEngine
from cachedoctor.system import paths, processes
from cachedoctor.system.processes import Process, RunningJob
from cachedoctor.system.settings import (
    ConfiguredPath,
    from_variable,
    home_folder,
)


class JobSettings(NamedTuple):
    """The variables that lead a job to one cache."""

    paths: list[str]
    """The cache first, and then anything else that they lead to."""
    variables: dict[str, str]
    """Each value is a path."""


class CacheLocation:
    """A cache that lies at `$VARIABLE/below`, or else at `base/default/below`.

    A producer with other habits overrides the methods.
    """

    other_variables: Sequence[str] = ()
    """Further variables that move the cache."""
    caching_off: Sequence[str] = ()
    """The variables that, set to 1, have a job compile everything."""
    incidental_roots: Sequence[str] = ()
    """The `found_by` of default roots that a report names only if it has something to say."""
    is_pruned_unnamed = False
    """Whether `prune` with no PATH takes its entries."""
    needs_plain_path = False
    """Whether a compile fails if the cache's path has a space, a quote or a backslash."""
    path_pattern = ""
    """A regular expression that finds such a cache's name in a path of a log."""

    def __init__(
        self,
        producer: str,
        variable: str,
        default: str = "",
        below: str = "",
        library: str = "libtorch",
        *,
        base: Base = home_folder,
        is_list: bool = False,
        in_engines: Sequence[InEngine] = (),
    ) -> None:
        """Describe where a producer keeps its cache.

        `library` is the start of the name of a library that each of its jobs has loaded. With
        `is_list`, the variable may name several folders, of which jobs write the first.
        """
        self.producer = producer
        self.variable = variable
        self.default = default
        self.below = below
        self.library = library
        self.in_engines = in_engines
        self._base, self._is_list = base, is_list
        self.folder_name = producer.lower()
        """What to call its folder when advice starts a new cache. Empty if it has no folder."""

    def configured(
        self, environment: Mapping[str, str] = os.environ, cwd: str = ""
    ) -> ConfiguredPath:
        """Return the cache of a job that has this environment."""
        default = paths.join(paths.join(self._base(environment), self.default), self.below)
        chosen = self._chosen(self.variable, environment, cwd)
        return chosen[0] if chosen else ConfiguredPath(default, f"{self.producer}'s default")

    def _chosen(
        self, variable: str, environment: Mapping[str, str], cwd: str = ""
    ) -> list[ConfiguredPath]:
        value = environment.get(variable, "")
        found = (
            from_variable(variable, self.below, environment={variable: folder}, cwd=cwd)
            for folder in (value.split(os.pathsep) if self._is_list else [value])
        )
        return list(filter(None, found))

    def engine_roots(
        self, environment: Mapping[str, str] = os.environ, cwd: str = ""
    ) -> dict[InEngine, str]:
        """Return where each engine would move the cache of a job that has this environment."""
        is_set = bool(self._chosen(self.variable, environment))
        roots = {}
        for place in (place for place in self.in_engines if place.own_variable or not is_set):
            chosen = self._chosen(place.own_variable, environment, cwd)
            default = paths.join(place.engine.folder(environment, cwd), place.below)
            roots[place] = chosen[0].path if chosen else default
        return roots

    def place_of(self, path: str, environment: Mapping[str, str] = os.environ) -> InEngine | None:
        """Return the engine's place at which a root lies, if it lies at one."""
        roots = self.engine_roots(environment).items()
        return next((place for place, root in roots if paths.same_folder(root, path)), None)

    def default_roots(self) -> list[ConfiguredPath]:
        """Return what a command with no PATH works on."""
        moved = [
            ConfiguredPath(path, at.engine.found_by) for at, path in self.engine_roots().items()
        ]
        return [self.configured(), *self._chosen(self.variable, os.environ)[1:], *moved]

    def roots_of_job(self, environment: Mapping[str, str], cwd: str = "") -> list[str]:
        """Return where a job with this environment may keep the cache, whatever its engine."""
        own = self.configured(environment, cwd).path
        return [own, *self.engine_roots(environment, cwd).values()]

    def is_asked_for(self, path: str, given: str) -> bool:
        """Tell whether a PATH that the user gave means the root, and not just a folder above."""
        return given == path or (given == self.folder_for_jobs(path) and bool(self.default))

    def settings_for(self, path: str | None = None) -> JobSettings | None:
        """Return the settings that lead a job to a root, or with None to this environment's.

        Return None if no variable can lead there.
        """
        path = path or self.configured().path
        folder = self.folder_for_jobs(path)
        if self.below and folder == path:
            return None
        place = self.place_of(path)
        return JobSettings([path], {(place and place.own_variable) or self.variable: folder})

    def folder_for_jobs(self, path: str) -> str:
        """Return the folder, at or above a root, that the variable would name."""
        below = os.sep + self.below.replace("/", os.sep)
        return (path.removesuffix(below) or os.sep) if self.below else path

    def pulled_into(self, folder: str) -> str:
        """Return where the cache goes when it is pulled into a folder."""
        has_it = not self.below or os.path.basename(folder) == os.path.basename(self.below)
        return folder if has_it else os.path.join(folder, self.below)

    def pulled_here(self, pushed_from: str) -> str:
        """Return where this environment wants a cache that lay at that path below a pushed PATH."""
        return self.configured().path

    def running_job(self, path: str, libraries: Sequence[str] = ()) -> RunningJob | None:
        """Find a job that is using the root at `path`, which holds those shared libraries."""

        def root_of(process: Process) -> str:
            return path if self.place_of(path, process.environment) else self.root_used_by(process)

        return processes.job_using(path, self.library, root_of, libraries)

    def root_used_by(self, process: Process) -> str:
        return self.configured(process.environment, process.folder).path

    def root_in_log(self, path: str) -> str | None:
        """Return the root that a path from a log lies in, going by the path's shape alone."""
        return None

    def is_named_in(self, path: str) -> bool:
        """Tell whether a folder's path shows, by its names alone, that the variable leads there."""
        return bool(self.default) and os.path.basename(self.default) in path.split("/")

    def also_to_move(self, parent: str, is_usable: Callable[[str], bool]) -> JobSettings:
        """Return what else a job needs when its cache is started afresh below `parent`."""
        return JobSettings([], {})


class EngineLocation(CacheLocation):
    """A cache of an engine's own, at a fixed place below the engine's folder."""

    def __init__(self, engine: Engine, below: str = "") -> None:
        super().__init__(engine.name, engine.variable, below=below)
        self._engine = engine

    def configured(
        self, environment: Mapping[str, str] = os.environ, cwd: str = ""
    ) -> ConfiguredPath:
        found_by = (
            self.variable if self._engine.chosen(environment) else f"{self.producer}'s default"
        )
        return ConfiguredPath(
            paths.join(self._engine.folder(environment, cwd), self.below), found_by
        )
