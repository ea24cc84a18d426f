"""vLLM's handle file, which names compiled artifacts by absolute path."""

import os
import re
from collections.abc import Callable

from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.host import paths

HANDLES = "vllm_compile_cache.py"
INDUCTOR_FOLDER = "inductor_cache"


def parse(data: bytes) -> object:
    """A ValueError says what is wrong, as in 'is empty'."""
    import ast

    try:
        handles = ast.literal_eval(_decode(data))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        handles = None
    if not isinstance(handles, dict):
        raise ValueError("is cut short or damaged" if data else "is empty")
    return handles


def render(handles: object) -> bytes:
    import pprint

    return pprint.pformat(handles, indent=4, sort_dicts=False).encode()


def _decode(data: bytes) -> str:
    """vLLM writes in its locale's encoding."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def relocate(handles: object, folder: str, job_folder: str) -> tuple[object, list[str]]:
    """The handles as a job at `job_folder` needs them, and the paths that had to change."""
    changed = []

    def move(text: str) -> str:
        new = _new_place(text, folder, job_folder)
        if new is None or paths.same_folder(split_path(text)[0], split_path(new)[0]):
            return text
        changed.append(text)
        return new

    return _map_strings(handles, move), changed


def old_folder(stored: str, folder: str) -> str:
    """Where the handle file's folder was, going by one of the paths that it stores."""
    parent, name = split_path(stored)
    if name.startswith("artifact_"):
        return parent
    rank = re.split(rf"[/\\]{INDUCTOR_FOLDER}\b", stored)[0]
    is_beside = os.path.isdir(os.path.join(folder, INDUCTOR_FOLDER))
    return rank if is_beside else paths.join(rank, os.path.basename(folder))


def _new_place(text: str, folder: str, job_folder: str) -> str | None:
    if not paths.is_absolute(text):
        return None
    parts = re.split(r"[/\\]", text)
    if parts[-1].startswith("artifact_"):
        return paths.join(job_folder, parts[-1])
    if INDUCTOR_FOLDER in parts:
        below = "/".join(parts[len(parts) - 1 - parts[::-1].index(INDUCTOR_FOLDER) :])
        for _ in range(3):
            if os.path.isdir(os.path.join(folder, INDUCTOR_FOLDER)):
                return paths.join(job_folder, below)
            folder, job_folder = os.path.dirname(folder), split_path(job_folder)[0]
    return None


def _map_strings(value: object, change: Callable[[str], str]) -> object:
    if isinstance(value, dict):
        return {key: _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_map_strings(item, change) for item in value)
    return change(value) if isinstance(value, str) else value
