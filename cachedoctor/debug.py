"""The log that --debug turns on: the `cachedoctor` logger, at level DEBUG."""

import sys


def is_on() -> bool:
    # Whoever turned it on has imported `logging`. Importing it here would slow every start.
    logging = sys.modules.get("logging")
    return logging is not None and logging.getLogger("cachedoctor").isEnabledFor(logging.DEBUG)


def log(message: str, *values: object) -> None:
    if is_on():
        sys.modules["logging"].getLogger("cachedoctor").debug(message, *values)
