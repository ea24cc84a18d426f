"""Paths that may have been written on another operating system, or in another locale."""

import contextlib
import os
import re
import sys
from typing import NamedTuple

EXTENDED_PREFIX = "\\\\?\\"
_WINDOWS = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def is_windows(path: str) -> bool:
    return path[:1] != "/" and _WINDOWS.match(path) is not None


def is_absolute(path: str) -> bool:
    return path[:1] == "/" or is_windows(path)


def join(folder: str, relative: str) -> str:
    """Join `relative` to `folder`, with the separator of `folder`'s system."""
    if not relative:
        return folder
    if is_windows(folder):
        return folder.rstrip("\\") + "\\" + relative.replace("/", "\\")
    return folder.rstrip("/") + "/" + relative.replace(os.sep, "/")


def display_path(path: str) -> str:
    """Return a Windows path without its extended prefix."""
    if not path.startswith(EXTENDED_PREFIX):
        return path
    rest = path[len(EXTENDED_PREFIX) :]
    return "\\" + rest[3:] if rest.startswith("UNC\\") else rest


def extended(path: str) -> str:
    """Return a Windows path with the prefix that lifts the 260-character limit."""
    if not is_windows(path):
        return path
    path = display_path(path)
    return EXTENDED_PREFIX + ("UNC" + path[1:] if path.startswith("\\\\") else path)


def long_path(path: str) -> str:
    """Return the spelling of an absolute path that reaches files of any path length."""
    return extended(path) if os.name == "nt" else path


def absolute(path: str) -> str:
    """Make a path absolute as the user spelled it, leaving links alone."""
    if is_windows(path):
        import ntpath

        return ntpath.normpath(display_path(path))
    if os.name == "nt" and path.startswith("/"):
        return path.rstrip("/") or "/"
    return abspath(os.path.expanduser(path))


def abspath(path: str) -> str:
    """Return an absolute path to what the system opens for `path`.

    `os.path.abspath` shortens `link/..` as text, which leads to another folder.
    """
    if os.name == "nt":
        return os.path.abspath(path)
    result = "/" if path.startswith("/") else os.getcwd()
    for part in path.split("/"):
        if part == ".." and os.path.isdir(result):
            is_link = os.path.islink(result)
            result = os.path.dirname(os.path.realpath(result) if is_link else result)
        elif part not in ("", "."):
            result = os.path.join(result, part)
    return result


def real(path: str) -> str:
    return display_path(os.path.realpath(path))


def ancestors(path: str) -> list[str]:
    """Return the folders above an absolute path, the nearest first."""
    parent = os.path.dirname(path)
    return [] if parent == path else [parent, *ancestors(parent)]


def portable(path: str) -> str:
    """Return text for one of our paths that leads to the same bytes in the job's locale too."""
    if path.isascii() or sys.getfilesystemencoding() == "utf-8":
        return path
    # Python turns these escapes back into their bytes under every encoding.
    return os.fsencode(path).decode("ascii", "surrogateescape")


def local(stored: str) -> str:
    """Return this locale's name for a path that was stored as UTF-8, as `portable` stores it."""
    with contextlib.suppress(UnicodeError):
        return os.fsdecode(stored.encode("utf-8", "surrogateescape"))
    return stored


def _may_be_another_encoding(stored: str, ours: str) -> bool:
    """Tell whether `stored` may be what a job in an unknown locale calls one of our paths."""
    if ours.isascii() or os.name == "nt":
        return False
    is_utf_8 = os.fsencode(ours).decode("utf-8", "ignore").encode() == os.fsencode(ours)
    return not is_utf_8 and _NOT_ASCII.split(stored) == _NOT_ASCII.split(ours)


def same_folder(stored: str, ours: str) -> bool:
    """Tell whether a path that a cache or a setting holds leads to one of our paths."""
    if stored == ours:
        return True
    both_windows = is_windows(stored) and is_windows(ours)
    if both_windows and absolute(stored).lower() == absolute(ours).lower():
        return True
    if is_windows(stored) != (os.name == "nt"):
        return False
    return _is_same(local(stored), ours) or _may_be_another_encoding(stored, ours)


def _is_same(one: str, other: str) -> bool:
    try:
        return one == other or os.path.samefile(one, other)
    except (OSError, ValueError):
        return False


def is_within(path: str, folder: str) -> bool:
    """Tell whether `path` is `folder` or below it, by their spelling alone."""
    path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def overlap(one: str, other: str) -> bool:
    return is_within(one, other) or is_within(other, one)


def breaks_compiler(path: str) -> bool:
    """Tell whether a path has a character that breaks torch's compiler command.

    torch writes a path into a command line as it is, and splits that as a shell would.
    """
    return not is_windows(path) and any(character in path for character in " \t\r\n'\"\\")


class PathMapping(NamedTuple):
    """A mapping from the paths below one folder to those below another, maybe on another system."""

    source: str
    target: str

    def relative(self, path: str) -> str:
        return path[len(self.source) :].lstrip(os.sep)

    def apply(self, path: str) -> str:
        if self.source == self.target:
            return path
        return join(self.target, self.relative(path))


def nearest_folder(path: str) -> str:
    """Return `path` if it is a folder, or else its closest ancestor that exists."""
    while not os.path.isdir(path) and os.path.dirname(path) != path:
        path = os.path.dirname(path)
    return path
