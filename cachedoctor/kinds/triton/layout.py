"""The names that Triton writes, the order in which it writes them, and how its versions differ."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from cachedoctor.core.write_protocol import WriteProtocol
from cachedoctor.hook.cachedoctor_hook import BACKENDS, COMMON_IR, GROUP, IR
from cachedoctor.kinds.triton.manifest import BLANK, is_manifest, suffix_of
from cachedoctor.system.interpreter import release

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
STEM_LIMIT = 150
# The manifest has the longest name in an entry.
MANIFEST_EXTRA = len(GROUP + ".json")
_PID_DIGITS = 7


def stages_of(backend: str | None, present: Collection[str]) -> tuple[str, ...]:
    """Return the suffixes that a back end writes.

    Without metadata, the suffixes that are `present` name the back end.
    """
    by_backend = {name: (*row.ir, *row.binaries) for name, row in BACKENDS.items()}
    if backend is None:
        # A project may have files called `.asm` and `.so` too.
        likely = ["cpu"] if ".ttcir" in present else [name for name in by_backend if name != "cpu"]
        backend = max(likely, key=lambda name: len(set(by_backend[name]).intersection(present)))
    return (*COMMON_IR, *by_backend.get(backend, ()), ".json")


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
        """Sort names as Triton writes them, with the manifest last.

        Removing in this order too, a half-removed entry keeps its metadata and its proof.
        """

        def rank(name: str) -> tuple[bool, int, str]:
            suffix = suffix_of(name)
            return is_manifest(name), STAGES.index(suffix) if suffix in STAGES else 0, name

        return sorted(names, key=rank)

    def is_temporary(self, name: str) -> bool:
        return is_temporary_file(name)


KEY_DIRECTORY = KeyDirectoryProtocol()


class Scheme(NamedTuple):
    versions: str
    first: tuple[int, ...]
    key_length: int
    key: re.Pattern[str]
    temporary_name: int = 0
    """How much longer a file's name is while Triton writes it."""
    temporary_path: int = 46 + _PID_DIGITS
    """How much longer a file's path is while Triton writes it."""
    truncates: bool = True
    """Whether a kernel's name is cut to `STEM_LIMIT` in file names."""
    list_manifests: bool = False
    """Whether a manifest lists bare names, so that no file can be renamed or left out."""
    describes_itself: bool = True
    """Whether the metadata holds the key's hash and the target."""
    dumps_anywhere: bool = True
    """Whether TRITON_DUMP_DIR can put its dumps in any folder, a cache included."""

    def stem(self, kernel_name: str) -> str:
        return kernel_name[:STEM_LIMIT] if self.truncates else kernel_name


V2 = Scheme(
    "2.x",
    (),
    32,
    re.compile("[0-9a-fA-F]{32}"),
    temporary_name=17 + _PID_DIGITS,
    temporary_path=17 + _PID_DIGITS,
    truncates=False,
    list_manifests=True,
    describes_itself=False,
    dumps_anywhere=False,
)
V30 = Scheme(
    "3.0-3.1",
    (3,),
    64,
    re.compile("[0-9a-fA-F]{64}"),
    temporary_name=46 + _PID_DIGITS,
    truncates=False,
    dumps_anywhere=False,
)
V32 = Scheme("3.2", (3, 2), 43, re.compile("[A-Za-z0-9_-]{43}"))
V33 = Scheme("3.3+", (3, 3), 52, re.compile("[A-Za-z2-7]{52}"))
SCHEMES = (V2, V30, V32, V33)
_BY_KEY_LENGTH = {scheme.key_length: scheme for scheme in SCHEMES}


def scheme_of_key(name: str) -> Scheme | None:
    scheme = _BY_KEY_LENGTH.get(len(name))
    return scheme if scheme and scheme.key.fullmatch(name) else None


def scheme_of_version(version: str) -> Scheme:
    return next(scheme for scheme in reversed(SCHEMES) if release(version) >= scheme.first)


def stored_version(version: str) -> str:
    """Strip a version of the name of its build, which entries do not tell. A range stays one."""
    is_range = version in (scheme.versions for scheme in SCHEMES)
    return version if is_range else ".".join(map(str, release(version))) or "unknown"


def same_triton(entry_version: str, installed: str) -> bool:
    """Tell whether an entry's version, exact or a scheme's range, allows the installed one."""
    if entry_version in (scheme.versions for scheme in SCHEMES):
        return scheme_of_version(installed).versions == entry_version
    return release(entry_version) == release(installed)
