"""The options with which a cache is checked."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from cachedoctor.core import rules
from cachedoctor.core.finding import Finding
from cachedoctor.system import hook_settings
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.limits import Limits, Target

_NO_LIMITS = Limits(max_name=255, max_path=4095)
# Process ids mean nothing across nodes, so only age shows that a writer is dead.
WRITER_LIFETIME = 3600


class ScanOptions(NamedTuple):
    target: Target
    interpreter: Interpreter
    deep: bool
    rules: frozenset[str]
    hook_on: bool
    now: float
    limits: Limits = _NO_LIMITS
    """The limits of the root at hand, once `at` has measured them."""
    is_for_copy: bool = False
    """Whether entries are checked in order to be copied. Damage must not get a valid new name."""
    arrives_here: bool = False
    """Whether that copy goes straight to where jobs on this host will use it."""
    compares_roots: bool = False
    """Whether any kind at hand wants the summaries of the others."""
    case_collisions: Mapping[str, str] = {}
    """Each folder of that root which the target would merge into another, with that other."""

    @property
    def has_all_rules(self) -> bool:
        return len(self.rules) == len(rules.RULES)

    def at(self, folder: str) -> "ScanOptions":
        return self._replace(limits=self.target.limits(folder))

    def is_used_here(self, path: str, job_path: str) -> bool:
        """Tell whether the jobs of a root see the files that this host has outside it."""
        return self.arrives_here if self.is_for_copy else path == job_path

    def chosen(self, found: Iterable[Finding]) -> list[Finding]:
        return [finding for finding in found if finding.rule in self.rules]

    def is_abandoned(self, mtime: float) -> bool:
        return self.now - mtime > WRITER_LIFETIME


def scan_options(
    target: Target,
    interpreter: Interpreter,
    *,
    deep: bool = False,
    select: Iterable[str] = (),
    ignore: Iterable[str] = (),
) -> ScanOptions:
    chosen = (rules.resolve(select) or frozenset(rules.RULES)) - rules.resolve(ignore)
    return ScanOptions(target, interpreter, deep, chosen, hook_settings.hook_is_on(), time.time())
