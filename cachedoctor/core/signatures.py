"""A kernel's parameters, from its IR or, failing that, from its binary."""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from cachedoctor.core.launch import DESCRIPTOR, POINTER, SCRATCH
from cachedoctor.formats.elf import Elf

_FUNCTION = re.compile(r"tt\.func public @[^(\n]+\((.*)")
_PARAMETER = re.compile(r"%[\w.$-]+: (?:!tt\.ptr<(\w+)|(!\w+\.tensordesc)|(\w+))")
_CPP_SCALARS = {"float": "f32", "double": "f64", "bool": "i1", "int": "i32", "long": "i64"}
_PARAMETER_INFO, _LARGE_PARAMETER_INFO = 0x17, 0x45
_PARAMETER_RECORD = struct.Struct("<4xH2xI")
_SIZED_RECORD = 4
_GLOBAL_SPACE = 4
_NOTE_HEADER_SIZE = 12
_NOT_THE_NOTE = (LookupError, TypeError, ValueError, AttributeError, StopIteration)
_DESCRIPTOR_SIZE = 128
_MAX_SCRATCH_POINTERS = 2


class Slot(NamedTuple):
    size: int
    is_pointer: bool


def size_of(kind: str) -> int:
    if kind == DESCRIPTOR:
        return _DESCRIPTOR_SIZE
    bits = re.fullmatch(r"(?:[su]?i|b?f)([0-9]{1,2})\w*", kind)
    return max(1, int(bits[1]) // 8) if bits else 8


def from_ir(text: str) -> list[str] | None:
    function = _FUNCTION.search(text)
    if function is None:
        return None
    return [_ir_type(*groups) for groups in _PARAMETER.findall(function[1])]


def _ir_type(pointee: str, descriptor: str, scalar: str) -> str:
    if pointee:
        return POINTER + pointee
    return DESCRIPTOR if descriptor else scalar


def from_cpp(declarations: list[str]) -> list[str] | None:
    types = []
    for declaration in declarations:
        kind = _cpp_type(declaration)
        if kind is None:
            return None
        types.append(kind)
    return types


def _cpp_type(declaration: str) -> str | None:
    if "*" in declaration:
        return POINTER
    words = [word for word in declaration.split()[:-1] if word != "const"]
    if not words:
        return None
    if sized := re.fullmatch(r"u?int([0-9]+)_t", words[0]):
        return f"i{sized[1]}"
    return _CPP_SCALARS.get(words[0])


def from_cubin(binary: Elf, symbol: str) -> list[Slot]:
    """Read a kernel's parameters from the records that ptxas leaves in `.nv.info.<kernel>`."""
    by_ordinal = dict(_parameter_records(binary.named(".nv.info." + symbol)))
    slots = [by_ordinal[ordinal] for ordinal in sorted(by_ordinal)]
    if any(slot.is_pointer for slot in slots):
        return slots
    # Before Triton 3.2 pointers are not marked, and most 8-byte parameters are pointers.
    return [Slot(slot.size, is_pointer=slot.size == 8) for slot in slots]


def _parameter_records(data: bytes) -> Iterator[tuple[int, Slot]]:
    at = 0
    while at + 4 <= len(data):
        form, attribute, length = struct.unpack_from("<BBH", data, at)
        at += 4
        if form != _SIZED_RECORD:
            continue
        body = data[at : at + length]
        at += length
        if not length == len(body) == _PARAMETER_RECORD.size:
            continue
        ordinal, flags = _PARAMETER_RECORD.unpack(body)
        if attribute == _PARAMETER_INFO:
            space = (flags >> 8) & 15
            yield ordinal, Slot(flags >> 18, is_pointer=space == _GLOBAL_SPACE)
        elif attribute == _LARGE_PARAMETER_INFO:
            yield ordinal, Slot(flags & 0xFFFF, is_pointer=False)


def from_hsaco(binary: Elf, symbol: str) -> list[Slot]:
    """Read a kernel's parameters from the MessagePack note in AMD's code object."""
    # The launch worker imports this module, and sees only the standard library.
    import msgpack

    for note in binary.notes():
        with contextlib.suppress(*_NOT_THE_NOTE, msgpack.UnpackException):
            unpacker = msgpack.Unpacker(max_buffer_size=len(note))
            unpacker.feed(_note_content(note))
            kernels = unpacker.unpack()["amdhsa.kernels"]
            kernel = next(kernel for kernel in kernels if kernel[".name"] == symbol)
            return [
                _hsaco_slot(argument)
                for argument in kernel.get(".args", [])
                if not argument[".value_kind"].startswith("hidden_")
            ]
    return []


def _note_content(note: bytes) -> bytes:
    """Return what follows an ELF note's header and its name, which is padded to four bytes."""
    name_size = int.from_bytes(note[:4], "little")
    padding = -name_size % 4
    return note[_NOTE_HEADER_SIZE + name_size + padding :]


def _hsaco_slot(argument: dict[str, Any]) -> Slot:
    size = argument[".size"]
    if not isinstance(size, int) or size < 0:
        raise ValueError("a parameter's size is not a count")
    return Slot(size, is_pointer=argument[".value_kind"] == "global_buffer")


def reconcile(types: list[str] | None, slots: list[Slot], hidden: int) -> list[str]:
    """Return each slot's type. The binary has the last word, and scratch pointers come last."""
    if types is None:
        return _guess_types(slots, hidden)
    if not slots:
        return types + [SCRATCH] * hidden
    extra = len(slots) - len(types)
    if 0 <= extra <= _MAX_SCRATCH_POINTERS:
        full = types + [SCRATCH] * extra
        if [size_of(kind) for kind in full] == [slot.size for slot in slots]:
            return full
    return _guess_types(slots, hidden)


def _guess_types(slots: list[Slot], hidden: int) -> list[str]:
    guessed = [_guess_type(slot) for slot in slots]
    visible = max(0, len(guessed) - hidden)
    return guessed[:visible] + [SCRATCH if kind == POINTER else kind for kind in guessed[visible:]]


def _guess_type(slot: Slot) -> str:
    if slot.size == _DESCRIPTOR_SIZE:
        return DESCRIPTOR
    return POINTER if slot.is_pointer else f"i{8 * slot.size}"
