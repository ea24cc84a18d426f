"""The hashes under which ninja logs a command: MurmurHash64A until 1.12, and then rapidhash."""

import struct
from collections.abc import Callable

_MASK = (1 << 64) - 1
_MURMUR_SEED, _MURMUR_FACTOR = 0xDECAFBADDECAFBAD, 0xC6A4A7935BD1E995
_RAPID_SEED = 0xBDD89AA982704029
_SECRETS = (0x2D358DCCAA6C78A5, 0x8BB84B93962EACC9, 0x4B33A62ED433D4A3)


def _murmur(data: bytes) -> int:
    state = _MURMUR_SEED ^ (len(data) * _MURMUR_FACTOR & _MASK)
    whole = len(data) // 8 * 8
    for (word,) in struct.iter_unpack("<Q", data[:whole]):
        word = word * _MURMUR_FACTOR & _MASK
        word = (word ^ word >> 47) * _MURMUR_FACTOR & _MASK
        state = (state ^ word) * _MURMUR_FACTOR & _MASK
    if tail := data[whole:]:
        state = (state ^ int.from_bytes(tail, "little")) * _MURMUR_FACTOR & _MASK
    state = (state ^ state >> 47) * _MURMUR_FACTOR & _MASK
    return state ^ state >> 47


def _mix(first: int, second: int) -> int:
    high, low = divmod(first * second, 1 << 64)
    return high ^ low


def _rapid(data: bytes) -> int:
    """Hash more than 16 bytes, as every compiler's command has."""

    def word(offset: int) -> int:
        return int.from_bytes(data[offset : offset + 8], "little")

    length, at = len(data), 0
    state = _RAPID_SEED ^ _mix(_RAPID_SEED ^ _SECRETS[0], _SECRETS[1]) ^ length
    if length > 48:
        lanes = [state] * 3
        while length - at >= 48:
            for lane, secret in enumerate(_SECRETS):
                lanes[lane] = _mix(word(at) ^ secret, word(at + 8) ^ lanes[lane])
                at += 16
        state = lanes[0] ^ lanes[1] ^ lanes[2]
    if length - at > 16:
        state = _mix(word(at) ^ _SECRETS[2], word(at + 8) ^ state ^ _SECRETS[1])
    if length - at > 32:
        state = _mix(word(at + 16) ^ _SECRETS[2], word(at + 24) ^ state)
    high, low = divmod((word(length - 16) ^ _SECRETS[1]) * (word(length - 8) ^ state), 1 << 64)
    return _mix(low ^ _SECRETS[0] ^ length, high ^ _SECRETS[1])


BY_LOG_VERSION: dict[int, Callable[[bytes], int]] = {5: _murmur, 6: _murmur, 7: _rapid}
