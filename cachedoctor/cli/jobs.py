"""What the commands that take `[PATH]... -- CMD` share."""

import contextlib
import io
import os
import shutil
import sys
from collections.abc import Iterator
from typing import TextIO

from cachedoctor import words
from cachedoctor.errors import CacheDoctorError, as_error, reason, required


def split(name: str, arguments: list[str]) -> tuple[list[str], list[str] | None]:
    """typer drops the two dashes, so their place is read from the command line."""
    if "--" not in sys.argv:
        if len(arguments) > 1 and not os.path.isdir(arguments[0]) and shutil.which(arguments[0]):
            line = words.command(name, "--", *arguments)
            raise CacheDoctorError(f"Give a job after two dashes: `{line}`.")
        return arguments, None
    command = sys.argv[sys.argv.index("--") + 1 :]
    return arguments[: len(arguments) - len(command)], command


@contextlib.contextmanager
def report_stream(output: str | None, otherwise: TextIO) -> Iterator[TextIO]:
    """The file is opened before the job runs, and emptied only when there is a report."""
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
    """Unless the job has written there too, as it has in /dev/stdout."""
    with contextlib.suppress(OSError):
        if not any(os.path.sameopenfile(stream.fileno(), shared) for shared in (1, 2)):
            stream.truncate(0)
    return stream
