"""A kernel's parameters, from the note in AMD's code object."""

import struct
from types import SimpleNamespace

import msgpack
import pytest

from cachedoctor.core.signatures import Slot, from_hsaco

POINTER = {".size": 8, ".value_kind": "global_buffer"}
INTEGER = {".size": 4, ".value_kind": "by_value"}
HIDDEN = {".size": 8, ".value_kind": "hidden_block_count_x"}


def note(arguments, **fields):
    kernels = [{".name": "other", ".args": [INTEGER]}, {".name": "k", ".args": arguments, **fields}]
    body = msgpack.packb({"amdhsa.kernels": kernels})
    return struct.pack("<III", 7, len(body), 32) + b"AMDGPU\0\0" + body + bytes(-len(body) % 4)


def slots(*notes, symbol="k"):
    return from_hsaco(SimpleNamespace(notes=lambda: notes), symbol)


@pytest.mark.parametrize("value", [None, -1, -(2**40), 0.5, b"raw", msgpack.ExtType(1, b"x")])
def test_other_fields_may_hold_any_value(value):
    found = slots(note([POINTER, INTEGER, HIDDEN], extra=value))
    assert found == [Slot(8, is_pointer=True), Slot(4, is_pointer=False)]


@pytest.mark.parametrize("size", [None, -8, 1e999, float("nan"), "eight", [8]])
def test_a_size_that_makes_no_sense_gives_no_parameters(size):
    assert slots(note([POINTER, {**INTEGER, ".size": size}])) == []


def test_other_notes_and_kernels_are_passed_over():
    sound = note([POINTER])
    assert slots(b"", sound[:-9], note(None), sound) == [Slot(8, is_pointer=True)]
    assert slots(sound, symbol="absent") == []
