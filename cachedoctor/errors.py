"""The one exception that callers see."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class CacheDoctorError(Exception):
    """The work cannot be done. The message names the cause and the next step.

    Damage in a cache is a finding, never this exception.
    """


def reason(error: OSError) -> str:
    """Return the system's words for an error, without the number and the path."""
    return error.strerror or str(error)


def required(option: str, value: str | os.PathLike[str]) -> str:
    """Return an option's value, and refuse an empty one.

    An empty one comes from an unset variable, and must not mean '.'.
    """
    text = os.fspath(value)
    if not text.strip() or "\0" in text:
        raise CacheDoctorError(f"{option} is empty. Is a variable in the command unset?")
    return text


@contextmanager
def as_error(next_step: str) -> Iterator[None]:
    """Turn a failed system call into our own exception."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f" ({error.filename})" if isinstance(error.filename, str) else ""
        raise CacheDoctorError(f"{reason(error)}{where}. {next_step}") from error
