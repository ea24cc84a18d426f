"""Triton's group manifest, `__grp__N.json`."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from cachedoctor.hook.cachedoctor_hook import GROUP, split_path
from cachedoctor.system import files, paths
from cachedoctor.system.files import parse_json

# Every Triton version reads this manifest as a clean miss.
BLANK = b"{}"
MISNAMED = "is not named after the kernel that it lists"


class Manifest(NamedTuple):
    file: str
    stem: str
    members: dict[str, str]
    """Child key to the name of its file."""
    folders: frozenset[str] = frozenset()
    """The folders that the values name; the empty string for a bare name."""
    is_list: bool = False
    extra: dict[str, Any] | None = None
    problem: str | None = None


def is_manifest(name: str) -> bool:
    return name.startswith(GROUP) and name.endswith(".json")


def is_plain_name(name: str) -> bool:
    """Tell whether a stem from a manifest or from metadata can be part of a file's name."""
    return name.isprintable() and "/" not in name and "\\" not in name


def manifest_name(stem: str) -> str:
    return f"{GROUP}{stem}.json"


def parse(file: str, data: bytes) -> Manifest:
    """Parse a manifest. This never raises: what is wrong is in `problem`."""
    stem = file[len(GROUP) : -len(".json")]
    try:
        document = parse_json(data)
    except ValueError as error:
        return Manifest(file, stem, {}, problem=str(error))
    children = document.pop("child_paths", None) if isinstance(document, dict) else None
    is_list = isinstance(children, list)
    try:
        members, folders = _read_children(children)
    except (AttributeError, TypeError):
        return Manifest(file, stem, {}, problem="has no shape that Triton reads")
    if stem + ".json" not in members:
        stems = [key[: -len(".json")] for key in members if key.endswith(".json")]
        if not stems or not is_plain_name(stems[0]):
            return Manifest(file, stem, {}, problem="lists no metadata")
        stem = stems[0]
    return Manifest(file, stem, members, folders, is_list, document)


def _read_children(children: Any) -> tuple[dict[str, str], frozenset[str]]:
    if isinstance(children, list):
        children = dict(zip(children, children, strict=True))
    if (folder := _common_folder(children)) is not None:
        return {key: key for key in children}, frozenset([folder])
    split_paths = {key: split_path(value) for key, value in children.items()}
    members = {key: name for key, (_, name) in split_paths.items()}
    return members, frozenset(folder for folder, _ in split_paths.values())


def _common_folder(children: dict[str, str]) -> str | None:
    """Return the folder, if each value is its key in that one folder.

    This is a quick way to read the usual manifest.
    """
    values = list(children.values())
    keys = "".join(children)
    if not values or "/" in keys or "\\" in keys:
        return None
    folder = values[0].rpartition("/")[0]
    prefix = folder + "/"
    return folder if folder and values == [prefix + key for key in children] else None


def render(
    members: dict[str, str], folder: str | None, extra: dict[str, Any] | None = None
) -> bytes:
    """Return a manifest as Triton writes it. With no folder, it is the list of Triton 2.x."""
    children: object = sorted(members)
    if folder is not None:
        prefix = paths.join(folder, "x")[:-1] if folder else ""
        children = {key: prefix + name for key, name in members.items()}
    return json.dumps({"child_paths": children, **(extra or {})}).encode()


def repointed(path: str, move: Callable[[str], str]) -> bytes | None:
    """Return the manifest at `path` with `move` applied to each of its paths.

    Return None for any other file, and for a manifest that holds no paths or is damaged.
    """
    if is_manifest(os.path.basename(path)):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            document = parse_json(files.read(path, files.MAX_JSON))
            children = {key: move(value) for key, value in document["child_paths"].items()}
            return json.dumps({**document, "child_paths": children}).encode()
    return None


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1]
