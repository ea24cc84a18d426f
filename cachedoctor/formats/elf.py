"""Just enough of ELF: cubins, AMD code objects and shared libraries.

pyelftools takes 1.6 ms for the symbols of one cubin, against 0.05 ms here. That would add 16 s of
CPU time to `scan --deep` of 10,000 kernels.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from cachedoctor.hook.cachedoctor_hook import elf_problem

MACHINES = {3: "i686", 21: "ppc64le", 22: "s390x", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
NEEDED, RPATH, RUNPATH = 1, 15, 29
_DYNAMIC, _DYNAMIC_SYMBOLS, _VERSIONS_NEEDED, _VERSION_INDEXES = 6, 11, 0x6FFFFFFE, 0x6FFFFFFF
_SYMBOL_TABLES = (2, _DYNAMIC_SYMBOLS)
_STRING_TABLE, _NOTE, _NO_BITS = 3, 7, 8
_PROCESSOR_SPECIFIC = 0x70000000
_WEAK = 2
_SYMBOL = struct.Struct("<IBxH16x")
_EXECUTABLE = 4
_MAX_NAME = 1 << 16
_MAX_SYMBOLS = 1 << 20
_MAX_RECORDS = 256


class ElfError(ValueError):
    """An ELF file is damaged. The message says how, in words such as 'is cut short'."""


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    offset: int
    size: int
    link: int

    @property
    def is_stored(self) -> bool:
        """NVIDIA's own section types may describe memory that the file does not hold."""
        return self.type != _NO_BITS and self.type < _PROCESSOR_SPECIFIC


def _chain(data: bytes, start: int) -> Iterator[int]:
    """Yield the offsets of 16-byte records, each of which ends with the distance to the next."""
    for _ in range(_MAX_RECORDS):
        if start + 16 > len(data):
            raise ElfError("has a damaged table of versions")
        yield start
        if not (step := struct.unpack_from("<I", data, start + 12)[0]):
            return
        start += step


class Elf:
    """A 64-bit little-endian ELF file whose sections all lie inside it."""

    def __init__(self, data: bytes) -> None:
        if problem := elf_problem(data[:64], len(data)):
            raise ElfError(problem)
        self.data = data
        self.machine: int = struct.unpack_from("<H", data, 18)[0]
        start, size, count, names = struct.unpack_from("<Q10xHHH", data, 40)
        if data[4:6] != b"\x02\x01" or size != 64 or names >= count:
            raise ElfError("has a damaged ELF header")
        rows = list(struct.iter_unpack("<IIQ8xQQI20x", data[start : start + size * count]))
        if rows[names][1] != _STRING_TABLE:
            raise ElfError("has a damaged section table")
        self._budget = 4 * len(data)
        self.sections = [Section(self._string(rows[names][3] + row[0]), *row[1:]) for row in rows]
        for section in self.sections:
            if section.is_stored and section.offset + section.size > len(data):
                raise ElfError("has a section that ends beyond the file")

    def _string(self, offset: int) -> str:
        end = self.data.find(b"\0", min(offset, len(self.data)), offset % (1 << 62) + _MAX_NAME)
        self._budget -= end - offset
        if end < 0 or self._budget < 0:
            raise ElfError("has a damaged string table")
        return self.data[offset:end].decode("utf-8", "replace")

    def content(self, section: Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def named(self, name: str) -> bytes:
        return next((self.content(s) for s in self.sections if s.name == name), b"")

    def notes(self) -> list[bytes]:
        return [self.content(section) for section in self.sections if section.type == _NOTE][:16]

    def symbols(self) -> set[str]:
        """Return the names that the file defines."""
        self._budget = 4 * len(self.data)
        names = set()
        tables = {section.type: section for section in self.sections}
        for section in (tables[kind] for kind in _SYMBOL_TABLES if kind in tables):
            if section.link >= len(self.sections) or section.size % _SYMBOL.size:
                raise ElfError("has a damaged symbol table")
            strings = self.sections[section.link].offset
            table = self.content(section)[: _SYMBOL.size * _MAX_SYMBOLS]
            for name, _, defined_in in _SYMBOL.iter_unpack(table):
                if defined_in != 0:
                    names.add(self._string(strings + name))
        return names - {""}

    def dynamic_strings(self, *tags: int) -> list[str]:
        """Return the values of the dynamic section's entries with these tags, such as `NEEDED`."""
        self._budget = 4 * len(self.data)
        values = []
        for section in self._linked(_DYNAMIC):
            entries = self.content(section)[: section.size // 16 * 16]
            strings = self.sections[section.link].offset
            pairs = struct.iter_unpack("<QQ", entries)
            values += [self._string(strings + value) for tag, value in pairs if tag in tags]
        return values

    def imports(self) -> set[str]:
        """Return the symbols that the loader must find, each as `name` or `name@version`."""
        self._budget = 4 * len(self.data)
        versions, names = self._needed_versions(), set()
        indexes = b"".join(map(self.content, self._linked(_VERSION_INDEXES)))
        for section in self._linked(_DYNAMIC_SYMBOLS):
            strings = self.sections[section.link].offset
            count = min(section.size // _SYMBOL.size, _MAX_SYMBOLS)
            table = _SYMBOL.iter_unpack(self.content(section)[: count * _SYMBOL.size])
            for number, (name, info, defined_in) in enumerate(table):
                if name and defined_in == 0 and info >> 4 != _WEAK:
                    index = int.from_bytes(indexes[2 * number : 2 * number + 2], "little")
                    names.add(self._string(strings + name) + versions.get(index & 0x7FFF, ""))
        return names

    def _linked(self, kind: int) -> list[Section]:
        return [s for s in self.sections if s.type == kind and s.link < len(self.sections)][:1]

    def _needed_versions(self) -> dict[int, str]:
        """Return the needed symbol versions by index.

        There is a record for each library, and for each of its versions.
        """
        versions = {}
        for section in self._linked(_VERSIONS_NEEDED):
            data, strings = self.content(section), self.sections[section.link].offset
            for library in _chain(data, 0):
                first = library + struct.unpack_from("<I", data, library + 8)[0]
                for version in _chain(data, first):
                    index, name = struct.unpack_from("<HI", data, version + 6)
                    versions[index] = "@" + self._string(strings + name)
        return versions

    def code_digest(self) -> str:
        """Hash the code, so that two builds that differ only in their debug paths are equal."""
        import hashlib

        digest = hashlib.sha256()
        for section in self.sections:
            if section.flags & _EXECUTABLE or section.name.startswith(".nv.constant3"):
                digest.update(self.content(section))
        return digest.hexdigest()
