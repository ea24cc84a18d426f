"""`run` and `env`: start a job with the hook, and tell whether it had to compile."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cachedoctor.system import job
from cachedoctor.system.hook_settings import hook_variables, with_records
from cachedoctor.system.limits import Target

if TYPE_CHECKING:
    from cachedoctor.misses.report import MissReport


@dataclass(frozen=True)
class JobResult:
    """The result of `run`."""

    status: int
    compiled: list[str] = field(default_factory=list)
    """What the job compiled, if it was expected to hit."""
    reasons: MissReport | None = None
    """The reasons for those compiles, as `why` gives them."""

    def exit_code(self) -> int:
        return self.status or int(bool(self.compiled))


def run(
    command: job.Command,
    *,
    expect_hits: bool = False,
    record: bool = False,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
) -> JobResult:
    """Run a job under the hook and wait for it. One string is split as a shell would split it."""
    words = job.split_command(command)
    variables = env(record=record, target=target, max_name=max_name, max_path=max_path)
    if not expect_hits:
        return JobResult(job.wait_for(words, variables))
    # Every job waits for `run` to start, and only this needs to know the kinds of cache.
    from cachedoctor.misses.watch import watch

    reasons = watch(words, variables, must_see=True)
    return JobResult(reasons.status, reasons.compiled, reasons)


def env(
    *,
    record: bool = False,
    target: str | None = None,
    max_name: int | None = None,
    max_path: int | None = None,
) -> dict[str, str]:
    """Return the variables to add to a job's environment."""
    variables = hook_variables(Target(target, max_name, max_path))
    return with_records(variables) if record else variables
