"""vLLM's own files as a `Kind`. The Inductor and Triton roots among them are of those kinds."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.host import files, paths
from cachedoctor.host.folders import Listing, Names, names_in
from cachedoctor.host.settings import Location, from_variable
from cachedoctor.kinds.vllm import handles
from cachedoctor.kinds.vllm.handles import HANDLES
from cachedoctor.model.artifact import Artifact, Role, single_file, temporary_file
from cachedoctor.model.finding import Finding, Rewrite, damaged, finding
from cachedoctor.model.kind import Kind
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.root import Claim, Contents, Evidence, PathMapping, Root, Site

if TYPE_CHECKING:
    from cachedoctor.model.copy_plan import CopyPlan
    from cachedoctor.model.plan import Content

_RANK = r"[/\\]rank_[0-9]+_[0-9]+"
_MODEL_FOLDER = re.compile(rf".*[/\\]torch_aot_compile[/\\][0-9a-f]{{64}}{_RANK}", re.S)
_GRAPH_FOLDER = re.compile(rf".*[/\\][0-9a-f]{{10}}{_RANK}[/\\][^/\\]+", re.S)
_ARTIFACT = re.compile(r"artifact_(shape_\w+|compile_range_[0-9]+_[0-9]+)_subgraph_[0-9]+")
_TEMPORARY = re.compile(r"model\.[0-9]+\.tmp")
_MODEL = "model"
_NOTES = ("cache_key_factors.json", "computation_graph.py", "transformed_code.py")
_SEALED = "sealed"
_AS_A_WHOLE = "vLLM fails when a part of a model's cache is missing"


class Vllm(Kind):
    name = "vllm"

    def default_roots(self) -> list[Location]:
        default = os.path.expanduser(os.path.join("~", ".cache", "vllm", "torch_compile_cache"))
        chosen = from_variable("VLLM_CACHE_ROOT", "torch_compile_cache")
        return [chosen or Location(default, "vLLM's default")]

    def find_root(self, folder: Names, site: Site) -> Evidence | None:
        if HANDLES in folder.others:
            return Evidence(f"it holds {HANDLES}")
        if "rank_" not in folder.path:
            return None
        if _MODEL_FOLDER.fullmatch(folder.path) and folder.others:
            return Evidence("it is where vLLM saves a compiled model")
        if _GRAPH_FOLDER.fullmatch(folder.path) and not set(_NOTES).isdisjoint(folder.others):
            return Evidence("it is where vLLM saves a model's graphs")
        return None

    def claim(self, root: Root, listing: Listing) -> Claim:
        holds_model = _MODEL_FOLDER.fullmatch(listing.path) is not None
        artifacts = []
        for name in sorted(listing.files):
            if holds_model and _TEMPORARY.fullmatch(name):
                artifacts.append(temporary_file(listing, name))
            elif category := _category_of(name, holds_model=holds_model):
                evidence = "it has the name and the place that vLLM gives"
                artifact = single_file(listing, name, category, evidence)
                artifacts.append(artifact._replace(kept_because=_AS_A_WHOLE))
        return Claim(artifacts)

    def check_artifact(
        self, contents: Contents, artifact: Artifact, options: ScanOptions
    ) -> Iterator[Finding]:
        if artifact.id != HANDLES:
            return
        listing = contents.listing
        try:
            table = handles.parse(listing.read(HANDLES, files.MAX_JSON))
        except ValueError as error:
            yield damaged("source-corrupt", listing, HANDLES, str(error))
            return
        if moved := handles.relocate(table, listing.path, contents.job_folder)[1]:
            # vLLM 0.11 opens this kind by its path. Later versions use the name alone.
            is_opened = any(split_path(old)[1].startswith("artifact_shape_") for old in moved)
            old_folder = handles.old_folder(moved[0], listing.path)
            yield finding(
                "handle-stale",
                artifact.path,
                f"Written under {old_folder}.",
                fix=Rewrite(HANDLES),
                severity="error" if is_opened else None,
                old_root=old_folder,
            )

    def pin(self, root: Root, artifact: Artifact) -> str | None:
        if artifact.role is Role.GRAPH and _has_handles_for(root.path):
            return "vLLM's handle file names these graphs, and vLLM fails without them"
        return None

    def rewrite(self, contents: Contents, name: str) -> tuple[str, Content]:
        table = handles.parse(contents.listing.read(name, files.MAX_JSON))
        job_folder = paths.portable(contents.job_folder)
        return name, handles.render(handles.relocate(table, contents.listing.path, job_folder)[0])

    def plan_copy(
        self, contents: Contents, copy: PathMapping, options: ScanOptions, *, slim: bool
    ) -> CopyPlan:
        plan = super().plan_copy(contents, copy, options, slim=slim)
        for artifact in contents.artifacts:
            if artifact.category == _SEALED and _mentions(artifact.path, paths.plain(copy.source)):
                message = "It names the old root, and its checksum forbids rewriting it."
                plan.findings.append(finding("graph-stale", copy.apply(artifact.path), message))
        return plan


def _category_of(name: str, *, holds_model: bool) -> str | None:
    if holds_model:
        return _SEALED if name == _MODEL else None
    if name == HANDLES:
        return "handles"
    if _ARTIFACT.fullmatch(name):
        return _SEALED
    return "other" if name in _NOTES else None


def _has_handles_for(root: str) -> bool:
    """Whether an Inductor root is an unpacked artifact, or is shared by a rank's handle files."""
    parent, name = os.path.split(root)
    if _ARTIFACT.fullmatch(name):
        return os.path.lexists(os.path.join(parent, HANDLES))
    if name != handles.INDUCTOR_FOLDER:
        return False
    beside = ["", *names_in(parent)]
    return any(os.path.lexists(os.path.join(parent, folder, HANDLES)) for folder in beside)


def _mentions(path: str, folder: str) -> bool:
    needle, tail = os.fsencode(folder + os.sep), b""
    for chunk in files.chunks(path):
        if needle in tail + chunk:
            return True
        tail = chunk[-len(needle) :]
    return False


KIND = Vllm()
