"""Programs that move other tools' caches into a folder of their own. No shell shows that."""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cachedoctor.system import paths
from cachedoctor.system.settings import (
    ConfiguredPath,
    from_variable,
    home_folder,
    user_cache_folder,
)

Base = Callable[[Mapping[str, str]], str]
"""Gives a folder, such as the home folder, of a job that has an environment."""


class Engine(NamedTuple):
    name: str
    variable: str
    default: str
    base: Base = home_folder
    """The folder that `default` lies below."""

    @property
    def found_by(self) -> str:
        return f"{self.name}'s folder"

    def chosen(self, environment: Mapping[str, str], cwd: str = "") -> ConfiguredPath | None:
        expanded = {self.variable: os.path.expanduser(environment.get(self.variable, ""))}
        return from_variable(self.variable, environment=expanded, cwd=cwd)

    def folder(self, environment: Mapping[str, str], cwd: str = "") -> str:
        chosen = self.chosen(environment, cwd)
        return chosen.path if chosen else paths.join(self.base(environment), self.default)


class InEngine(NamedTuple):
    """Where an engine keeps one cache, unless the cache's usual variable is set."""

    engine: Engine
    below: str
    own_variable: str = ""
    """The variable that takes the usual one's place, if the engine ignores that."""


SGLANG = Engine("SGLang", "SGLANG_CACHE_DIR", ".cache/sglang")
VLLM = Engine("vLLM", "VLLM_CACHE_ROOT", "vllm", user_cache_folder)
