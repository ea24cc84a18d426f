"""Paths that may have been written on another operating system."""

import os
import re

from cachedoctor.host.limits import EXTENDED_PREFIX

_WINDOWS = re.compile(r"[A-Za-z]:[\\/]|\\\\")


def is_windows(path: str) -> bool:
    return path[:1] != "/" and _WINDOWS.match(path) is not None


def is_absolute(path: str) -> bool:
    return path[:1] == "/" or is_windows(path)


def join(folder: str, relative: str) -> str:
    """`relative` below `folder`, with the separator of `folder`'s system."""
    if not relative:
        return folder
    if is_windows(folder):
        return folder.rstrip("\\") + "\\" + relative.replace("/", "\\")
    return folder.rstrip("/") + "/" + relative.replace(os.sep, "/")


def plain(path: str) -> str:
    """A Windows path without its extended prefix."""
    if not path.startswith(EXTENDED_PREFIX):
        return path
    rest = path[len(EXTENDED_PREFIX) :]
    return "\\" + rest[3:] if rest.startswith("UNC\\") else rest


def extended(path: str) -> str:
    """A Windows path with the prefix that lifts the 260-character limit."""
    if not is_windows(path):
        return path
    path = plain(path)
    return EXTENDED_PREFIX + ("UNC" + path[1:] if path.startswith("\\\\") else path)


def for_disk(path: str) -> str:
    """The spelling of an absolute path that reaches files of any path length."""
    return extended(path) if os.name == "nt" else path


def absolute(path: str) -> str:
    """A path as the user spelled it, made absolute with links left alone."""
    if is_windows(path):
        import ntpath

        return ntpath.normpath(plain(path))
    if os.name == "nt" and path.startswith("/"):
        return path.rstrip("/") or "/"
    return os.path.abspath(os.path.expanduser(path))


def same_folder(one: str, other: str) -> bool:
    if one == other:
        return True
    if is_windows(one) and is_windows(other) and absolute(one).lower() == absolute(other).lower():
        return True
    try:
        return is_windows(one) == (os.name == "nt") and os.path.samefile(one, other)
    except (OSError, ValueError):
        return False


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or below it, by their spelling alone."""
    path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)
