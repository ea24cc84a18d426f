"""The standard streams, which may be closed, full or in any encoding, and the debug log."""

import contextlib
import io
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TextIO

from cachedoctor.cli.invocation import Invocation
from cachedoctor.errors import CacheDoctorError, as_error, reason, required
from cachedoctor.report.page import TextReport, escape_ci_commands, printable


def prepare() -> None:
    """Make output safe to write. A closed standard input stays None."""
    # Otherwise the next file that is opened, perhaps a cache's, takes a closed stream's number.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(number, "w", closefd=False))
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def start_debug_log() -> None:
    class OneSafeLine(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return escape_ci_commands("debug: " + printable(record.getMessage()))

    handler = logging.StreamHandler()
    handler.setFormatter(OneSafeLine())
    logger = logging.getLogger("cachedoctor")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG)


def leave(status: int, message: str = "") -> NoReturn:
    """End the program after an exception, with one line on standard error."""
    with contextlib.suppress(OSError):
        if message and logging.getLogger("cachedoctor").isEnabledFor(logging.DEBUG):
            for line in traceback.format_exc().splitlines():
                print(escape_ci_commands(printable(line)), file=sys.stderr)
        if message:
            print(
                escape_ci_commands(f"cachedoctor: {printable(message)}"),
                file=sys.stderr,
                flush=True,
            )
    # Python flushes once more at exit, and would change the status if that failed again.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for number in (1, 2):
        os.dup2(nowhere, number)
    raise SystemExit(status) from None


def show(
    invocation: Invocation,
    result: Any,
    write: Callable[[TextReport, Any], None],
    stream: TextIO | None = None,
) -> None:
    """Print a result as JSON, or as the text that `write` makes of it."""
    stream = stream or sys.stdout
    if invocation["format"] == "json":
        # Indenting takes json off its fast path, so it is only for people.
        stream.write(json.dumps(result.to_json(), indent=2 if stream.isatty() else None) + "\n")
    else:
        page = TextReport(stream, verbose=invocation["verbose"])
        write(page, result)
        page.show()


@contextlib.contextmanager
def report_stream(output: str | None, otherwise: TextIO) -> Iterator[TextIO]:
    """Open --output before the job runs, and empty it only when there is a report."""
    if output is None:
        yield otherwise
        return
    with contextlib.ExitStack() as stack:
        with as_error("Choose another --output."):
            file = stack.enter_context(open(required("--output", output), "a", encoding="utf-8"))
        yield (report := io.StringIO())
        try:
            with _emptied(file):
                file.write(report.getvalue())
        except BrokenPipeError:
            raise
        except OSError as error:
            sys.stderr.write(report.getvalue())
            raise CacheDoctorError(
                f"{output} could not be written: {reason(error)}. The report is above."
            ) from None


def _emptied(stream: TextIO) -> TextIO:
    """Empty a file, unless the job has written there too, as it has in /dev/stdout."""
    with contextlib.suppress(OSError):
        if not any(os.path.sameopenfile(stream.fileno(), shared) for shared in (1, 2)):
            stream.truncate(0)
    return stream
