"""A kernel's parameters, from its IR or, failing that, from its binary."""

import re
import struct
from typing import Any, NamedTuple

from cachedoctor.formats.elf import Elf
from cachedoctor.launch.spec import DESCRIPTOR, POINTER, SCRATCH

_FUNCTION = re.compile(r"tt\.func public @[^(\n]+\((.*)")
_PARAMETER = re.compile(r"%[\w.$-]+: (?:!tt\.ptr<(\w+)|(!\w+\.tensordesc)|(\w+))")
_CPP_SCALARS = {"float": "f32", "double": "f64", "bool": "i1", "int": "i32", "long": "i64"}
_PARAMETER_INFO, _LARGE_PARAMETER_INFO = 0x17, 0x45
_DESCRIPTOR_SIZE = 128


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
    return [
        POINTER + pointee if pointee else DESCRIPTOR if descriptor else scalar
        for pointee, descriptor, scalar in _PARAMETER.findall(function[1])
    ]


def from_cpp(declarations: list[str]) -> list[str] | None:
    types = []
    for declaration in declarations:
        words = [word for word in declaration.split()[:-1] if word != "const"]
        sized = re.fullmatch(r"u?int([0-9]+)_t", words[0]) if words else None
        if "*" in declaration:
            types.append(POINTER)
        elif sized or (words and words[0] in _CPP_SCALARS):
            types.append(f"i{sized[1]}" if sized else _CPP_SCALARS[words[0]])
        else:
            return None
    return types


def from_cubin(binary: Elf, symbol: str) -> list[Slot]:
    """ptxas leaves one record a parameter in `.nv.info.<kernel>`."""
    data, at = binary.named(".nv.info." + symbol), 0
    slots = {}
    while at + 4 <= len(data):
        form, attribute, length = struct.unpack_from("<BBH", data, at)
        end = at + 4 + (length if form == 4 else 0)
        if attribute in (_PARAMETER_INFO, _LARGE_PARAMETER_INFO) and at + 16 == end <= len(data):
            ordinal, flags = struct.unpack_from("<4xH2xI", data, at + 4)
            small = attribute == _PARAMETER_INFO
            slots[ordinal] = Slot(
                flags >> 18 if small else flags & 0xFFFF, small and flags >> 8 & 15 == 4
            )
        at = end
    found = [slots[ordinal] for ordinal in sorted(slots)]
    # Before Triton 3.2 pointers are not marked, and most 8-byte parameters are pointers.
    marked = any(slot.is_pointer for slot in found)
    return found if marked else [Slot(slot.size, slot.size == 8) for slot in found]


def from_hsaco(binary: Elf, symbol: str) -> list[Slot]:
    """AMD's code object describes its kernels in a MessagePack note."""
    for note in binary.notes():
        try:
            name_size = struct.unpack_from("<I", note)[0]
            document = _unpack(note, 12 + -(-name_size // 4) * 4)[0]
            kernel = next(k for k in document["amdhsa.kernels"] if k[".name"] == symbol)
            return [
                Slot(int(argument[".size"]), argument[".value_kind"] == "global_buffer")
                for argument in kernel.get(".args", [])
                if not argument[".value_kind"].startswith("hidden_")
            ]
        except (
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            StopIteration,
            RecursionError,
            struct.error,
        ):
            continue
    return []


def _unpack(data: bytes, at: int) -> tuple[Any, int]:
    tag, at = data[at], at + 1
    if tag < 0x80 or tag in (0xC2, 0xC3):
        return tag if tag < 0x80 else tag == 0xC3, at
    widths = {0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8, 0xD9: 1, 0xDA: 2, 0xDC: 2, 0xDE: 2}
    if tag < 0xC0:
        number = tag & (0x1F if tag >= 0xA0 else 0x0F)
    else:
        number, at = int.from_bytes(data[at : at + widths[tag]], "big"), at + widths[tag]
    if 0xCC <= tag <= 0xCF:
        return number, at
    if 0xA0 <= tag < 0xC0 or tag in (0xD9, 0xDA):
        return data[at : at + number].decode(), at + number
    is_map = tag < 0x90 or tag == 0xDE
    items = []
    for _ in range(number * (2 if is_map else 1)):
        item, at = _unpack(data, at)
        items.append(item)
    return dict(zip(items[::2], items[1::2], strict=True)) if is_map else items, at


def reconcile(types: list[str] | None, slots: list[Slot], hidden: int) -> list[str]:
    """One type a slot. The binary has the last word, and scratch pointers follow the rest."""
    if types is not None and (not slots or 0 <= len(slots) - len(types) <= 2):
        full = types + [SCRATCH] * (len(slots) - len(types) if slots else hidden)
        if not slots or [size_of(kind) for kind in full] == [slot.size for slot in slots]:
            return full
    guessed = [
        DESCRIPTOR if size == _DESCRIPTOR_SIZE else POINTER if is_pointer else f"i{8 * size}"
        for size, is_pointer in slots
    ]
    visible = max(0, len(guessed) - hidden)
    return guessed[:visible] + [SCRATCH if kind == POINTER else kind for kind in guessed[visible:]]
