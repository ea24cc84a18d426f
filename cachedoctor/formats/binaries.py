"""Compiled files: whether they are whole, and what two valid compiles share."""

import re
import struct

from cachedoctor.formats.elf import Elf, ElfError
from cachedoctor.hook.cachedoctor_hook import elf_problem, spirv_problem
from cachedoctor.system import files
from cachedoctor.system.folders import Listing

_MACH_O = (b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_PAGE = 4096
_HEADER_SEARCH = 8 << 20
_EM_CUDA = (190).to_bytes(2, "little")
ELF_MAGIC = b"\x7fELF"
_FOLDERS_AND_COMMENTS = re.compile(rb"(?m)^[ \t]*# .*\n|(?<=[\"'])(?:\w:)?[/\\][^\"'\n]*[/\\]")
_ABOUT_THE_BUILD = re.compile(r".*debug.*|\.note\..*|\.comment|\.(sh)?strtab|.*\.symtab")


def binary_problem(
    listing: Listing, name: str, *, deep: bool, kernel: str | None = None
) -> str | None:
    """Say what is wrong with a binary or a library, in words such as 'is cut short'."""
    if name.endswith(".spv"):
        return spirv_problem(listing.read(name, files.MAX_BINARY))
    head, size = listing.read_head(name, 64), listing.files[name].st_size
    if head[:2] == b"MZ":
        return _portable_executable_problem(listing.read_head(name, _PAGE), size)
    if head[:4] in _MACH_O:
        return None
    problem = elf_problem(head, size)
    if problem or not deep:
        return problem
    try:
        symbols = Elf(listing.read(name, files.MAX_BINARY)).symbols()
    except ElfError as error:
        return str(error)
    if kernel is not None and kernel not in symbols:
        return "does not hold this entry's kernel"
    return None


def _portable_executable_problem(head: bytes, size: int) -> str | None:
    try:
        start = struct.unpack_from("<I", head, 60)[0]
        count, optional = struct.unpack_from("<H12xH", head, start + 6)
        table = start + 24 + optional
        ends = [sum(struct.unpack_from("<II", head, table + 40 * n + 16)) for n in range(count)]
    except struct.error:
        return "is cut short" if size < _PAGE else None
    return "is cut short" if max(ends, default=0) > size else None


def precompiled_header_problem(path: str, size: int) -> str | None:
    magic = files.read_head(path, 4)
    if magic == b"gpch":
        end = _gcc_image_end(path)
        return "is cut short" if size < (end or _HEADER_SEARCH // 8) else None
    if magic == b"gpcW":
        return "was left unfinished by the compiler, which ignores it"
    if not magic.strip(b"\0"):
        return "is empty"
    return None


def _gcc_image_end(path: str) -> int | None:
    """Return the offset at which the memory image in GCC's precompiled header ends."""
    # GCC records the image as (offset, size, address), then pads to that offset.
    with files.opened(path) as file:
        previous = file.read(_PAGE)
        for offset in range(2 * _PAGE, _HEADER_SEARCH, _PAGE):
            page = file.read(_PAGE)
            window = previous[-24:] + page
            at = window.rfind(struct.pack("<Q", offset), 0, len(window) - 16)
            if at >= 0 and not window[at + 24 :].strip(b"\0"):
                size, address = struct.unpack_from("<QQ", window, at + 8)
                if size and size % _PAGE == address % _PAGE == 0:
                    return int(offset + size)
            if len(page) < _PAGE:
                break
            previous = page
    return None


def cubin_arch(head: bytes) -> str | None:
    """Return the architecture in a cubin's ELF header, such as 'sm_90'."""
    if len(head) < 64 or not head.startswith(b"\x7fELF") or head[18:20] != _EM_CUDA:
        return None
    # The number moved up a byte in the flags with version 8 of the ABI.
    return f"sm_{head[49] if head[8] >= 8 else head[48]}"


def normalized_code(data: bytes) -> bytes:
    """Return the part of a binary or a source file that two valid compiles share."""
    if data.startswith(ELF_MAGIC):
        return normalized_elf(data) or data
    return _FOLDERS_AND_COMMENTS.sub(b"", data)


def normalized_elf(data: bytes) -> bytes:
    """Return an ELF file's sections, without those about its build.

    Other bytes may follow the file. The result is empty if `data` is no ELF file.
    """
    try:
        elf = Elf(data)
    except ElfError:
        return b""
    wanted = (section for section in elf.sections if not _ABOUT_THE_BUILD.fullmatch(section.name))
    return b"".join(elf.content(section) for section in wanted if section.is_stored)
