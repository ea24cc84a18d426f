"""Programs that move other tools' caches into a folder of their own. No shell shows that."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from cachedoctor.system import paths
from cachedoctor.system.settings import from_variable, home_folder, user_cache_folder


class Engine(NamedTuple):
    name: str
    variable: str
    default: str
    """Its folder below the home folder, or with `follows_xdg`, below the user's cache folder."""
    follows_xdg: bool = False

    @property
    def found_by(self) -> str:
        return f"{self.name}'s folder"

    def folder(self, environment: Mapping[str, str]) -> str:
        expanded = {self.variable: os.path.expanduser(environment.get(self.variable, ""))}
        if chosen := from_variable(self.variable, environment=expanded):
            return chosen.path
        base = user_cache_folder(environment) if self.follows_xdg else home_folder(environment)
        return paths.join(base, self.default)


class InEngine(NamedTuple):
    """Where an engine keeps one cache, unless the cache's usual variable is set."""

    engine: Engine
    below: str
    own_variable: str = ""
    """The variable that takes the usual one's place, if the engine ignores that."""


SGLANG = Engine("SGLang", "SGLANG_CACHE_DIR", ".cache/sglang")
VLLM = Engine("vLLM", "VLLM_CACHE_ROOT", "vllm", follows_xdg=True)
