"""Can another user put code in a job's cache?"""

import os
import stat

from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.model import Role, Root, ScannedDirectory
from cachedoctor.system import rights
from cachedoctor.system.rights import Writers

_OPEN_BITS = stat.S_IWGRP | stat.S_IWOTH
_NO_CODE = (Role.LOCK, Role.RECORD)


def user_of(path: str, *, is_named: bool) -> int:
    """Return the user whose jobs run on a cache. Root may name anybody's."""
    return os.stat(path).st_uid if is_named and rights.own_id() == 0 else rights.own_id()


def describe(path: str, writers: Writers, user: int) -> Finding | None:
    if who := writers.without(user).description:
        message = f"{who.capitalize()} can write in it, and so run code in the job."
        return finding("dir-untrusted", path, message)
    return None


class OwnershipCheck:
    """Looks for other writers in each folder of a cache, as a scan passes through it."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._user = user_of(root.path, is_named=root.named_by_user is not None)
        status = os.stat(root.path)
        self.at_the_top = rights.writers_by_mode(root.path, status).without(self._user)
        is_open = os.path.isdir(root.path) and rights.lets_others_in(root.path, status)
        self._looks_inside = is_open and not self.at_the_top.description

    def writers_in(self, directory: ScannedDirectory) -> Writers | None:
        if not self._looks_inside:
            return None
        listing, user = directory.listing, self._user
        folder = listing.status()
        # A scan asks for every entry, and nearly all are plainly the user's alone.
        for status in (folder, *listing.files.values()):
            if status.st_mode & _OPEN_BITS or status.st_uid != user:
                break
        else:
            return None
        code = [entry for entry in directory.entries if entry.role not in _NO_CODE]
        if not code and (directory.entries or os.path.basename(listing.path) == "locks"):
            return None
        found = [rights.writers_by_mode(listing.path, folder)]
        if rights.lets_others_in(listing.path, folder):
            names = (name for entry in code for name in entry.sizes)
            found += [rights.writers_by_mode(listing.child(n), listing.files[n]) for n in names]
        writers = rights.joined(found).without(user)
        return writers if writers.description else None

    def finding(self, inside: list[Writers]) -> Finding | None:
        return describe(self._root.path, rights.joined([self.at_the_top, *inside]), self._user)
