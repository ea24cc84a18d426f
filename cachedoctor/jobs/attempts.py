"""Running the job, judging its end, and running it once more."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from cachedoctor import words
from cachedoctor.jobs.care import Caretaker
from cachedoctor.jobs.helper import Outcome
from cachedoctor.jobs.stdin import StandardInput
from cachedoctor.system.foreground import Foreground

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
    signal: int | None = None
    """The signal that killed the job, or that came before it could start."""
    repaired: int = 0
    pulled: int = 0
    pushed: int = 0
    summary: str = ""
    warnings: list[str] = field(default_factory=list)

    def exit_code(self) -> int:
        return self.status or int(bool(self.compiled))


@dataclass
class Attempts:
    arguments: list[str]
    variables: dict[str, str]
    foreground: Foreground
    caretaker: Caretaker
    expects_hits: bool

    def make(self, *, retry: bool, tell: Callable[[str], None]) -> JobResult:
        """Run the job, and with `retry` once more if a repair may have helped."""
        caretaker = self.caretaker
        caretaker.before()
        stdin = StandardInput()
        if early := self.foreground.heeded():
            return JobResult(128 + early[0], signal=early[0], summary="The job was not started.")
        while True:
            result = self._once()
            if result.status == 0 or caretaker.is_terminated:
                caretaker.after_success()
                return result
            if caretaker.is_interrupted:
                return result
            outcome = caretaker.after_failure(will_retry=retry)
            verdict = _verdict(result, outcome)
            if (
                not (retry and outcome.repaired)
                or caretaker.is_terminated
                or caretaker.is_interrupted
            ):
                return replace(result, summary=verdict)
            if not stdin.rewind():
                return replace(
                    result, summary=f"{verdict} It is not run again, as its input is gone."
                )
            tell(f"{verdict} It runs once more.")
            retry = False

    def _once(self) -> JobResult:
        self.caretaker.job_begins()
        if self.expects_hits:
            # Every job waits for `run` to start, and few need this.
            from cachedoctor.misses.watch import watch

            reasons = watch(self.arguments, self.variables, must_see=True, wait_for=self._wait_for)
            return JobResult(reasons.status, reasons.compiled, reasons)
        status, code = self._wait_for(self.arguments, self.variables), self.foreground.exit_code
        return JobResult(status, signal=-code if code < 0 else None)

    def _wait_for(
        self,
        arguments: list[str],
        variables: dict[str, str],
        also: Callable[[int], None] = lambda pid: None,
    ) -> int:
        def meanwhile(pid: int) -> None:
            also(pid)
            try:
                self.caretaker.during()
            except Exception as error:
                self.caretaker.warn("bug", f"Internal error ({type(error).__name__}: {error}).")

        status = self.foreground.wait_for(arguments, variables, meanwhile)
        self.caretaker.activity.read()
        return status


def _verdict(result: JobResult, outcome: Outcome) -> str:
    failed = f"The job exited with {result.status}"
    rules = f" ({', '.join(outcome.damage)})" if outcome.damage else ""
    if outcome.repaired:
        return f"{failed}. Its cache was damaged{rules}, and is repaired."
    if outcome.damage:
        return f"{failed}. Its cache is damaged{rules}: see `{words.command('fix', '--deep')}`."
    if outcome.caches is None:
        return f"{failed}, and its cache could not be checked."
    return f"{failed}, and {'no damage was found in its' if outcome.caches else 'it has no'} cache."
