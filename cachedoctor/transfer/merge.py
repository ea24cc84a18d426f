"""What a copy may still bring to a destination that already holds something."""

import os

from cachedoctor.core.copy_plan import CopyPlan, PlannedFile
from cachedoctor.core.finding import finding
from cachedoctor.core.plan import chunks_of
from cachedoctor.repair.journal import digest_of
from cachedoctor.system import files
from cachedoctor.system.limits import Limits


def drop_taken_names(plan: CopyPlan, present: dict[str, str], limits: Limits) -> None:
    """`present` maps each name that is taken to the file that stays."""
    staying = {limits.fold(name): path for name, path in present.items()}
    taken = [f for f in plan.files if f.kernel is None and limits.fold(f.name) in staying]
    taken = [f for f in taken if f.name not in plan.replaced]
    for file in taken:
        kept = staying[limits.fold(file.name)]
        if not file.is_interchangeable and not _has_content(kept, plan, file):
            source = os.path.join(plan.source, file.source)
            message = f"One name, two contents. {kept} is kept."
            plan.findings.append(finding("name-collision", source, message, severity="warning"))
    plan.drop({file.name for file in taken})


def _has_content(path: str, plan: CopyPlan, file: PlannedFile) -> bool:
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    source = os.path.join(plan.source, file.source)
    content = files.chunks(source) if file.content is None else chunks_of(file.content)
    return digest_of(content) == digest_of(files.chunks(path))
