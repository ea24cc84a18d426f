"""A Triton cache that holds the runtime cache of a function which torch has precompiled.

torch marks such a root, and from then on raises unless each file of its bundle is there, byte for
byte. Without the mark it puts back whole entries, but still raises at a part of one. So the mark
goes before any entry does, and no entry there is slimmed, shortened or left without its IR.
"""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from cachedoctor.core.entry import Artifact, single_file
from cachedoctor.core.finding import Finding
from cachedoctor.core.root import Root, Shape
from cachedoctor.kinds.triton.fixes import DropIr, Quarantine, Shorten
from cachedoctor.system.folders import Listing, list_folder

if TYPE_CHECKING:
    from cachedoctor.core.plan import Repair

MARK = ".runtime_cache_bundle"
FORMER_MARK = MARK + ".former"
"""What we make of the mark. torch passes over any name that begins as that does."""
CATEGORY = "mark"


def _top(root: Root) -> str:
    return os.path.dirname(root.path) if root.evidence.shape is Shape.ENTRY else root.path


def is_marked(root: Root) -> bool:
    return os.path.lexists(os.path.join(_top(root), MARK))


def holds_bundle(root: Root) -> bool:
    return is_marked(root) or os.path.lexists(os.path.join(_top(root), FORMER_MARK))


def claim(listing: Listing) -> list[Artifact]:
    names = [name for name in (MARK, FORMER_MARK) if name in listing.files]
    marks = (single_file(listing, name, CATEGORY, "torch marks a cache so") for name in names)
    return [each._replace(kept_because="it tells that torch checks this cache") for each in marks]


def whole_or_gone(found: list[Finding], stem: str) -> list[Finding]:
    """A kernel's findings, with fixes that leave no part of it."""
    for fault in found:
        if isinstance(fault.fix, DropIr) or fault.rule == "member-missing":
            return [replace(fault, severity="error", fix=Quarantine(stem))]
    return [replace(each, fix=None) if isinstance(each.fix, Shorten) else each for each in found]


def plan_unmarking(root: Root) -> Repair | None:
    from cachedoctor.core.plan import repair_of_files

    if root.evidence.shape is Shape.ENTRY or not is_marked(root):
        return None
    repair = repair_of_files(list_folder(root.path), [MARK, FORMER_MARK])
    repair.links.append((MARK, FORMER_MARK))
    repair.removals.append(MARK)
    return repair
