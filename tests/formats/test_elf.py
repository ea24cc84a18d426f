"""The ELF reader on damaged GPU binaries, which are parsed and never run."""

import pytest
from hypothesis import given, settings

from cachedoctor.core import signatures
from cachedoctor.formats.elf import Elf, ElfError
from cachedoctor.hook.cachedoctor_hook import elf_problem
from tests.support.common import FIXTURES, one
from tests.support.strategies import mutations


@pytest.fixture(params=["triton-3.6.0/*/*.cubin", "triton-3.1.0/*/*.cubin", "*-hip/*/*.hsaco"])
def real(request):
    return one(FIXTURES / "caches", request.param).read_bytes()


def test_every_cut_is_seen(real):
    assert all(elf_problem(real[: min(size, 64)], size) for size in range(len(real)))


def outcome(data):
    try:
        binary = Elf(data)
        binary.symbols()
        binary.code_digest()
        signatures.from_cubin(binary, "add_one")
        signatures.from_hsaco(binary, "add_one")
    except ElfError:
        return "refused"
    return "read"


def test_a_damaged_binary_is_read_or_refused(real):
    outcomes = set()

    @settings(max_examples=400)
    @given(mutations(real))
    def read(data):
        outcomes.add(outcome(data))

    read()
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_each_byte_of_the_header_and_the_tables(real, byte):
    """Random damage seldom hits one given field of one section."""
    tables = int.from_bytes(real[40:48], "little")
    offsets = [*range(64), *range(tables, len(real))]
    outcomes = {outcome(real[:at] + byte + real[at + 1 :]) for at in offsets}
    assert outcomes == {"read", "refused"}
