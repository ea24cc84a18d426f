"""Where vLLM keeps its cache, and whether a server is using a model's folder."""

import os
import re
import time
from collections.abc import Mapping, Sequence

from cachedoctor.core.location import CacheLocation, JobSettings
from cachedoctor.core.options import WRITER_LIFETIME
from cachedoctor.kinds.vllm.layout import MODELS, cache_of
from cachedoctor.system import paths, processes
from cachedoctor.system.processes import Process, RunningJob
from cachedoctor.system.settings import ConfiguredPath, from_variable, user_cache_folder


class _VllmLocation(CacheLocation):
    """A root is one model's folder, inside the cache that the variable leads to."""

    caching_off = ("VLLM_DISABLE_COMPILE_CACHE",)
    is_pruned_unnamed = True
    path_pattern = rf"{MODELS}|\.cache/vllm"

    def configured(
        self, environment: Mapping[str, str] = os.environ, cwd: str = ""
    ) -> ConfiguredPath:
        expanded = {self.variable: os.path.expanduser(environment.get(self.variable, ""))}
        default = os.path.join(user_cache_folder(environment), "vllm", MODELS)
        chosen = from_variable(self.variable, MODELS, environment=expanded, cwd=cwd)
        return chosen or ConfiguredPath(default, "vLLM's default")

    def settings_for(self, path: str | None = None) -> JobSettings | None:
        """Only the job's own configuration leads to a model's folder outside vLLM's cache."""
        return super().settings_for(path and cache_of(path))

    def folder_for_jobs(self, path: str) -> str:
        parent, name = os.path.split(cache_of(path))
        return parent if name == MODELS else path

    def running_job(self, path: str, libraries: Sequence[str] = ()) -> RunningJob | None:
        """A server opens artifacts only while it starts, and nothing tells which model it wants."""

        def root_used_by(process: Process) -> str:
            is_vllm = any("/vllm/" in file for file in process.mapped_files)
            if not is_vllm or time.time() - process.started > WRITER_LIFETIME:
                return ""
            # vLLM's workers set their title, which wipes the environment that we can read.
            is_known = "PATH" in process.environment and MODELS in path.split(os.sep)
            models = paths.real(self.root_used_by(process))
            return path if not is_known or paths.is_within(paths.real(path), models) else ""

        return processes.job_using(path, self.library, root_used_by, libraries)

    def root_in_log(self, path: str) -> str | None:
        rank = re.search(r"[/\\]rank_[0-9]+_[0-9]+[/\\]", path)
        return path[: rank.start()] if rank else None

    def is_named_in(self, path: str) -> bool:
        return not {"vllm", MODELS}.isdisjoint(path.split("/"))


LOCATION = _VllmLocation("vLLM", "VLLM_CACHE_ROOT", below=MODELS)
