"""Who can write a path, and the account that has no more rights than they have."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from cachedoctor.system import paths

_NOBODY = 65534
_HARMLESS_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "LANG", "LC_ALL")
_DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_CACHE_DISABLE",
    "CUDA_CACHE_PATH",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_PATH",
    "ROCM_PATH",
    "TRITON_LIBHIP_PATH",
    "TRITON_CACHE_MANAGER",
)


class Writers(NamedTuple):
    """The users and groups that can write a path. Root always can, and is not listed."""

    users: frozenset[int] = frozenset()
    groups: frozenset[int] = frozenset()
    has_everyone: bool = False

    def joined(self, other: "Writers") -> "Writers":
        has_everyone = self.has_everyone or other.has_everyone
        return Writers(self.users | other.users, self.groups | other.groups, has_everyone)

    def without(self, user: int) -> "Writers":
        return self._replace(users=self.users - {user})

    def are_among(self, other: "Writers") -> bool:
        return other.has_everyone or self.joined(other) == other

    @property
    def description(self) -> str:
        """Name the writers for a message. The text is empty if there are none."""
        if self.has_everyone:
            return "every user"
        named = [f"user {uid}" for uid in sorted(self.users)]
        return " and ".join([*named, *(f"group {gid}" for gid in sorted(self.groups))][:3])


def own_id() -> int:
    return 0 if sys.platform == "win32" else os.geteuid()


@cache
def _is_private_group(gid: int, uid: int) -> bool:
    """Tell whether a group is a user's own.

    Many systems give each user a group of their own, and let that group write.
    """
    if sys.platform == "win32":
        return True
    import grp
    import pwd

    try:
        group = grp.getgrgid(gid)
    except KeyError:
        return gid == uid
    with contextlib.suppress(KeyError):
        name = pwd.getpwuid(uid).pw_name
        return group.gr_name == name and set(group.gr_mem) <= {name}
    return False


def _has_access_list(path: str) -> bool:
    with contextlib.suppress(OSError, AttributeError):
        return "system.posix_acl_access" in os.listxattr(path, follow_symlinks=False)
    return False


def writers_by_mode(path: str, status: os.stat_result) -> Writers:
    """Return the writers of one file or folder, whatever lies above it."""
    if sys.platform == "win32":
        return Writers()
    owner = Writers(frozenset([status.st_uid]) - {0})
    mode = 0 if stat.S_ISLNK(status.st_mode) else status.st_mode
    # With an access list, the group's bits are the most that it gives to anyone.
    if mode & stat.S_IWOTH or (mode & stat.S_IWGRP and _has_access_list(path)):
        return owner._replace(has_everyone=True)
    if mode & stat.S_IWGRP and not _is_private_group(status.st_gid, status.st_uid):
        return owner._replace(groups=frozenset([status.st_gid]))
    return owner


def lets_others_in(path: str, status: os.stat_result) -> bool:
    """Tell whether anyone but its owner can reach what lies in a folder."""
    if status.st_mode & stat.S_IXOTH:
        return True
    is_shared = not _is_private_group(status.st_gid, status.st_uid) or _has_access_list(path)
    return bool(status.st_mode & stat.S_IXGRP) and is_shared


def can_enter(uid: int, folder: str) -> bool:
    """Tell whether a user may be able to reach what lies in a folder."""
    with contextlib.suppress(OSError):
        real = os.path.realpath(folder)
        way = {path: os.stat(path) for path in (real, *paths.ancestors(real))}
        return all(
            uid in (0, status.st_uid) or lets_others_in(p, status) for p, status in way.items()
        )
    return True


def writers_of(path: str, top: str) -> Writers:
    """Return who can change a path, or replace it or a folder between it and `top`."""
    way = [step for step in reversed([path, *paths.ancestors(path)]) if paths.is_within(step, top)]
    found, is_reached = Writers(), True
    for step in way:
        status = os.stat(step) if step == top else os.lstat(step)
        own = writers_by_mode(step, status)
        # In a sticky folder, only its owner can replace what is another's.
        is_guarded = step != path and status.st_mode & stat.S_ISVTX
        found = found.joined(own if is_reached and not is_guarded else Writers(own.users))
        is_reached &= lets_others_in(step, status)
    return found


def writers_above(path: str) -> Writers:
    """Return who can replace a path with something else, by either of its spellings."""
    found = Writers()
    for spelling in {path, os.path.realpath(path)}:
        for parent in paths.ancestors(spelling):
            status = os.lstat(parent)
            own = writers_by_mode(parent, status)
            found = found.joined(Writers(own.users) if status.st_mode & stat.S_ISVTX else own)
    return found.joined(Writers(writers_by_mode(path, os.lstat(path)).users))


class Account(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()

    def environment(self, ours: Mapping[str, str]) -> dict[str, str]:
        """Return the few variables of ours that the account gets. Others may be root's secrets."""
        kept = (*_HARMLESS_VARIABLES, *_DEVICE_VARIABLES)
        return {name: ours[name] for name in kept if name in ours}


def account_for(writers: Writers) -> Account:
    """Return the account that has no more rights than these writers.

    That is the one user's, or else nobody's, in the group if that is all who can write.
    """
    if sys.platform == "win32" or writers.has_everyone or len(writers.groups) > 1:
        return Account(_NOBODY, _NOBODY)
    if writers.groups:
        return Account(_NOBODY, min(writers.groups) or _NOBODY)
    if len(writers.users) != 1:
        return Account(_NOBODY, _NOBODY)
    import pwd

    (uid,) = writers.users
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return Account(uid, uid)
    return Account(uid, user.pw_gid, tuple(os.getgrouplist(user.pw_name, user.pw_gid)))


def become(account: Account) -> None:
    """Switch this process to an account, permanently."""
    if sys.platform != "win32":
        os.setgroups(account.groups)
        os.setgid(account.gid)
        os.setuid(account.uid)


def joined(each: Iterable[Writers]) -> Writers:
    found = Writers()
    for writers in each:
        found = found.joined(writers)
    return found
