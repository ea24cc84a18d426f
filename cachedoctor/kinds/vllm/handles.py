"""vLLM's handle file, which names the compiled graphs of one rank of a model."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachedoctor.formats import python_source
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.kinds.inductor import layout
from cachedoctor.kinds.vllm.layout import ARTIFACT, INDUCTOR_FOLDER, KEY_FACTORS
from cachedoctor.system import files, paths

Table = dict[object, object]
# From 0.32 vLLM finds an artifact by its name, and before that by the stored path. Nothing on the
# disk names the version, but the key's factors list its variables, and these came with 0.32.
_SINCE_0_32 = (b'"VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT"', b'"VLLM_P2P_MAX_PEERS"')


class Handle(NamedTuple):
    name: str
    """An artifact beside the file, or the key of a graph in the rank's Inductor root."""
    path: str

    @property
    def is_artifact(self) -> bool:
        return ARTIFACT.fullmatch(self.name) is not None


def parse(data: bytes) -> Table:
    """Parse a handle file, or raise a ValueError that says what is wrong, as in 'is empty'."""
    try:
        table = python_source.parse_literal(data.decode("utf-8", "replace"))
        # A number can be too long to print, and vLLM has printed this.
        repr(table)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        table = None
    if not isinstance(table, dict):
        raise ValueError("is cut short or damaged" if data else "is empty")
    return table


def render(table: object) -> bytes:
    import pprint

    return pprint.pformat(table, indent=4, sort_dicts=False).encode()


def handles_in(table: Table) -> Iterator[Handle]:
    """Yield the handles whose shape we know. Another compiler may store anything."""
    for value in table.values():
        match value.get("graph_handle") if isinstance(value, dict) else value:
            case (str(name), str(path)):
                if ARTIFACT.fullmatch(name) or layout.is_fx_key(name[1:3], name):
                    yield Handle(name, path)


def inductor_root_of(folder: str) -> str:
    """Return the Inductor root of the graphs that the handle file in `folder` names by key.

    The handle file's prefix may be empty.
    """
    has_it = os.path.isdir(os.path.join(folder, INDUCTOR_FOLDER))
    return os.path.join(folder if has_it else os.path.dirname(folder), INDUCTOR_FOLDER)


def opens_stored_paths(folder: str) -> bool:
    """Tell whether the vLLM that wrote a folder opens stored paths, as far as can be told."""
    with contextlib.suppress(OSError):
        factors = files.read(os.path.join(folder, KEY_FACTORS), files.MAX_TEXT)
        return not any(name in factors for name in _SINCE_0_32)
    return True


def job_path_beside(path: str, folder: str, job_folder: str) -> str:
    """Return where jobs see a path that lies in `folder` or in its parent."""
    is_inside = os.path.dirname(path) == folder
    parent = job_folder if is_inside else split_path(job_folder)[0]
    return paths.join(parent, os.path.basename(path))


def relocate(table: Table, folder: str, job_folder: str) -> object:
    """Return the table as a job at `job_folder` would have written it."""
    inductor_root = job_path_beside(inductor_root_of(folder), folder, job_folder)

    def move(text: str) -> str:
        parts = re.split(r"[/\\]", text)
        if not paths.is_absolute(text):
            return text
        if ARTIFACT.fullmatch(parts[-1]):
            return paths.join(job_folder, parts[-1])
        if parts[-3:-2] == [INDUCTOR_FOLDER]:
            return paths.join(inductor_root, "/".join(parts[-2:]))
        return text

    return map_strings(table, move)


def map_strings(value: object, change: Callable[[str], str]) -> object:
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map_strings(item, change) for item in value)
    return change(value) if isinstance(value, str) else value
