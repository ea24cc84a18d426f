"""Paths that the environment sets, and where cachedoctor keeps its own state."""

import contextlib
import os
import stat
import sys
from collections.abc import Mapping
from typing import NamedTuple

from cachedoctor.system import paths


class ConfiguredPath(NamedTuple):
    path: str
    found_by: str


def from_variable(
    name: str, *below: str, environment: Mapping[str, str] = os.environ, cwd: str = ""
) -> ConfiguredPath | None:
    """Return the path that a variable sets, for this process or one with that `environment`."""
    value = environment.get(name, "").strip()
    if not value:
        return None
    return ConfiguredPath(paths.abspath(os.path.join(cwd, value, *below)), name)


def user_cache_folder(environment: Mapping[str, str] = os.environ) -> str:
    chosen = from_variable("XDG_CACHE_HOME", environment=environment)
    return chosen.path if chosen else os.path.join(home_folder(environment), ".cache")


def user_temp_folder(environment: Mapping[str, str] = os.environ) -> str:
    """Return the folder with the user's name below the temporary folder."""
    import getpass

    chosen = from_variable("TMPDIR", environment=environment)
    # It fails for a user with no name, and where every disk is full.
    with contextlib.suppress(KeyError, ImportError, OSError):
        return os.path.join(chosen.path if chosen else temp_dir(), getpass.getuser())
    return chosen.path if chosen else "/tmp"


def candidate_folders() -> list[str]:
    """Return the folders that could take a new cache, the best first."""
    found = [user_cache_folder(), os.path.expanduser("~")]
    try:
        found += [temp_dir(), "/var/tmp", "/tmp", os.getcwd(), "/dev/shm"]
    except FileNotFoundError:
        found += ["/var/tmp", "/dev/shm"]
    return [path for path in found if os.path.isdir(path) and not paths.breaks_compiler(path)]


def temp_dir() -> str:
    """Return the temporary folder as an absolute path.

    Python leaves `TMPDIR=.` as it is, which hides what the path holds.
    """
    import tempfile

    return os.path.abspath(tempfile.gettempdir())


def state_folder() -> str:
    """Return the folder for our state, which is the spare one once `run` has made that."""
    spare = spare_state_folder()
    return spare if spare and _is_private(spare) else _usual_state_folder()


def spare_state_folder() -> str | None:
    """Return a temporary folder, if the default one cannot be written, as in many containers."""
    if sys.platform == "win32" or from_variable("CACHEDOCTOR_STATE_DIR"):
        return None
    if os.access(paths.nearest_folder(_usual_state_folder()), os.W_OK):
        return None
    with contextlib.suppress(FileNotFoundError):
        return os.path.join(temp_dir(), f"cachedoctor-state-{os.geteuid()}")
    return None


def _is_private(folder: str) -> bool:
    with contextlib.suppress(OSError):
        status = os.lstat(folder)
        return status.st_mode == stat.S_IFDIR | 0o700 and status.st_uid == os.geteuid()
    return False


def _usual_state_folder() -> str:
    chosen = from_variable("CACHEDOCTOR_STATE_DIR") or from_variable(
        "XDG_STATE_HOME", "cachedoctor"
    )
    if chosen is None and os.name == "nt":
        chosen = from_variable("LOCALAPPDATA", "cachedoctor")
    return chosen.path if chosen else os.path.join(_own_home(), ".local", "state", "cachedoctor")


def _own_home() -> str:
    """Return the home folder of the user that this process runs as.

    `sudo` may keep the caller's HOME, and that user could then forge root's journals.
    """
    home = os.path.expanduser("~")
    if sys.platform != "win32" and os.geteuid() == 0:
        import pwd

        with contextlib.suppress(OSError, KeyError):
            return pwd.getpwuid(0).pw_dir if os.stat(home).st_uid else home
    return home


def records_folder() -> str:
    """Return where jobs record their use of caches that they cannot write in."""
    return os.path.join(state_folder(), "records")


def home_folder(environment: Mapping[str, str] = os.environ) -> str:
    home = environment.get("HOME") if os.name != "nt" else None
    return home or os.path.expanduser("~")


def is_switched_on(variable: str) -> bool:
    """Read a variable as Triton 3.4 and later do."""
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")
