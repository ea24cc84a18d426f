"""The checks of a handle file together with all that it names."""

from dataclasses import replace
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.formats import sealed
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.host import files, paths
from cachedoctor.host.folders import Listing
from cachedoctor.kinds.inductor import graph_checks
from cachedoctor.kinds.vllm import handles, targets
from cachedoctor.kinds.vllm.handles import Handle
from cachedoctor.kinds.vllm.layout import ARTIFACT, HANDLES, MODEL
from cachedoctor.kinds.vllm.targets import Problem
from cachedoctor.model.finding import Finding, Remove, Rewrite, finding, unreadable
from cachedoctor.model.root import Root


class SetAside(NamedTuple):
    """The fix that takes a handle file and the artifact files, which are useless without it."""

    costs_a_compile: bool = True


class Judgement(NamedTuple):
    findings: list[Finding]
    obstacle: str | None = None
    """Why the handle file cannot be vouched for, though nothing is known to be damaged."""

    @property
    def is_damaged(self) -> bool:
        return any(isinstance(fault.fix, SetAside) for fault in self.findings)


def check_model(root: Root, listing: Listing, *, deep: bool) -> Finding | None:
    """vLLM compiles again if it cannot load this file, so in doubt it is left to vLLM."""
    head = listing.read_head(MODEL, 16)
    if any(files.is_remains_of(head, start) for start in sealed.FUNCTION_HEADS):
        return graph_checks.check_sealed(root, listing, MODEL, deep=deep)
    return finding("unknown-format", listing.child(MODEL), "It begins as no saved model does.")


def read_table(listing: Listing) -> handles.Table:
    return handles.parse(listing.read(HANDLES, files.MAX_JSON))


def judge_graphs(root: Root, listing: Listing, *, deep: bool) -> Judgement:
    path = listing.child(HANDLES)
    try:
        named = list(dict.fromkeys(handles.handles_in(read_table(listing))))
    except ValueError as error:
        return Judgement([finding("source-corrupt", path, f"The file {error}.", fix=SetAside())])
    faults = _check_artifact_files(root, listing, deep=deep)
    problems = {}
    for handle in named:
        fault = faults.get(handle.name)
        if handle.name not in listing.files:
            problems[handle.name] = targets.problem_of(root, listing, handle)
        elif fault and isinstance(fault.fix, Remove):
            faults[handle.name] = replace(fault, fix=SetAside())
        elif fault and fault.rule == "unreadable":
            problems[handle.name] = Problem("cannot be read", is_certain=False)
    found = list(faults.values())
    worst = sorted((not each.is_certain, name, each) for name, each in problems.items() if each)
    message = f"It names {worst[0][1]}, which {worst[0][2].words}." if worst else None
    if message and worst[0][2].is_certain:
        return Judgement([*found, finding("handle-dangling", path, message, fix=SetAside())])
    return Judgement(found + _check_paths(root, listing, named), message)


def _check_artifact_files(root: Root, listing: Listing, *, deep: bool) -> dict[str, Finding]:
    faults = {}
    for name in sorted(filter(ARTIFACT.fullmatch, listing.files)):
        try:
            fault = graph_checks.check_sealed(root, listing, name, deep=deep)
        except FileNotFoundError:
            raise
        except OSError as error:
            fault = unreadable(listing.child(name), error)
        if fault:
            faults[name] = fault
    return faults


def _check_paths(root: Root, listing: Listing, named: list[Handle]) -> list[Finding]:
    """No vLLM opens the path that it stores beside a graph's key."""
    job_folder = root.job_view.apply(listing.path)
    stored = {split_path(handle.path)[0] for handle in named if handle.is_artifact}
    old = min((each for each in stored if not paths.same_folder(each, job_folder)), default=None)
    if old is None or not handles.opens_stored_paths(listing.path):
        return []
    message, old_root = f"Written under {old}.", root.old_place(listing.path, old)
    path, fix = listing.child(HANDLES), Rewrite(HANDLES)
    return [finding("handle-stale", path, message, fix=fix, old_root=old_root)]


def describe_unfinished(folder: str, count: int) -> Finding:
    message = f"It has {words.count(count, 'artifact')} and no handle file."
    return finding("entry-partial", folder, message, fix=SetAside(costs_a_compile=False))
