"""The names that Triton writes, and the order in which it writes them."""

import re
from collections.abc import Collection, Iterable

from cachedoctor.hook.cachedoctor_hook import IR
from cachedoctor.kinds.triton.manifest import BLANK, is_manifest, suffix_of
from cachedoctor.model.conventions import Conventions

GPU_BINARIES = (".cubin", ".hsaco")
# In the order that Triton writes them.
STAGES = (*IR, ".hsaco_path", *GPU_BINARIES, ".so", ".json")
_COMMON_STAGES = (".source", ".ttir", ".ttgir", ".llir", ".json")
_OWN_STAGES = {
    "hip": (".amdgcn", ".hsaco_path", ".hsaco"),
    "cpu": (".ttcir", ".tttcir", ".asm", ".so"),
    "cuda": (".ptx", ".cubin"),
}
# What Triton puts in a key directory: a stage, or a helper library on Windows.
WRITTEN = (*STAGES, ".pyd")
_PID = r"tmp\.pid_[0-9]+_[0-9a-z-]+"
# The second is the hook's, triton-windows' and that of Inductor's bundler.
_TEMPORARY_FOLDER = re.compile(_PID + r"|tmp\.[0-9a-f]{8}([0-9a-f-]{28})?")
_TEMPORARY_FILE = re.compile(rf"(.+)\.{_PID}|tmp\.[0-9a-f]{{8}}", re.S)


def stages_of(backend: str | None, present: Collection[str]) -> tuple[str, ...]:
    """The suffixes that a back end writes. Without metadata, those that are `present` name it."""
    if backend is None:
        matches = {name: len(set(own).intersection(present)) for name, own in _OWN_STAGES.items()}
        backend = max(("cuda", "hip"), key=matches.__getitem__)
        backend = "cpu" if ".ttcir" in present else backend
    return _COMMON_STAGES + _OWN_STAGES.get(backend, ())


def is_temporary_folder(name: str) -> bool:
    return _TEMPORARY_FOLDER.fullmatch(name) is not None


def is_temporary_file(name: str) -> bool:
    match = _TEMPORARY_FILE.fullmatch(name)
    return match is not None and (match[1] is None or match[1].endswith(WRITTEN))


class EntryConventions(Conventions):
    name = "triton"

    def placeholder(self, name: str) -> bytes | None:
        return BLANK if is_manifest(name) else None

    def in_writing_order(self, names: Iterable[str]) -> list[str]:
        """Removing in this order too, a half-removed entry keeps its metadata and its proof."""

        def place(name: str) -> tuple[bool, int, str]:
            suffix = suffix_of(name)
            return is_manifest(name), STAGES.index(suffix) if suffix in STAGES else 0, name

        return sorted(names, key=place)

    def is_temporary(self, name: str) -> bool:
        return is_temporary_file(name)


ENTRY = EntryConventions()
