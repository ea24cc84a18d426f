"""Where Inductor keeps its cache."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Mapping

from cachedoctor.core.engines import SGLANG, InEngine
from cachedoctor.core.location import CacheLocation, JobSettings
from cachedoctor.kinds.inductor.layout import HEADERS
from cachedoctor.recorder import INDUCTOR_DEFAULT
from cachedoctor.system import paths
from cachedoctor.system.processes import Process
from cachedoctor.system.settings import ConfiguredPath, temp_dir

_BELOW_A_ROOT = (
    r"[/\\]triton[/\\][0-9]+[/\\]",
    r"[/\\](fxgraph|aotautograd|locks|precompiled_headers)([/\\]|$)",
    r"[/\\][a-z2-7]{2}[/\\](c[a-z2-7]{51}|[0-9a-f]{64})\.",
)
_FOUND_BY_HEADERS = "Inductor's precompiled headers"


def _default_name(user: str) -> str:
    return "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user)


def default_root() -> str:
    import getpass

    try:
        user = getpass.getuser()
    except (KeyError, ImportError, OSError):
        user = f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"
    try:
        temporary = temp_dir()
    except FileNotFoundError:
        # It tries to write in each candidate, and every disk is full.
        temporary = os.environ.get("TMPDIR") or "/tmp"
    return os.path.join(temporary, _default_name(user))


def _user_name(uid: int) -> str:
    if sys.platform != "win32":
        import pwd

        with contextlib.suppress(KeyError):
            return pwd.getpwuid(uid).pw_name
    return f"uid_{uid}"


class _InductorLocation(CacheLocation):
    caching_off = ("TORCHINDUCTOR_FORCE_DISABLE_CACHES",)
    incidental_roots = (_FOUND_BY_HEADERS,)
    is_pruned_unnamed = True
    needs_plain_path = True
    path_pattern = (
        r"torchinductor|inductor[_-]?cache|[/\\]c[a-z2-7]{51}\."
        r"|[/\\](fxgraph|aotautograd|precompiled_headers)[/\\]"
    )

    def configured(
        self, environment: Mapping[str, str] = os.environ, cwd: str = ""
    ) -> ConfiguredPath:
        # torch shortens `..` as text, unlike the system, and keeps spaces at the ends.
        if (value := environment.get(self.variable, "")).strip():
            return ConfiguredPath(os.path.abspath(os.path.join(cwd, value)), self.variable)
        return ConfiguredPath(default_root(), "Inductor's default")

    def default_roots(self) -> list[ConfiguredPath]:
        roots, default = super().default_roots(), default_root()
        # Precompiled headers go to the default root whatever the variable says.
        headers = ConfiguredPath(os.path.join(default, HEADERS), _FOUND_BY_HEADERS)
        return roots if roots[0].path == default else [*roots, headers]

    def settings_for(self, path: str | None = None) -> JobSettings | None:
        path, default = path or self.configured().path, default_root()
        if os.path.basename(path) == HEADERS:
            return None
        variables = {self.variable: path, INDUCTOR_DEFAULT: default}
        return JobSettings([path, os.path.join(default, HEADERS)], variables)

    def root_used_by(self, process: Process) -> str:
        variables = process.environment
        if variables.get(self.variable, "").strip():
            return self.configured(variables, process.folder).path
        temporary = next(filter(None, map(variables.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
        user = next(filter(None, map(variables.get, ("LOGNAME", "USER", "LNAME", "USERNAME"))), "")
        name = _default_name(user or _user_name(process.uid))
        return os.path.join(process.folder, temporary, name)

    def root_in_log(self, path: str) -> str | None:
        found = (re.search(shape, path) for shape in _BELOW_A_ROOT)
        return next((path[: match.start()] for match in found if match), None)

    def also_to_move(self, parent: str, is_usable: Callable[[str], bool]) -> JobSettings:
        """Move the precompiled headers below `parent` too, if their folder is unusable.

        They go below the temporary folder, which may be of no use either.
        """
        headers = default_root()
        if is_usable(headers) and not paths.breaks_compiler(headers):
            return JobSettings([], {})
        return JobSettings([os.path.join(parent, os.path.basename(headers))], {"TMPDIR": parent})


LOCATION = _InductorLocation(
    "Inductor", "TORCHINDUCTOR_CACHE_DIR", in_engines=[InEngine(SGLANG, "inductor")]
)
