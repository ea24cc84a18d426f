"""How long a name or a path may be, and which names count as one."""

import contextlib
import errno
import os
import sys
import unicodedata
from dataclasses import dataclass, replace

from cachedoctor.errors import CacheDoctorError
from cachedoctor.system.files import is_writable
from cachedoctor.system.folders import names_in
from cachedoctor.system.paths import nearest_folder

WINDOWS_MAX_PATH = 259
_EXTENDED_MAX_PATH = 32_000


@dataclass(frozen=True)
class Limits:
    max_name: int
    max_path: int
    counts_bytes: bool = True
    folds_case: bool = False
    folds_unicode: bool = False
    windows: bool = False

    @property
    def unit(self) -> str:
        return "bytes" if self.counts_bytes else "characters"

    @property
    def folds(self) -> bool:
        return self.folds_case or self.folds_unicode

    def length(self, text: str) -> int:
        if text.isascii():
            return len(text)
        if self.counts_bytes:
            with contextlib.suppress(UnicodeError):
                return len(os.fsencode(text))
            return len(text.encode("utf-8", "replace"))
        return len(text.encode("utf-16-le", "replace")) // 2

    def room(self, folder: str) -> int:
        """Return the length of the longest name whose path fits in `folder`."""
        return self.max_path - self.length(folder) - 1

    def fits(self, folder: str, name: str) -> bool:
        length = self.length(name)
        return length <= self.max_name and self.length(folder) + length < self.max_path

    def fold(self, name: str) -> str:
        """Return the same string for all names that the file system treats as one."""
        if self.folds_unicode:
            name = unicodedata.normalize("NFD", name)
        return name.lower() if self.folds_case else name

    def extended(self) -> "Limits":
        """Return the limits for a Triton that writes its paths with the extended prefix."""
        lifted = self.windows and self.max_path == WINDOWS_MAX_PATH
        return replace(self, max_path=_EXTENDED_MAX_PATH) if lifted else self


TARGETS = {
    "ecryptfs": Limits(143, 4095),
    "windows": Limits(255, WINDOWS_MAX_PATH, counts_bytes=False, folds_case=True, windows=True),
    "macos": Limits(255, 1023, counts_bytes=False, folds_case=True, folds_unicode=True),
}


@dataclass(frozen=True)
class Target:
    """The file system that the user asks about, where it is not the cache's own."""

    name: str | None = None
    max_name: int | None = None
    max_path: int | None = None

    def __post_init__(self) -> None:
        if self.name is not None and self.name not in TARGETS:
            raise CacheDoctorError(f"Unknown target {self.name!r}. Use {', '.join(TARGETS)}.")
        if any(limit is not None and limit < 1 for limit in (self.max_name, self.max_path)):
            raise CacheDoctorError("--max-name and --max-path take a length of 1 or more.")

    def limits(self, folder: str) -> Limits:
        base = TARGETS[self.name] if self.name else probe(folder)
        return replace(
            base, max_name=self.max_name or base.max_name, max_path=self.max_path or base.max_path
        )


def probe(path: str) -> Limits:
    """Measure a file system without writing to it. `pathconf` overstates on encrypted mounts."""
    if sys.platform == "win32":
        return TARGETS["windows"].extended() if _long_paths_enabled() else TARGETS["windows"]
    folder = nearest_folder(path)
    low, high = 1, 255
    middle = high
    while low < high:
        if _accepts(folder, "x" * middle):
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    mac = sys.platform == "darwin"
    return Limits(
        max_name=low,
        max_path=1023 if mac else 4095,
        counts_bytes=not _accepts(folder, "\xe9" * low),
        folds_case=_ignores_case(folder),
        folds_unicode=mac,
    )


def _accepts(folder: str, name: str) -> bool:
    try:
        os.lstat(os.path.join(folder, name))
    except OSError as error:
        return error.errno != errno.ENAMETOOLONG
    except UnicodeError:
        return False
    return True


def _ignores_case(folder: str) -> bool:
    names = names_in(folder)
    name = next((name for name in names if name.isascii() and name != name.swapcase()), None)
    if name is None:
        parent = os.path.dirname(folder)
        return not os.path.ismount(folder) and parent != folder and _ignores_case(parent)
    other = name.swapcase()
    return os.path.lexists(os.path.join(folder, other)) and other not in names


def _long_paths_enabled() -> bool:
    if sys.platform == "win32":
        import winreg

        try:
            path = r"SYSTEM\CurrentControlSet\Control\FileSystem"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
        except OSError:
            pass
    return False


def why_unwritable(path: str) -> str | None:
    """Return why a job can neither write in this folder nor create it, or None if it can."""
    folder = nearest_folder(path)
    below = os.path.join(folder, os.path.relpath(path, folder).split(os.sep)[0])
    if folder != path and os.path.lexists(below):
        return f"{below} is not a folder."
    if is_writable(folder):
        return None
    if folder == path:
        return "This user cannot write in it, so any compile fails."
    return f"This user cannot create it in {folder}, so any compile fails."
