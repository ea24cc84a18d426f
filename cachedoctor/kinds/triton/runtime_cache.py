"""A Triton cache that holds the runtime cache of a function which torch has precompiled.

torch marks such a root, and from then on raises unless each file of its bundle is there, byte for
byte. Without the mark it puts back whole entries, but still raises at a part of one. So the mark
goes before any entry does, and no entry there is slimmed, shortened or left without its IR.
"""

from __future__ import annotations

import os
from dataclasses import replace

from cachedoctor.core.copy_plan import DirectoryCopy
from cachedoctor.core.finding import Finding
from cachedoctor.core.model import Entry, Root, ScannedDirectory, Shape
from cachedoctor.core.plan import Repair, repair_of_files
from cachedoctor.kinds.triton.fixes import DropIr, Quarantine, Shorten
from cachedoctor.system.folders import list_folder

MARK = ".runtime_cache_bundle"
FORMER_MARK = MARK + ".former"
"""What we make of the mark. torch passes over any name that begins as that does."""
CATEGORY = "mark"


def is_marked(root: Root) -> bool:
    return os.path.lexists(os.path.join(root.cache_path, MARK))


def holds_bundle(root: Root) -> bool:
    return is_marked(root) or os.path.lexists(os.path.join(root.cache_path, FORMER_MARK))


def whole_or_gone(found: list[Finding], stem: str) -> list[Finding]:
    """A kernel's findings, with fixes that leave no part of it."""
    for fault in found:
        if isinstance(fault.fix, DropIr) or fault.rule == "member-missing":
            return [replace(fault, severity="error", fix=Quarantine(stem))]
    return [replace(each, fix=None) if isinstance(each.fix, Shorten) else each for each in found]


def plan_unmarking(root: Root) -> Repair | None:
    if root.evidence.shape is Shape.ENTRY or not is_marked(root):
        return None
    repair = repair_of_files(list_folder(root.path), [MARK, FORMER_MARK])
    repair.links.append((MARK, FORMER_MARK))
    repair.removals.append(MARK)
    return repair


def find_marks(directory: ScannedDirectory) -> list[Entry]:
    why = "it tells that torch checks this cache"
    return [
        Entry(directory, [name], CATEGORY, "torch marks a cache so", pinned_reason=why)
        for name in (MARK, FORMER_MARK)
        if name in directory.listing.files
    ]


def unmark_copy(plan: DirectoryCopy) -> None:
    """Give a copy the former mark in place of either, since it may lack entries."""
    del plan.entries[1:]
    for copy in plan.entries:
        copy.files = [file._replace(name=FORMER_MARK) for file in copy.files]
        copy.entry.is_interchangeable = True
