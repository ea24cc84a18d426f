"""Where Inductor keeps its cache, and what shows a folder to be one."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cachedoctor.core.entry import Artifact
from cachedoctor.core.root import Evidence, Site
from cachedoctor.kinds.inductor import layout
from cachedoctor.kinds.inductor.layout import AOT_GRAPHS, FX_GRAPHS, HEADERS, LOCKS
from cachedoctor.recorder import INDUCTOR_DEFAULT
from cachedoctor.system import paths
from cachedoctor.system.folders import Names, names_in
from cachedoctor.system.settings import ConfiguredPath, JobSettings, temporary_home

if TYPE_CHECKING:
    from cachedoctor.system.processes import Process, RunningJob

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def _default_name(user: str) -> str:
    return "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user)


def default_root() -> str:
    import getpass

    try:
        user = getpass.getuser()
    except (KeyError, ImportError, OSError):
        user = f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"
    try:
        temporary = temporary_home()
    except FileNotFoundError:
        # It tries to write in each candidate, and every disk is full.
        temporary = os.environ.get("TMPDIR") or "/tmp"
    return os.path.join(temporary, _default_name(user))


def configured_root() -> ConfiguredPath:
    # torch shortens `..` as text, unlike the system, and keeps spaces at the ends.
    if (value := os.environ.get(_VARIABLE, "")).strip():
        return ConfiguredPath(os.path.abspath(value), _VARIABLE)
    return ConfiguredPath(default_root(), "Inductor's default")


def default_roots() -> list[ConfiguredPath]:
    root = configured_root()
    if root.path == default_root():
        return [root]
    # Precompiled headers go to the default root whatever the variable says.
    return [
        root,
        ConfiguredPath(os.path.join(default_root(), HEADERS), "Inductor's precompiled headers"),
    ]


def home(path: str | None) -> JobSettings | None:
    path, default = path or configured_root().path, default_root()
    if os.path.basename(path) == HEADERS:
        return None
    return JobSettings(
        [path, os.path.join(default, HEADERS)], {_VARIABLE: path, INDUCTOR_DEFAULT: default}
    )


def _root_of(process: Process) -> str:
    variables = process.environment
    if value := variables.get(_VARIABLE):
        return os.path.normpath(os.path.join(process.folder, value))
    temporary = next(filter(None, map(variables.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
    user = next(filter(None, map(variables.get, ("LOGNAME", "USER", "LNAME", "USERNAME"))), "")
    return os.path.join(process.folder, temporary, _default_name(user or _user_name(process.uid)))


def _user_name(uid: int) -> str:
    if sys.platform != "win32":
        import pwd

        with contextlib.suppress(KeyError):
            return pwd.getpwuid(uid).pw_name
    return f"uid_{uid}"


def running_job(path: str, artifacts: Sequence[Artifact]) -> RunningJob | None:
    from cachedoctor.system import processes

    libraries = [artifact.path for artifact in artifacts if artifact.path.endswith(".so")]
    return processes.job_using(path, "libtorch", _root_of, libraries)


def find_root(folder: Names, site: Site) -> Evidence | None:
    name = os.path.basename(folder.path)
    if name == HEADERS:
        return _find_headers_root(folder, site)
    candidates = [n for n in folder.folders if n in layout.FOLDERS or layout.SHARD.fullmatch(n)]
    for child in sorted(candidates, key=len, reverse=True):
        if proof := _proof_in(folder.child(child), child):
            return Evidence(f"{os.path.join(child, proof)} has a name that only Inductor gives")
    if len(candidates) == len(folder.folders) and _is_named_as_a_root(folder.path):
        return Evidence("it is named as one, and has no other folders", is_proof=False)
    return None


def _find_headers_root(folder: Names, site: Site) -> Evidence | None:
    # Below a given path, the headers have made a root of the folder above.
    if site.is_given and any(map(layout.HEADER.fullmatch, folder.others)):
        return Evidence("it holds precompiled headers")
    return None


def _is_named_as_a_root(path: str) -> bool:
    name = os.path.basename(path)
    if name.startswith("torchinductor_") or name == "inductor_cache":
        return True
    return bool(os.environ.get(_VARIABLE)) and paths.display_path(path) == configured_root().path


def _proof_in(path: str, name: str) -> str | None:
    """A path below one of a root's folders that follows Inductor's whole grammar."""
    patterns = {AOT_GRAPHS: layout.AOT_KEY, LOCKS: layout.LOCK, HEADERS: layout.HEADER}
    if name in patterns:
        return next(filter(patterns[name].fullmatch, names_in(path)), None)
    if name == FX_GRAPHS:
        for shard in filter(layout.SHARD.fullmatch, names_in(path)):
            for key in names_in(os.path.join(path, shard)):
                if layout.is_fx_key(shard, key):
                    return os.path.join(shard, key)
    if layout.SHARD.fullmatch(name):
        return next((n for n in names_in(path) if layout.split_generated(name, n)), None)
    return None
