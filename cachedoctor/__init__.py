"""Diagnose, repair, move and verify torch.compile and Triton caches."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cachedoctor.commands.fix import fix
    from cachedoctor.commands.migrate import migrate
    from cachedoctor.commands.results import Report, Verification
    from cachedoctor.commands.scan import scan
    from cachedoctor.commands.undo import undo
    from cachedoctor.commands.verify import verify
    from cachedoctor.errors import CacheDoctorError
    from cachedoctor.host.hook_settings import enable_hook

__version__ = "0.1.0"
__all__ = [
    "CacheDoctorError",
    "Report",
    "Verification",
    "enable_hook",
    "fix",
    "migrate",
    "scan",
    "undo",
    "verify",
]

# Imported on first use, so that `--help` and the worker processes start quickly.
_HOMES = {
    "CacheDoctorError": "errors",
    "Report": "commands.results",
    "Verification": "commands.results",
    "enable_hook": "host.hook_settings",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, f"commands.{name}")
    return getattr(import_module(f"{__name__}.{home}"), name)
