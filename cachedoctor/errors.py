"""The one exception that callers see."""

from collections.abc import Iterator
from contextlib import contextmanager


class CacheDoctorError(Exception):
    """The job cannot be done. The message names the cause and the next step.

    Damage in a cache is a finding, never this exception.
    """


def reason(error: OSError) -> str:
    """The system's words for an error, without the number and the path."""
    return error.strerror or str(error)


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
