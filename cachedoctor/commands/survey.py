"""One pass over the caches that counts, judges and, for `fix`, plans."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cachedoctor.cache import tunableop
from cachedoctor.cache.roots import Root, Tree
from cachedoctor.checks import artifacts
from cachedoctor.checks import tunableop as tunableop_checks
from cachedoctor.checks.entries import check_entry, rival_keys
from cachedoctor.commands.arguments import StrPath, roots_of
from cachedoctor.commands.results import RootSummary
from cachedoctor.host import files, hook_settings, paths
from cachedoctor.host.interpreter import Interpreter
from cachedoctor.host.limits import Target
from cachedoctor.host.parallel import Pool
from cachedoctor.kinds.inductor import unwritten
from cachedoctor.kinds.triton.entry import read_entry
from cachedoctor.kinds.triton.layout import uses_extended_paths
from cachedoctor.model import rules
from cachedoctor.model.finding import Context, Finding, finding, guarded
from cachedoctor.repair import artifacts as artifact_repairs
from cachedoctor.repair.entries import plan_entry
from cachedoctor.repair.plan import Repair


class Policy:
    """The choices that `scan`, `fix`, `migrate` and `preflight` share."""

    def __init__(
        self,
        target: Target,
        pool: Pool,
        deep: bool = False,
        select: Iterable[str] = (),
        ignore: Iterable[str] = (),
        python: StrPath | None = None,
    ) -> None:
        self.target, self.pool, self.deep = target, pool, deep
        self.rules = (rules.resolve(select) or rules.RULES.keys()) - rules.resolve(ignore)
        self.all_rules = len(self.rules) == len(rules.RULES)
        self.interpreter = Interpreter(python)

    def context(self, folder: str) -> Context:
        on, remote = hook_settings.hook_is_on(), hook_settings.remote_manager_is_on()
        return Context(self.target.limits(folder), self.deep, on, remote)

    def chosen(self, found: Iterable[Finding]) -> list[Finding]:
        return [finding for finding in found if finding.rule in self.rules]


class _Part(NamedTuple):
    """What a worker returns for one folder."""

    files: int = 0
    size: int = 0
    findings: Iterable[Finding] = ()
    repairs: Iterable[Repair] = ()
    stems: tuple[str, ...] = ()
    wanted: dict[str, str] | None = None
    extended: bool = False


@dataclass
class Survey:
    summaries: list[RootSummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    repairs: dict[str, list[Repair]] = field(default_factory=dict)
    """By the path of their root."""


def in_order(found: Iterable[Finding]) -> list[Finding]:
    return sorted(
        found, key=lambda f: (rules.SEVERITIES.index(f.severity), f.rule, f.path, f.line or 0)
    )


def problems_of(trees: Iterable[Tree]) -> list[Finding]:
    """What discovery could not look into."""
    roots = [root for tree in trees for root in (*tree.roots, tree.outside)]
    return [finding("unreadable", path, f"{why}.") for root in roots for path, why in root.problems]


def survey(trees: list[Tree], policy: Policy, plan: bool = False) -> Survey:
    result = Survey(findings=problems_of(trees))
    stems: set[str] = set()
    waiting = []
    for root in roots_of(trees):
        summary = RootSummary(paths.plain(root.path), root.kind, found_by=root.found_by)
        context = policy.context(root.folder)
        repairs = result.repairs[root.path] = []
        wanted: dict[str, str] = {}
        limits = context.limits
        for part in _parts(root, context, policy, plan):
            summary.kernels += len(part.stems)
            summary.files += part.files
            summary.bytes += part.size
            result.findings += part.findings
            repairs += part.repairs
            stems.update(part.stems)
            wanted.update(part.wanted or ())
            limits = limits.extended() if part.extended else limits
        result.summaries.append(summary)
        if wanted and not context.hook_on:
            waiting.append((root, wanted, limits))
    # The Triton root may be another of the roots, so this waits until all are read.
    for root, wanted, limits in waiting:
        result.findings += unwritten.check(root, roots_of(trees), wanted, stems, limits)
    result.findings = in_order(policy.chosen(result.findings))
    return result


def _parts(root: Root, context: Context, policy: Policy, plan: bool) -> Iterator[_Part]:
    rivals = rival_keys(root.entries, context.limits)

    def entry_part(path: str) -> _Part:
        entry = read_entry(path)
        found = check_entry(root, entry, context, rivals.get(path, ""))
        repairs = plan_entry(root, entry, policy.chosen(found), context) if plan and found else ()
        stems = tuple([kernel.stem for kernel in entry.compiled])
        extended = context.limits.windows and any(map(uses_extended_paths, entry.kernels))
        return _Part(
            len(entry.listing.files), entry.listing.size, found, repairs, stems, None, extended
        )

    def folder_part(path: str) -> _Part:
        listing = files.list_folder(path)
        found, wanted = artifacts.check_folder(root, listing, context)
        repairs = artifact_repairs.plan_files(root, listing, policy.chosen(found)) if plan else ()
        return _Part(len(listing.files), listing.size, found, repairs, wanted=wanted)

    def temporary_part(path: str) -> _Part:
        found = policy.chosen(artifacts.check_temporary_folder(path, context))
        doomed = [finding for finding in found if plan and finding.fix]
        repairs = artifact_repairs.plan_folder_removal(path, doomed[0]) if doomed else ()
        return _Part(findings=found, repairs=repairs)

    def file_part(path: str) -> _Part:
        status = os.lstat(path)
        results = tunableop.parse(files.read(path, tunableop.MAX_SIZE))
        found = policy.chosen(tunableop_checks.check_rows(path, results))
        mend = plan and any(finding.fixable for finding in found)
        if results.validators and "tunableop-mismatch" in policy.rules:
            found += tunableop_checks.check_fit(path, results, policy.interpreter.torch)
        repairs = [artifact_repairs.plan_tunableop(path, results, status)] if mend else ()
        return _Part(1, status.st_size, found, repairs)

    for read, places in (
        (entry_part, root.entries),
        (folder_part, root.folders),
        (temporary_part, root.temporaries),
        (file_part, [root.path] if root.kind == "tunableop" else []),
    ):
        for part in policy.pool.map("Scanning", guarded(read), places):
            if part is not None:
                yield _Part(findings=[part]) if isinstance(part, Finding) else part
