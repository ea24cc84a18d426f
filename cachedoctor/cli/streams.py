"""The standard streams, which may be closed, full or in any encoding, and the debug log."""

import contextlib
import io
import os
import sys
from typing import NoReturn

from cachedoctor import debug
from cachedoctor.report.page import escape_ci_commands, printable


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
    import logging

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
        if message and debug.is_on():
            import traceback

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
