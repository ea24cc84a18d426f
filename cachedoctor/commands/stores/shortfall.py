"""What a push leaves behind, although it is the job's cache."""

import contextlib
import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.commands.arguments import holds_cache
from cachedoctor.commands.stores.entries import Named, Naming, Sound
from cachedoctor.commands.traces import WORK
from cachedoctor.errors import CacheDoctorError
from cachedoctor.host import paths
from cachedoctor.host.folders import names_in
from cachedoctor.model.artifact import Role
from cachedoctor.model.discovery import Tree
from cachedoctor.model.finding import Finding, finding
from cachedoctor.model.root import Reach, Root
from cachedoctor.model.rules import Severity


def findings(
    trees: list[Tree], naming: Naming, new: list[Named], sound: list[Sound]
) -> list[Finding]:
    return [*_not_pushed(naming), *_all_damaged(naming, new, sound), *_behind_links(trees)]


def _not_pushed(naming: Naming) -> Iterator[Finding]:
    """It is an error if that is the job's cache, and not what another job left beside it."""
    graphs = (each.held for each in naming.named if each.held.artifact.role is Role.GRAPH)
    served = {held.root.top for held in graphs}
    has_model = any(top.kind.is_unit for top in served)
    for (top, why), count in naming.unlabelled.items():
        is_beside = has_model if top.kind.is_unit else top in served
        message = f"Not pushed: {words.count(count, 'entry', 'entries')}."
        severity: Severity = "warning" if is_beside else "error"
        yield finding("cache-fit", top.path, message, severity=severity, cure=why)
    for root in filter(is_missed, naming.unplaced):
        message = "Not pushed: a store has no place for such a cache."
        cure = "`cachedoctor migrate` packs it into an archive."
        yield finding("cache-fit", root.path, message, severity="error", cure=cure)


def is_missed(root: Root) -> bool:
    """Headers and the like lie beside most caches, and nobody expects them in a store."""
    return root.kind.is_unit or root.named_by_user == paths.plain(root.path)


def _all_damaged(naming: Naming, new: list[Named], sound: list[Sound]) -> Iterator[Finding]:
    left = {each.held.artifact.place for each in new}
    left -= {each.named.held.artifact.place for each in sound}
    work = [each.held for each in naming.named if each.held.artifact.role in WORK]
    served = {held.root.top for held in work if held.artifact.place not in left}
    for top in dict.fromkeys(held.root.top for held in work if held.root.top not in served):
        message = "Not pushed: none of its kernels or graphs is sound."
        cure = "`cachedoctor scan --deep` names the faults."
        yield finding("cache-fit", top.path, message, severity="error", cure=cure)


def _behind_links(trees: list[Tree]) -> Iterator[Finding]:
    for tree in trees:
        for folder in (each for each in tree.folders if not each.is_leaf):
            for link in (os.path.join(folder.path, name) for name in names_in(folder.path)):
                if os.path.islink(link) and _leads_to_cache(link, folder.root, tree):
                    message = "Not pushed: it is a link, which is not followed."
                    cure = "Push a copy with no links, as `cp -aL` makes."
                    yield finding("unreadable", link, message, severity="error", cure=cure)


def _leads_to_cache(link: str, root: Root | None, tree: Tree) -> bool:
    if not os.path.isdir(link) or paths.overlap(paths.real(link), paths.real(tree.path)):
        return False
    if root:
        return root.kind.reach(root, root.parts_of(link)) is not Reach.NONE
    with contextlib.suppress(CacheDoctorError):
        return holds_cache(paths.real(link))
    return False
