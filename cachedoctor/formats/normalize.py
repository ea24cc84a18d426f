"""A file without what differs between two sound compiles: paths, comments and debug sections."""

import re

from cachedoctor.formats.elf import Elf, ElfError

ELF_MAGIC = b"\x7fELF"
_FOLDERS_AND_COMMENTS = re.compile(rb"(?m)^[ \t]*# .*\n|(?<=[\"'])(?:\w:)?[/\\][^\"'\n]*[/\\]")
_ABOUT_THE_BUILD = re.compile(r".*debug.*|\.note\..*|\.comment|\.(sh)?strtab|.*\.symtab")


def of(data: bytes) -> bytes:
    if data.startswith(ELF_MAGIC):
        return of_elf(data) or data
    return _FOLDERS_AND_COMMENTS.sub(b"", data)


def of_elf(data: bytes) -> bytes:
    """Empty if it is none. Other bytes may follow it."""
    try:
        elf = Elf(data)
    except ElfError:
        return b""
    wanted = (each for each in elf.sections if not _ABOUT_THE_BUILD.fullmatch(each.name))
    return b"".join(elf.content(each) for each in wanted if each.is_stored)
