"""Diagnose, repair, move and verify torch.compile and Triton caches."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# The public names, by module. Each is imported on first use, so that a command loads only its own.
_EXPORTS = {
    "bisection.bisect": ["bisect"],
    "bisection.report": ["Bisection"],
    "core.requirements": ["Fingerprint"],
    "core.results": ["Report", "Verification"],
    "errors": ["CacheDoctorError"],
    "jobs.attempts": ["JobResult"],
    "jobs.run": ["env", "run"],
    "launch.verify": ["verify"],
    "logs.explain": ["Explanation", "explain"],
    "misses.report": ["MissReport"],
    "misses.why": ["why"],
    "readiness.preflight": ["preflight"],
    "repair.fix": ["fix"],
    "repair.undo": ["History", "history", "undo"],
    "scanning.scan": ["scan"],
    "space.listing": ["KernelList", "list_kernels"],
    "space.prune": ["prune"],
    "store.compact": ["compact"],
    "store.host": ["fingerprint"],
    "store.listing": ["StoreList", "list_store"],
    "store.pull": ["pull"],
    "store.push": ["push"],
    "system.hook_settings": ["enable_hook"],
    "transfer.migrate": ["migrate"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Type checkers cannot read the table.
if TYPE_CHECKING:
    from cachedoctor.bisection.bisect import bisect as bisect
    from cachedoctor.bisection.report import Bisection as Bisection
    from cachedoctor.core.requirements import Fingerprint as Fingerprint
    from cachedoctor.core.results import Report as Report
    from cachedoctor.core.results import Verification as Verification
    from cachedoctor.errors import CacheDoctorError as CacheDoctorError
    from cachedoctor.jobs.attempts import JobResult as JobResult
    from cachedoctor.jobs.run import env as env
    from cachedoctor.jobs.run import run as run
    from cachedoctor.launch.verify import verify as verify
    from cachedoctor.logs.explain import Explanation as Explanation
    from cachedoctor.logs.explain import explain as explain
    from cachedoctor.misses.report import MissReport as MissReport
    from cachedoctor.misses.why import why as why
    from cachedoctor.readiness.preflight import preflight as preflight
    from cachedoctor.repair.fix import fix as fix
    from cachedoctor.repair.undo import History as History
    from cachedoctor.repair.undo import history as history
    from cachedoctor.repair.undo import undo as undo
    from cachedoctor.scanning.scan import scan as scan
    from cachedoctor.space.listing import KernelList as KernelList
    from cachedoctor.space.listing import list_kernels as list_kernels
    from cachedoctor.space.prune import prune as prune
    from cachedoctor.store.compact import compact as compact
    from cachedoctor.store.host import fingerprint as fingerprint
    from cachedoctor.store.listing import StoreList as StoreList
    from cachedoctor.store.listing import list_store as list_store
    from cachedoctor.store.pull import pull as pull
    from cachedoctor.store.push import push as push
    from cachedoctor.system.hook_settings import enable_hook as enable_hook
    from cachedoctor.transfer.migrate import migrate as migrate
