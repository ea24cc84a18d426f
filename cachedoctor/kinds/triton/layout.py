"""The names that Triton writes, and the order in which it writes them."""

import re
from collections.abc import Collection, Iterable

from cachedoctor.core.write_protocol import WriteProtocol
from cachedoctor.hook.cachedoctor_hook import BACKENDS, COMMON_IR, IR
from cachedoctor.kinds.triton.manifest import BLANK, is_manifest, suffix_of

GPU_BINARIES = tuple(
    suffix for name, backend in BACKENDS.items() if name != "cpu" for suffix in backend.binaries
)
# In the order that Triton writes them.
STAGES = (*IR, *GPU_BINARIES, ".so", ".json")
# What Triton puts in a key directory: a stage, or a helper library on Windows.
WRITTEN = (*STAGES, ".pyd")
_PID = r"tmp\.pid_[0-9]+_[0-9a-z-]+"
# The second is the hook's, triton-windows' and that of Inductor's bundler.
_TEMPORARY_FOLDER = re.compile(_PID + r"|tmp\.[0-9a-f]{8}([0-9a-f-]{28})?")
_TEMPORARY_FILE = re.compile(rf"(.+)\.{_PID}|tmp\.[0-9a-f]{{8}}", re.S)


def stages_of(backend: str | None, present: Collection[str]) -> tuple[str, ...]:
    """The suffixes that a back end writes. Without metadata, those that are `present` name it."""
    own = {name: (*each.ir, *each.binaries) for name, each in BACKENDS.items()}
    if backend is None:
        # A project may have files called `.asm` and `.so` too.
        likely = ["cpu"] if ".ttcir" in present else [name for name in own if name != "cpu"]
        backend = max(likely, key=lambda name: len(set(own[name]).intersection(present)))
    return (*COMMON_IR, *own.get(backend, ()), ".json")


def is_temporary_folder(name: str) -> bool:
    return _TEMPORARY_FOLDER.fullmatch(name) is not None


def is_temporary_file(name: str) -> bool:
    match = _TEMPORARY_FILE.fullmatch(name)
    return match is not None and (match[1] is None or match[1].endswith(WRITTEN))


class KeyDirectoryProtocol(WriteProtocol):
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


KEY_DIRECTORY = KeyDirectoryProtocol()
