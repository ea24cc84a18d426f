"""How a command is declared, and what the user typed for it."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import cachedoctor
from cachedoctor import words
from cachedoctor.cli.options import DEBUG, KEYWORDS, Parameter
from cachedoctor.errors import CacheDoctorError
from cachedoctor.report.progress import progress_bar

# They change how a command runs, and not what it does.
_NOT_REPEATED = ("dry_run", "missing_ok", "jobs")
_FLAG_NAMES = {"form": "as"}


@dataclass(eq=False, repr=False)
class Invocation:
    """One command line."""

    name: str
    function: Callable[..., Any]
    """The command's function in the Python API."""
    keywords: dict[str, Any]
    """The options for that function."""
    values: dict[str, Any]
    """Every argument and option."""

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    @property
    def paths(self) -> list[str]:
        return self["paths"] or []

    def call(self, *arguments: Any, **more: Any) -> Any:
        """Call the command's function with the options that were typed, under a progress bar."""
        if "progress" not in inspect.signature(self.function).parameters:
            return self.function(*arguments, **self.keywords, **more)
        with progress_bar() as progress:
            return self.function(*arguments, **self.keywords, **more, progress=progress)

    def flags(self, names: Iterable[str]) -> list[str]:
        """Return some of the options as the user would type them again."""
        return words.flags(**{_FLAG_NAMES.get(n, n): self.keywords.get(n) for n in names})

    def without_dry_run(self, *arguments: str) -> str:
        """Return the command line that does what this dry run planned."""
        repeated = (name for name in self.keywords if name not in _NOT_REPEATED)
        return words.command(self.name, *as_arguments(arguments), *self.flags(repeated))

    def paths_and_job(self) -> tuple[list[str], list[str] | None]:
        """Split `[PATH]... -- CMD`. typer drops the two dashes, so they are read from argv."""
        arguments = self.paths
        if "--" in sys.argv:
            job = sys.argv[sys.argv.index("--") + 1 :]
            return arguments[: len(arguments) - len(job)], job
        if len(arguments) > 1 and not os.path.isdir(arguments[0]) and shutil.which(arguments[0]):
            line = words.command(self.name, "--", *arguments)
            raise CacheDoctorError(f"Give a job after two dashes: `{line}`.")
        return arguments, None


def as_arguments(paths: Iterable[str]) -> list[str]:
    """Return paths in a form that no command takes for options."""
    return [os.path.join(".", p) if p.startswith("-") and p != "-" else p for p in paths]


Handler = Callable[[Invocation], int]
"""Runs a command, prints its result and returns the exit code. Its docstring is the help."""


class Subcommand(NamedTuple):
    name: str
    handler: Handler
    own: dict[str, Parameter]

    @property
    def function(self) -> Any:
        """The command's function. This is the one lazy import that keeps each start quick."""
        return getattr(cachedoctor, self.handler.__name__)

    def signature(self) -> inspect.Signature:
        """Return the signature from which typer builds the command."""
        keywords = inspect.signature(self.function).parameters
        declared = {
            name: self.own.get(name, shared)._replace(default=_default(keywords[name]))
            for name, shared in KEYWORDS.items()
            if name in keywords
        }
        declared |= {name: own for name, own in self.own.items() if name not in declared}
        return inspect.Signature(
            [
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
                )
                for name, (annotation, default) in {**declared, "debug": DEBUG}.items()
            ]
        )

    def run(self, parsed: dict[str, Any]) -> int:
        values = {name: v.value if isinstance(v, Enum) else v for name, v in parsed.items()}
        accepted = inspect.signature(self.function).parameters
        keywords = {
            name: values[name] for name in KEYWORDS if name in accepted and values[name] is not None
        }
        return self.handler(Invocation(self.name, self.function, keywords, values))


def _default(keyword: inspect.Parameter) -> Any:
    return None if keyword.default == () else keyword.default


def subcommand(name: str = "", /, **own: Parameter) -> Callable[[Handler], Subcommand]:
    """Declare a command. Its handler has the name of its function in the Python API.

    `own` has its arguments, the options that only the command line has, and any option that needs
    other words here.
    """
    return lambda handler: Subcommand(name or handler.__name__, handler, own)
