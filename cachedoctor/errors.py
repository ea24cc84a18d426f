"""The one exception that callers see."""


class CacheDoctorError(Exception):
    """The job cannot be done. The message names the cause and the next step.

    Damage in a cache is a finding, never this exception.
    """


def reason(error: OSError) -> str:
    """The system's words for an error, without the number and the path."""
    return error.strerror or str(error)
