"""What differs between Triton versions, as told by the name of a key directory."""

import re
from typing import NamedTuple

from cachedoctor.hook.cachedoctor_hook import GROUP

STEM_LIMIT = 150
_PID_DIGITS = 7


class Scheme(NamedTuple):
    versions: str
    key: re.Pattern[str]
    list_manifests: bool
    truncates: bool
    temporary_name: int
    temporary_path: int

    def stem(self, kernel_name: str) -> str:
        return kernel_name[:STEM_LIMIT] if self.truncates else kernel_name


_SUFFIXED = 46 + _PID_DIGITS
V2 = Scheme("2.x", re.compile("[0-9a-fA-F]{32}"), True, False, 17 + _PID_DIGITS, 17 + _PID_DIGITS)
V30 = Scheme("3.0-3.1", re.compile("[0-9a-fA-F]{64}"), False, False, _SUFFIXED, _SUFFIXED)
V32 = Scheme("3.2", re.compile("[A-Za-z0-9_-]{43}"), False, True, 0, _SUFFIXED)
V33 = Scheme("3.3+", re.compile("[A-Z2-7]{52}|[a-z2-7]{52}", re.I), False, True, 0, _SUFFIXED)
BY_KEY_LENGTH = {32: V2, 64: V30, 43: V32, 52: V33}

# The manifest has the longest name in an entry.
MANIFEST_EXTRA = len(GROUP + ".json")


def scheme_of_key(name: str) -> Scheme | None:
    scheme = BY_KEY_LENGTH.get(len(name))
    return scheme if scheme and scheme.key.fullmatch(name) else None


def release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version, without `.post26` or `+git...`."""
    numbers = re.match(r"[0-9]{1,6}(\.[0-9]{1,6}){0,2}", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def scheme_of_version(version: str) -> Scheme:
    numbers = release(version)
    for first, scheme in (((3, 3), V33), ((3, 2), V32), ((3,), V30)):
        if numbers >= first:
            return scheme
    return V2


def same_triton(entry_version: str, installed: str) -> bool:
    """Whether an entry's version, exact or a scheme's range, allows the installed one."""
    if entry_version in (scheme.versions for scheme in BY_KEY_LENGTH.values()):
        return scheme_of_version(installed).versions == entry_version
    return release(entry_version) == release(installed)
