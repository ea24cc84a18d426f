"""What form `migrate` gives its DEST, and whether it may write there."""

import os
import sys
from typing import NamedTuple

from cachedoctor.archives import replacing, unpack
from cachedoctor.caches.locate import identities_above
from cachedoctor.core.arguments import STANDARD_STREAM, StrPath, is_url, path_argument
from cachedoctor.core.discovery import CacheTree
from cachedoctor.core.write_protocol import find_keep_marker
from cachedoctor.errors import CacheDoctorError
from cachedoctor.system import files, paths

FOLDER, TAR, GZIP, ZSTD, MEGA, OCI = FORMS = ("folder", "tar", "tar.gz", "tar.zst", "mega", "oci")
_BY_SUFFIX = {".tar": TAR, ".tar.gz": GZIP, ".tgz": GZIP, ".tar.zst": ZSTD, ".tzst": ZSTD}
_NOT_WRITTEN = (".zip", ".gz", ".zst", ".zstd", ".xz", ".txz", ".bz2", ".tbz2", ".7z", ".lz4")


class DestinationPath(NamedTuple):
    path: str
    """An absolute path, or a dash for standard output."""
    form: str
    seen: tuple[int, ...] = ()
    """The state of what was there when the command began."""

    @property
    def name(self) -> str:
        return "<stdout>" if self.path == STANDARD_STREAM else self.path

    @property
    def has_content(self) -> bool:
        is_file = self.path != STANDARD_STREAM and os.path.isfile(self.path)
        return is_file and os.path.getsize(self.path) > 0


def is_named_as_packed(path: str) -> bool:
    return path.lower().endswith((*_BY_SUFFIX, *_NOT_WRITTEN)) and not os.path.isdir(path)


def parse_destination(destination: StrPath, form: str | None) -> DestinationPath:
    if form is not None and form not in FORMS:
        raise CacheDoctorError(f"Unknown form {form!r}. Use {', '.join(FORMS)}.")
    if is_url(os.fspath(destination)):
        raise CacheDoctorError("DEST is a URL. `cachedoctor push` writes to a store.")
    if os.fspath(destination) == STANDARD_STREAM:
        if form == FOLDER or sys.stdout.isatty():
            raise CacheDoctorError("Standard output takes a packed cache. Pipe it, or name a file.")
        return DestinationPath(STANDARD_STREAM, form or TAR)
    path = path_argument("DEST", destination)
    name = os.path.basename(path).lower()
    by_name = next((known for suffix, known in _BY_SUFFIX.items() if name.endswith(suffix)), None)
    if form is None and os.path.isdir(path):
        return DestinationPath(path, FOLDER)
    if form in (None, TAR) and not by_name and name.endswith(_NOT_WRITTEN):
        raise CacheDoctorError(
            f"{path} is named as a kind of archive that is not written. End it with .tar.zst, "
            ".tar.gz or .tar, or pass --as folder."
        )
    named = by_name if form in (None, TAR) else None
    return DestinationPath(path, named or form or FOLDER, _state(path))


def _state(path: str) -> tuple[int, ...]:
    try:
        status = os.lstat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_destination(dest: DestinationPath, trees: list[CacheTree]) -> None:
    path = dest.path
    if path == STANDARD_STREAM:
        return
    if os.path.lexists(path):
        _check_existing(dest)
    if os.pardir in path.split(os.sep):
        raise CacheDoctorError(f"{path} leads through a folder that does not exist.")
    if marker := find_keep_marker(path):
        raise CacheDoctorError(f"{marker} keeps {path} as it is. Choose another DEST.")
    own = files.identity(path)
    around = {own, *identities_above(path)}
    for tree in trees:
        source = paths.display_path(tree.path)
        if not around.isdisjoint(tree.identities):
            inner, outer = path, source
        elif own in identities_above(source):
            inner, outer = source, path
        else:
            continue
        raise CacheDoctorError(
            f"{inner} is inside {outer}. Choose a DEST apart from every SRC, or repair in place "
            "with `cachedoctor fix`."
        )


def check_again(dest: DestinationPath) -> None:
    """Check the destination again if it has changed since the command began.

    Packing takes a while, in which something else may have been written there.
    """
    checked = dest.seen
    while (state := _state(dest.path)) not in (checked, ()):
        _check_existing(dest)
        checked = state


def _check_existing(dest: DestinationPath) -> None:
    path = dest.path
    if dest.form == FOLDER:
        if not os.path.isdir(path):
            raise CacheDoctorError(
                f"{path} is not a folder. Give a folder, new or existing, as DEST."
            )
        return
    if os.path.islink(path) or not os.path.isfile(path):
        raise CacheDoctorError(f"{path} is not a regular file. Name one, or `-`, as DEST.")
    if not dest.has_content:
        return
    wanted = {MEGA: unpack.BLOB, OCI: unpack.IMAGE}.get(dest.form, unpack.ARCHIVE)
    if why := replacing.why_kept(path, wanted):
        raise CacheDoctorError(
            f"{path} {why}, so it is not replaced. Choose another DEST, or move that file away."
        )


def check_not_a_source(dest: DestinationPath, sources: list[str]) -> None:
    """Raise if the destination is one of the sources.

    A packed DEST is replaced and not merged, so it would lose its root and its foreign files.
    """
    named = (path for path in sources if path != STANDARD_STREAM)
    if dest.path != STANDARD_STREAM and files.identity(dest.path) in map(files.identity, named):
        raise CacheDoctorError(f"{dest.path} is a SRC too. Write to a new file, and rename that.")
