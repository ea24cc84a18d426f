"""Where Triton keeps its cache."""

import os
import re
from collections.abc import Mapping

from cachedoctor.core.engines import SGLANG, VLLM, InEngine
from cachedoctor.core.location import CacheLocation, JobSettings
from cachedoctor.kinds.inductor.location import LOCATION as INDUCTOR
from cachedoctor.kinds.triton.layout import scheme_of_key
from cachedoctor.recorder import TRITON_DEFAULT
from cachedoctor.system import paths
from cachedoctor.system.settings import ConfiguredPath, from_variable, home_folder

VARIABLE = "TRITON_CACHE_DIR"


class _TritonLocation(CacheLocation):
    other_variables = ("TRITON_HOME",)
    caching_off = ("TRITON_ALWAYS_COMPILE",)
    is_pruned_unnamed = True
    path_pattern = (
        r"[/\\]\.triton\b|triton[_-]?cache|__grp__|tmp\.pid_|[/\\][A-Z2-7]{52}([/\\]|$)"
        r"|[/\\]triton[/\\]([0-9]+([/\\]|$)|[0-9a-f]{32})"
        r"|[/\\]([\w-]{43}|[0-9a-f]{64}|[0-9a-f]{32})[/\\]"
        r"(triton_|__triton_|cuda_utils|hip_utils|\w+\.(cubin|hsaco|ptx|llir|ttg?ir|source|amdgcn))"
    )

    def configured(
        self, environment: Mapping[str, str] = os.environ, cwd: str = ""
    ) -> ConfiguredPath:
        below_home = (".triton", "cache")
        return (
            from_variable(VARIABLE, environment=environment, cwd=cwd)
            or from_variable("TRITON_HOME", *below_home, environment=environment, cwd=cwd)
            or ConfiguredPath(
                os.path.join(home_folder(environment), *below_home), "Triton's default"
            )
        )

    def settings_for(self, path: str | None = None) -> JobSettings:
        configured = self.configured()
        if path or configured.found_by == VARIABLE:
            return JobSettings([path or configured.path], {VARIABLE: path or configured.path})
        # TRITON_CACHE_DIR would take Inductor's kernels too. TRITON_HOME came with Triton 3.2.
        home = paths.ancestors(configured.path)[1]
        return JobSettings(
            [configured.path], {"TRITON_HOME": home, TRITON_DEFAULT: configured.path}
        )

    def pulled_here(self, pushed_from: str) -> str:
        """Return the folder on this host for entries that were pushed from `pushed_from`.

        Unless TRITON_CACHE_DIR is set, Inductor keeps its kernels in its own root.
        """
        configured = self.configured()
        in_inductor = re.search(r"(^|/)(triton/[0-9]+)$", pushed_from)
        if in_inductor and configured.found_by != VARIABLE:
            return paths.join(INDUCTOR.configured().path, in_inductor[2])
        return configured.path

    def root_in_log(self, path: str) -> str | None:
        parts = path.split(os.sep)
        keys = [index for index, part in enumerate(parts) if scheme_of_key(part)]
        return os.sep.join(parts[: keys[-1]]) if keys else None


LOCATION = _TritonLocation(
    "Triton",
    VARIABLE,
    library="libtriton",
    in_engines=[InEngine(SGLANG, "triton"), InEngine(VLLM, "rocm_segmented_attention/triton")],
)
