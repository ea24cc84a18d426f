"""Where jobs keep one kind of cache, and the variables that move it."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from cachedoctor.system import paths, processes
from cachedoctor.system.processes import Process, RunningJob
from cachedoctor.system.settings import ConfiguredPath, from_variable, home_folder


class JobSettings(NamedTuple):
    """The variables that lead a job to one cache."""

    paths: list[str]
    """The cache first, and then anything else that they lead to."""
    variables: dict[str, str]
    """Each value is a path."""


class CacheLocation:
    """A cache that lies at `$VARIABLE/below`, or else at `~/default/below`.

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
    ) -> None:
        """Describe where a producer keeps its cache.

        `library` is the start of the name of a library that each of its jobs has loaded.
        """
        self.producer = producer
        self.variable = variable
        self.default = default
        self.below = below
        self.library = library
        self.folder_name = producer.lower()
        """What to call its folder when advice starts a new cache. Empty if it has no folder."""

    def configured(
        self, environment: Mapping[str, str] = os.environ, cwd: str = ""
    ) -> ConfiguredPath:
        """Return the cache of a job that has this environment."""
        chosen = from_variable(self.variable, self.below, environment=environment, cwd=cwd)
        default = paths.join(paths.join(home_folder(environment), self.default), self.below)
        return chosen or ConfiguredPath(default, f"{self.producer}'s default")

    def default_roots(self) -> list[ConfiguredPath]:
        """Return what a command with no PATH works on."""
        return [self.configured()]

    def settings_for(self, path: str | None = None) -> JobSettings | None:
        """Return the settings that lead a job to a root, or with None to this environment's.

        Return None if no variable can lead there.
        """
        path = path or self.configured().path
        folder = self.folder_for_jobs(path)
        if self.below and folder == path:
            return None
        return JobSettings([path], {self.variable: folder})

    def folder_for_jobs(self, path: str) -> str:
        """Return the folder, at or above a root, that the variable would name."""
        parent, name = os.path.split(path)
        return parent if self.below and name == self.below else path

    def pulled_into(self, folder: str) -> str:
        """Return where the cache goes when it is pulled into a folder."""
        has_it = not self.below or os.path.basename(folder) == self.below
        return folder if has_it else os.path.join(folder, self.below)

    def pulled_here(self, pushed_from: str) -> str:
        """Return where this environment wants a cache that lay at that path below a pushed PATH."""
        return self.configured().path

    def running_job(self, path: str, libraries: Sequence[str] = ()) -> RunningJob | None:
        """Find a job that is using the root at `path`, which holds those shared libraries."""
        return processes.job_using(path, self.library, self.root_used_by, libraries)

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
