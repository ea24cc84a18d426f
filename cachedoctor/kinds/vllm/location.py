"""Where vLLM keeps its cache, and whether a server is using a model's folder."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cachedoctor.core.entry import WRITER_LIFETIME, Artifact
from cachedoctor.kinds.vllm.layout import MODELS, cache_of
from cachedoctor.system import paths
from cachedoctor.system.processes import RunningJob
from cachedoctor.system.settings import (
    ConfiguredPath,
    JobSettings,
    from_variable,
    user_cache_folder,
)

if TYPE_CHECKING:
    pass


def configured_root(environment: Mapping[str, str] = os.environ, cwd: str = "") -> ConfiguredPath:
    value = environment.get("VLLM_CACHE_ROOT", "")
    expanded = {"VLLM_CACHE_ROOT": os.path.expanduser(value)}
    if chosen := from_variable("VLLM_CACHE_ROOT", MODELS, environment=expanded, cwd=cwd):
        return chosen
    return ConfiguredPath(
        os.path.join(user_cache_folder(environment), "vllm", MODELS), "vLLM's default"
    )


def home(model: str | None) -> JobSettings | None:
    """Only the job's own configuration leads to a model's folder outside vLLM's cache."""
    cache = configured_root().path if model is None else cache_of(model)
    parent, name = os.path.split(cache)
    return JobSettings([cache], {"VLLM_CACHE_ROOT": parent}) if name == MODELS else None


def running_job(path: str, artifacts: Sequence[Artifact]) -> "RunningJob | None":
    """A server opens artifacts only while it starts, and nothing tells which model it wants."""
    from cachedoctor.system import processes

    def root_of(process: processes.Process) -> str:
        is_vllm = any("/vllm/" in file for file in process.mapped_files)
        if not is_vllm or time.time() - process.started > WRITER_LIFETIME:
            return ""
        # vLLM's workers set their title, which wipes the environment that we can read.
        is_known = "PATH" in process.environment and MODELS in path.split(os.sep)
        models = paths.real(configured_root(process.environment, process.folder).path)
        return path if not is_known or paths.is_within(paths.real(path), models) else ""

    libraries = [artifact.path for artifact in artifacts if artifact.path.endswith(".so")]
    return processes.job_using(path, "libtorch", root_of, libraries)
