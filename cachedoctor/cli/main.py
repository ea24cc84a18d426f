"""The entry point, and the one place where an exception becomes an exit code."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cachedoctor import __version__
from cachedoctor.cli import failing, jobs, sharing, space, streams
from cachedoctor.cli.invocation import Subcommand
from cachedoctor.cli.options import DEBUG
from cachedoctor.errors import CacheDoctorError, as_error

_TASKS = {
    "A job fails": (
        failing.scan,
        failing.fix,
        failing.undo,
        failing.explain,
        failing.bisect,
        failing.verify,
    ),
    "A warm job still compiles": (jobs.why, jobs.run, jobs.env),
    "Move or share a cache": (
        sharing.migrate,
        sharing.push,
        sharing.pull,
        sharing.compact,
        sharing.fingerprint,
    ),
    "Free space": (space.list_kernels, space.prune),
    "Check a host in CI": (failing.preflight,),
}
_COMMANDS = {command.name: command for commands in _TASKS.values() for command in commands}


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, _COMMANDS))
        for task, commands in _TASKS.items():
            names = [command.name for command in commands]
            rows = [(n.ljust(width), self.commands[n].get_short_help_str(80)) for n in names]
            with formatter.section(task):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_Commands,
    epilog="`cachedoctor COMMAND --help` has examples. The exit code is 0 if all is well, 1 if "
    "problems are left, and 2 if the work could not be done.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:  # noqa: FBT001
    if asked:
        print(f"cachedoctor {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    *,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
    debug: DEBUG.annotation = False,  # type: ignore[name-defined]
) -> None:
    """Diagnose, repair, move and verify the caches of torch.compile, Triton and vLLM."""
    if debug:
        streams.start_debug_log()


def _guarded(work: Callable[[], None]) -> None:
    """Call `work`, and turn any exception into a message and an exit code.

    Exit code 1 means findings, so no exception may leave the program by itself.
    """
    try:
        with as_error("Put that right and run the command again."):
            try:
                work()
            finally:
                sys.stdout.flush()
    except BrokenPipeError:
        streams.leave(141)
    except KeyboardInterrupt:
        streams.leave(130, "interrupted.")
    except CacheDoctorError as error:
        streams.leave(2, str(error))
    except MemoryError:
        streams.leave(2, "Out of memory. Raise the limit, or give one cache and --jobs 1.")
    except Exception as error:
        streams.leave(
            2,
            f"Internal error ({type(error).__name__}: {str(error)[:200]}). Please report it, "
            "with what the same command prints under --debug.",
        )


def _register(command: Subcommand) -> None:
    def callback(*, debug: bool, **parsed: Any) -> None:
        if debug:
            streams.start_debug_log()
        # typer would turn a closed pipe and Ctrl-C into exit codes of its own choice.
        _guarded(lambda: sys.exit(command.run(parsed)))

    signature = command.signature()
    callback.__signature__ = signature  # type: ignore[attr-defined]
    callback.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
    # What follows the job's name belongs to the job, with or without the two dashes.
    settings = {"allow_interspersed_args": command is not jobs.run}
    app.command(command.name, help=command.handler.__doc__, context_settings=settings)(callback)


def _run() -> None:
    # Building a command loads its code, so only a command that may be asked for gets its options.
    is_completing = "_CACHEDOCTOR_COMPLETE" in os.environ
    asked = next((word for word in sys.argv[1:] if word in _COMMANDS), None)
    for name, command in _COMMANDS.items():
        if name == asked or is_completing:
            _register(command)
        else:
            app.command(name, help=command.handler.__doc__)(lambda: None)
    # On Windows, typer would expand globs itself, in --kernel too.
    app(sys.argv[1:], prog_name="cachedoctor")


def main() -> None:
    # Spares Python a last search for cycles among all the modules.
    atexit.register(gc.freeze)
    streams.prepare()
    _guarded(_run)
