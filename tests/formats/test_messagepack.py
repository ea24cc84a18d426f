"""The MessagePack reader, with the `msgpack` package as the judge."""

import struct

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachedoctor.formats import messagepack
from cachedoctor.formats.elf import Elf
from tests.support.common import FIXTURES, one
from tests.support.strategies import mutations

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.text(),
    st.binary(),
    st.builds(msgpack.ExtType, st.integers(0, 127), st.binary()),
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(SCALARS, inner), max_leaves=10
)
EVERY_KIND = [None, True, -1, -200, 2**40, 1.5, "\xe9", b"x", msgpack.ExtType(5, b"abc"), {1: []}]


def judge(data):
    unpacker = msgpack.Unpacker(strict_map_key=False, ext_hook=messagepack.Extension)
    unpacker.feed(data)
    return unpacker.unpack()


def assert_agrees(data):
    # Unlike ==, repr tells 1 from True and 1.0, and finds NaN equal to itself.
    assert repr(messagepack.unpack(data)) == repr(judge(data))


@settings(max_examples=60)
@given(VALUES, st.binary(max_size=3))
def test_any_value_before_any_padding(value, padding):
    assert_agrees(msgpack.packb(value) + padding)


@pytest.mark.parametrize("bits", [0, 5, 7, 8, 15, 16, 31, 32, 63])
def test_integers_of_every_width(bits):
    for number in (2**bits - 1, 2**bits, -(2**bits), 1 - 2**bits):
        assert_agrees(msgpack.packb(number))


@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 8, 15, 16, 31, 32, 255, 256, 65535, 65536])
def test_lengths_of_every_width(length):
    data = bytes(length)
    for value in (data, "x" * length, msgpack.ExtType(1, data), list(data)):
        assert_agrees(msgpack.packb(value))
    assert_agrees(msgpack.packb(dict.fromkeys(range(length))))


def test_every_tag():
    for tag in set(range(256)) - {0xC1}:
        assert_agrees(bytes([tag]) + bytes(40))
    assert_agrees(msgpack.packb(-0.1, use_single_float=True))


def test_a_timestamp_is_left_as_bytes():
    moment = msgpack.Timestamp(2**33, 5)
    assert messagepack.unpack(msgpack.packb(moment)) == (-1, moment.to_bytes())


def test_amds_note():
    (note,) = Elf(one(FIXTURES / "caches", "*-hip/*/*.hsaco").read_bytes()).notes()
    assert note[12:20] == b"AMDGPU\0\0"
    assert_agrees(note[20:])


def test_a_cut_value_is_refused():
    data = msgpack.packb(EVERY_KIND)
    for size in range(len(data)):
        with pytest.raises(ValueError, match="cut short"):
            messagepack.unpack(data[:size])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xc1", "no tag"),
        (b"\xa1\xff", "utf-8"),
        (b"\x81\x90\x00", "as a key"),
        (b"\x81\x80\x00", "as a key"),
        (b"\x91" * 5000 + b"\x00", "nested"),
        (b"\x81\x00" * 5000 + b"\x00", "nested"),
        *((bytes([tag]) + b"\xff" * 4, "cut short") for tag in b"\xc6\xc9\xdb\xdd\xdf"),
    ],
    ids=range(11),
)
def test_bad_input_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        messagepack.unpack(data)


def test_the_number_of_values_is_bounded():
    count = messagepack.MAX_VALUES
    with pytest.raises(ValueError, match="values"):
        messagepack.unpack(b"\xdd" + struct.pack(">I", count) + bytes(count))


@settings(max_examples=400)
@given(mutations(msgpack.packb(EVERY_KIND)))
def test_damaged_data_is_read_or_refused_as_msgpack_does(data):
    try:
        expected = judge(data)
    except (ValueError, TypeError, msgpack.OutOfData) as error:
        # Only msgpack looks inside a timestamp.
        if "timestamp" not in str(error):
            with pytest.raises(ValueError):
                messagepack.unpack(data)
        return
    if "Timestamp" not in repr(expected):
        assert_agrees(data)
