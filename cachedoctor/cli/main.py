"""The entry point, and the one place where an exception becomes an exit code."""

import functools
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from cachedoctor import __version__
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.report.safe import inert, printable

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cachedoctor {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Diagnose, repair, move and verify torch.compile and Triton caches.

    \b
    After a crash:
      cachedoctor scan          what is wrong, and where
      cachedoctor fix           mend just that; `undo` reverses it
      cachedoctor explain LOG   when all you have is the error

    Exit codes: 0 fine, 1 findings are left, 2 the job could not be done.
    """


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            with as_error("Put that right and run the command again."):
                try:
                    command(**arguments)
                finally:
                    sys.stdout.flush()
        except CacheDoctorError as error:
            print(inert(f"cachedoctor: {printable(str(error))}"), file=sys.stderr)
            raise SystemExit(2) from None
        except KeyboardInterrupt:
            print("cachedoctor: interrupted.", file=sys.stderr)
            raise SystemExit(130) from None
        except BrokenPipeError:
            # Python flushes once more at exit, and must find somewhere to write.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(141) from None

    return guarded


_COMMANDS = (
    "scan",
    "fix",
    "undo",
    "verify",
    "explain",
    "preflight",
    "migrate",
    "list",
    "prune",
    "run",
    "env",
)


def _register(name: str) -> None:
    module, function = ("listing", "list_kernels") if name == "list" else (name, name)
    command = getattr(importlib.import_module(f"cachedoctor.cli.{module}"), function)
    # What follows the job's name belongs to the job, with or without the two dashes.
    settings = {"allow_interspersed_args": name != "run"}
    app.command(name, context_settings=settings)(_guarded(command))


def main() -> None:
    # Start-up makes many objects and no garbage.
    gc.set_threshold(50_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # typer builds every command that it knows of, so it is told only of the one that is asked for.
    for name in set(sys.argv[1:2]).intersection(_COMMANDS) or _COMMANDS:
        _register(name)
    # On Windows, typer would expand globs itself, in --kernel too.
    app(sys.argv[1:], prog_name="cachedoctor")
