"""A Triton cache manager under which a kernel name of any length compiles.

    TRITON_CACHE_MANAGER=cachedoctor_hook:CacheManager

This file runs inside the job. Its folder holds only our own names, so that putting it on PYTHONPATH
shadows nothing. It needs only the standard library until Triton asks for the class.
"""

from __future__ import annotations

import base64
import contextlib
import errno
import functools
import importlib
import json
import os
import re
import stat
import struct
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

GROUP = "__grp__"
AUTOTUNE = ".autotune.json"
LIBRARIES = (".so", ".pyd")
MAX_NAME_VARIABLE = "CACHEDOCTOR_MAX_NAME"
MAX_PATH_VARIABLE = "CACHEDOCTOR_MAX_PATH"


class Backend(NamedTuple):
    ir: tuple[str, ...]
    """Its own stages that no launch reads."""
    binaries: tuple[str, ...]
    """The first of these that an entry has is the one that is loaded."""


# By the name in an entry's target.
BACKENDS = {
    "cuda": Backend((".ptx",), (".cubin",)),
    "hip": Backend((".amdgcn",), (".hsaco",)),
    "xpu": Backend((), (".zebin", ".spv")),
    "cpu": Backend((".ttcir", ".tttcir", ".asm"), (".so",)),
}
# In the order that Triton writes them. Gluon has `.glir` in place of `.ttir`.
COMMON_IR = (".source", ".ttir", ".glir", ".ttgir", ".llir")
IR = (*COMMON_IR, *(suffix for backend in BACKENDS.values() for suffix in backend.ir))

_READ = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_BASE32 = b"abcdefghijklmnopqrstuvwxyz234567"
_BASE32_DIGITS = bytes.maketrans(_BASE32 + _BASE32.upper(), b"0123456789abcdefghijklmnopqrstuv" * 2)
_BUILDERS = re.compile(r"triton\.(compiler\.compiler|runtime\.build|backends\.\w+\.driver)")
_DAMAGED = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def short_stem(stem: str) -> str:
    """Return the stem of a kernel's files in the short layout, version 1."""
    import hashlib

    digest = hashlib.sha256(stem.encode("utf-8", "surrogatepass")).hexdigest()
    return f"{stem[:24]}-{digest[:8]}"


def short_name(name: str) -> str:
    """Return the short layout's name for one of Triton's files."""
    prefix = GROUP if name.startswith(GROUP) else ""
    suffix = AUTOTUNE if name.endswith(AUTOTUNE) else os.path.splitext(name)[1]
    return prefix + short_stem(name[len(prefix) : len(name) - len(suffix)]) + suffix


def split_path(value: str) -> tuple[str, str]:
    """Split a path that either Linux or Windows wrote into its folder and file name."""
    folder, separator, name = value.rpartition("/")
    if "\\" in name:
        folder, separator, name = value.rpartition("\\")
    return folder or separator, name


def key_for(digest: str, like: str) -> str:
    """Return a hexadecimal hash as a key directory's name, in the encoding that `like` has."""
    if len(like) == 52:
        return base64.b32encode(bytes.fromhex(digest)).decode().rstrip("=")
    if len(like) == 43:
        return base64.urlsafe_b64encode(bytes.fromhex(digest)).decode().rstrip("=")
    return digest


def key_matches(digest: str, key: str) -> bool:
    """Tell whether a key directory is named after a hash, letter case aside."""
    if len(key) == 52 and len(digest) == 64:
        # Faster than encoding, and a scan asks for every entry.
        return int(key.encode().translate(_BASE32_DIGITS), 32) >> 4 == int(digest, 16)
    return key_for(digest, key).lower() == key.lower()


def elf_problem(head: bytes, size: int) -> str | None:
    """Return what an ELF file's first 64 bytes and its size show to be wrong with it."""
    if size == 0:
        return "is empty"
    if head[:4] != b"\x7fELF"[: len(head)]:
        return "is not an ELF file"
    if len(head) < 64:
        return "is cut short"
    if head[4:6] != b"\x02\x01":
        return None
    segments, sections, *table = struct.unpack_from("<QQ6xHHHH", head, 32)
    end = max(segments + table[0] * table[1], sections + table[2] * table[3])
    return f"is cut short: {size:,} of {end:,} bytes" if end > size else None


def spirv_problem(data: bytes) -> str | None:
    """Return what is wrong with a SPIR-V file, if anything.

    SPIR-V states no length, but is a row of instructions, with each function ended.
    """
    if not data.startswith(b"\x03\x02\x23\x07"[: len(data)]):
        return "is not a SPIR-V file"
    at, function_start, function_end, is_ended = 20, 54, 56, False
    while at + 4 <= len(data):
        opcode, length = struct.unpack_from("<HH", data, at)
        if length == 0:
            return "has a damaged instruction"
        if opcode in (function_start, function_end):
            is_ended = opcode == function_end
        at += 4 * length
    if at == len(data) and is_ended:
        return None
    return "is cut short" if data else "is empty"


def binary_suffix(backend: str, names: Collection[str]) -> str:
    """Return the suffix of the binary among an entry's files, or "" for an unknown back end.

    Back ends share names: triton-shared calls itself `cpu`, and has other stages than triton-cpu.
    """
    known = BACKENDS.get(backend)
    if known is None:
        return ""
    for suffix in known.binaries:
        for name in names:
            if name.endswith(suffix):
                return suffix
    own = (*COMMON_IR, *known.ir, ".json")
    return known.binaries[-1] if all(name.endswith(own) for name in names) else ""


def vital_stages(names: Iterable[str]) -> list[str]:
    """Return the files of a manifest that an unknown back end may need. Its binary is last."""
    stages = [name for name in names if not name.endswith(".json")]
    return [name for name in stages if name == stages[-1] or not name.endswith(COMMON_IR)]


def metadata_problem(fields: object) -> str | None:
    """Return why Triton could not build a kernel from this parsed metadata, or None if it could."""
    if not isinstance(fields, dict) or not isinstance(fields.get("name"), str):
        return "does not name a kernel"
    # Triton makes a namedtuple of the fields.
    # A scan asks for every entry, and one search is far quicker than a loop.
    if ",_" in "," + ",".join(fields):
        for name in fields:
            if name.startswith("_"):
                return f"has the field {name[:40]!r}, which Triton refuses"
    return None


def missing_field(fields: dict[str, Any]) -> str | None:
    """Return a field that every launch on a GPU reads and the metadata lacks, if there is one."""
    return next((name for name in ("num_warps", "shared") if name not in fields), None)


def _is_readable(path: str) -> bool:
    """Tell whether Triton could read a member. On a hit it decodes all but the binary."""
    with contextlib.suppress(*_DAMAGED):
        if not path.endswith(IR):
            return os.path.isfile(path)
        if not _read(path).isascii():
            with open(path) as file:
                file.read()
        return True
    return False


def _read(path: str) -> bytes:
    with open(os.open(path, _READ), "rb", buffering=0) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("not a regular file")
        return file.read()


def _is_valid(folder: str, wanted: str, group: dict[str, str], listed: list[str]) -> bool:
    fields = json.loads(_read(group[wanted]))
    if metadata_problem(fields):
        return False
    if "hash" not in fields:
        return True
    if not key_matches(fields["hash"], os.path.basename(folder)):
        return False
    if not fields["target"]:
        return True
    suffix = binary_suffix(fields["target"]["backend"], listed)
    if not suffix:
        vital = vital_stages(listed)
        return set(vital).issubset(group.values()) and os.path.getsize(vital[-1]) > 0
    binaries = [_read(path) for path in group.values() if path.endswith(suffix)]
    if suffix == ".so" and binaries and not binaries[0].startswith(b"\x7fELF"):
        return bool(binaries[0])
    if suffix != ".so" and missing_field(fields):
        return False
    return any(_holds_kernel(data, suffix, fields["name"]) for data in binaries)


def _holds_kernel(binary: bytes, suffix: str, name: str) -> bool:
    problem = spirv_problem(binary) if suffix == ".spv" else elf_problem(binary[:64], len(binary))
    return not problem and name.encode() + b"\0" in binary


def find_group(folder: str, wanted: str) -> dict[str, str] | None:
    """Return the files of a valid entry, found beside its manifest in either layout."""
    for manifest in (GROUP + wanted, short_name(GROUP + wanted)):
        with contextlib.suppress(*_DAMAGED):
            children = json.loads(_read(os.path.join(folder, manifest)))["child_paths"]
            pairs = children.items() if isinstance(children, dict) else ((c, c) for c in children)
            beside = {key: os.path.join(folder, split_path(value)[1]) for key, value in pairs}
            # Triton can do without IR that is left out.
            group = {key: path for key, path in beside.items() if _is_readable(path)}
            if _is_valid(folder, wanted, group, list(beside.values())):
                return group
    return None


def _is_damaged_library(data: bytes) -> bool:
    if not data[:4].strip(b"\0"):
        return True
    return data[0] == 0x7F and elf_problem(data[:64], len(data)) is not None


def find_file(folder: str, name: str) -> str | None:
    """Return the path of a file that Triton looks up by name, unless it is missing or damaged."""
    for path in (os.path.join(folder, name), os.path.join(folder, short_name(name))):
        with contextlib.suppress(*_DAMAGED):
            data = _read(path)
            if name.endswith(".json"):
                json.loads(data)
            elif name.endswith(LIBRARIES) and _is_damaged_library(data):
                continue
            return path
    return None


def _over_set_limit(path: str) -> bool:
    for variable, text in ((MAX_NAME_VARIABLE, os.path.basename(path)), (MAX_PATH_VARIABLE, path)):
        limit = os.environ.get(variable, "")
        if re.fullmatch("[0-9]+", limit) and len(os.fsencode(text)) > int(limit):
            return True
    return False


def _too_long(error: OSError) -> bool:
    # Windows reports a long path as not found (2, 3), invalid (123) or too long (206).
    return error.errno == errno.ENAMETOOLONG or getattr(error, "winerror", 0) in (2, 3, 123, 206)


def _publish(temporary: str, path: str) -> str:
    try:
        os.replace(temporary, path)
    except PermissionError:
        # On Windows another process holds the same result open.
        if os.name != "nt" or not os.path.exists(path):
            raise
    return path


def put_file(folder: str, name: str, data: object) -> str:
    """Write a file atomically, under its stock name if that fits and its short one if not."""
    stock = os.path.join(folder, name)
    temporary = os.path.join(folder, "tmp." + os.urandom(4).hex())
    payload = data if isinstance(data, bytes) else str(data)
    try:
        with open(temporary, "xb" if isinstance(payload, bytes) else "x") as file:
            file.write(payload)
        # Python imports a library by its file name.
        if name.endswith(LIBRARIES):
            return _publish(temporary, stock)
        if not _over_set_limit(stock):
            try:
                return _publish(temporary, stock)
            except OSError as error:
                if not _too_long(error):
                    raise
        return _publish(temporary, os.path.join(folder, min(name, short_name(name), key=len)))
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


class _Methods:
    """What our manager does otherwise than Triton's, whose class is known only in the job."""

    cache_dir: str
    _locks: Any
    _twins: Any
    _stock: Any = None
    """Triton's own methods, for the folders of dumps and overrides."""
    _lock: Any = None
    _last_file = ""

    # Triton fixes these signatures, positional flags included.
    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:  # noqa: FBT001, FBT002
        stock: Any = super()
        self._stock = stock if override or dump else None
        stock.__init__(key, **({"override": override, "dump": dump} if self._stock else {}))

    def get_file(self, filename: str) -> Any:
        if self._stock:
            return self._stock.get_file(filename)
        find = functools.partial(find_file, self.cache_dir, filename)
        return self._find_or_claim(find, filename) if filename.endswith(LIBRARIES) else find()

    def get_group(self, filename: str) -> Any:
        find = functools.partial(find_group, self.cache_dir, filename)
        return self._find_or_claim(find, GROUP + filename) or self._copy_twin(filename)

    def _copy_twin(self, filename: str) -> dict[str, str] | None:
        """Fill this entry from one that differs only in the ptxas that its key names."""
        scope, (root, key) = sys._getframe(2).f_locals, os.path.split(self.cache_dir)
        digest = self._twins.twin_digest(filename, scope)
        twin = digest and find_group(os.path.join(root, key_for(digest, key)), filename)
        with contextlib.suppress(*_DAMAGED):
            if twin:
                group = self._twins.copy_group(twin, filename, scope["hash"], self.put)
                self.put(json.dumps({"child_paths": group}), GROUP + filename)
                return find_group(self.cache_dir, filename)
        return None

    def _find_or_claim(self, find: Callable[[], Any], last_file: str) -> Any:
        """Look something up. If Triton builds it on a miss, up to `last_file`, take turns."""
        found, asker = find(), sys._getframe(2)
        will_build = _BUILDERS.fullmatch(asker.f_globals.get("__name__", ""))
        if found or self._stock or self._lock or not will_build:
            return found
        self._last_file = last_file
        found, self._lock = self._locks.find_or_claim(
            self.cache_dir, find, asker, is_kernel=last_file.startswith(GROUP)
        )
        return found

    def put(self, data: object, filename: str, binary: bool = True) -> Any:  # noqa: FBT001, FBT002
        if self._stock:
            return self._stock.put(data, filename, binary)
        # Each rank tunes for itself. On NFS, replacing a file crashes those who are reading it.
        is_there = filename.endswith(AUTOTUNE) and find_file(self.cache_dir, filename)
        path = is_there or put_file(self.cache_dir, filename, data)
        if self._lock and filename == self._last_file:
            self._lock.release()
        return path


def _neighbour(name: str) -> Any:
    return importlib.import_module(__name__.replace("cachedoctor_hook", name))


def _build_class() -> type:
    from triton.runtime.cache import FileCacheManager

    class LikeTheStockOne(type(FileCacheManager)):  # type: ignore[misc]
        """A metaclass that makes its class compare equal to Triton's `FileCacheManager`.

        torch exports and imports a cache only if its manager equals Triton's own.
        """

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is FileCacheManager

        __hash__ = type.__hash__

    class CacheManager(_Methods, FileCacheManager, metaclass=LikeTheStockOne):  # type: ignore[misc]
        _locks, _twins = _neighbour("cachedoctor_locks"), _neighbour("cachedoctor_twins")

    CacheManager.__qualname__ = "CacheManager"
    return CacheManager


def _start_recorder() -> None:
    """Start the recorder if it is wanted.

    Another sitecustomize may have come before the one that does this.
    """
    if any(os.environ.get("CACHEDOCTOR_" + name) for name in ("WATCH", "RECORD", "ACTIVITY")):
        import runpy

        package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        with contextlib.suppress(OSError):
            script = os.path.join(package, "recorder", "startup", "sitecustomize.py")
            runpy.run_path(script)["start_recorder"]()


def __getattr__(name: str) -> type:
    if name != "CacheManager":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _start_recorder()
    manager = globals()[name] = _build_class()
    return manager
