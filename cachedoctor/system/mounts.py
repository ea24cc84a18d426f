"""The file system under a folder."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cachedoctor.system import paths, settings

_NETWORK = re.compile(
    r"nfs4?|cifs|smb\w*|lustre|gpfs|beegfs|wekafs|ceph|glusterfs|panfs|afs|9p|unc"
    r"|virtiofs|vboxsf|prl_fs|vmhgfs|ocfs2|gfs2|pvfs2|orangefs|davfs|dtfs|fakeowner"
    r"|fuse\.(sshfs|glusterfs|ceph\S*|gcsfuse|s3fs|juicefs|rclone|blobfuse2?|mountpoint\S*|daos"
    r"|goofys|geesefs|ossfs2?|alluxio\S*|mfs\S*|quobyte|seaweedfs|grpcfuse|osxfs|vmhgfs\S*|dfuse)"
)
# A server's clients read from their own memory, and an overlay never changes an image's layers.
_MARK_READS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs", "tmpfs")


class Mount(NamedTuple):
    point: str
    type: str
    noexec: bool
    free_bytes: int
    free_inodes: int | None

    @property
    def is_network(self) -> bool:
        return _NETWORK.fullmatch(self.type) is not None


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def find_in_table(path: str, table: Iterable[Sequence[str]]) -> tuple[str, str]:
    """Return the mount point and type for a real path. A row begins with source, point and type."""
    best = ("", "")
    for source, point, type, *_ in table:
        if paths.is_within(path, point) and len(point) >= len(best[0]):
            # Some FUSE programs give their name as the source, and not in the type.
            name = re.sub("[#:].*", "", source).lower()
            best = point, f"fuse.{name}" if type == "fuse" else type
    return best


class _Line(NamedTuple):
    """One line of /proc/PID/mountinfo."""

    device: str
    source: str
    """The folder of its file system that it shows."""
    point: str
    options: list[str]
    layers: list[str]
    """The folders that an overlay shows without changing them."""


def _layers(options: str) -> list[str]:
    lists = re.findall(r"(?:^|,)lowerdir\+?=([^,]*)", options)
    return [_unescaped(folder) for value in lists for folder in value.split(":") if folder]


def _read_mounts(process: int | str) -> list[_Line]:
    with contextlib.suppress(OSError), open(f"/proc/{process}/mountinfo", "rb") as table:
        rows = (os.fsdecode(line).split() for line in table)
        return [
            _Line(r[2], _unescaped(r[3]), _unescaped(r[4]), r[5].split(","), _layers(r[-1]))
            for r in rows
        ]
    return []


def _on_disk(folder: str, lines: list[_Line]) -> tuple[str, str]:
    """Return a folder's device, and its path within that file system."""
    real = os.path.realpath(folder)
    around = [line for line in reversed(lines) if paths.is_within(real, line.point)]
    if not around:
        return "", real
    here = max(around, key=lambda line: len(line.point))
    inside = os.path.join(here.source, os.path.relpath(real, here.point))
    return here.device, os.path.normpath(inside)


def path_on_disk(folder: str) -> str:
    """Return a folder's path within its file system, which is the same through every mount."""
    return _on_disk(folder, _read_mounts("self"))[1]


def noatime_mount(folder: str, processes: Iterable[int]) -> str | None:
    """Find another mount of a folder through which a read leaves the access time unchanged.

    Our own mounts are searched, and those of `processes`.
    """
    real, own = os.path.realpath(folder), _read_mounts("self")
    device, inside = _on_disk(folder, own)
    for line in (*own, *(theirs for pid in processes for theirs in _read_mounts(pid))):
        shows_it = line.device == device and paths.overlap(line.source, inside)
        # A container or a service may have all of a disk read-only, and its cache on top of that.
        if shows_it and line.source != "/" and {"ro", "noatime"}.intersection(line.options):
            return line.point
        if any(layer != "/" and paths.overlap(layer, real) for layer in line.layers):
            return line.point
    return None


def mount_of(folder: str) -> Mount:
    real = os.path.realpath(folder)
    if sys.platform == "win32":
        drive = os.path.splitdrive(real)[0]
        remote = drive.startswith("\\\\") and not re.fullmatch(r"\\\\\?\\.:", drive)
        return Mount(drive, "unc" if remote else "", False, shutil.disk_usage(real).free, None)
    import psutil

    point, kind = real, ""
    with contextlib.suppress(OSError):
        point, kind = find_in_table(real, psutil.disk_partitions(all=True))
    status = os.statvfs(real)
    noexec = bool(status.f_flag & getattr(os, "ST_NOEXEC", 0))
    inodes = status.f_favail if status.f_files else None
    return Mount(point, kind, noexec, status.f_bavail * status.f_frsize, inodes)


def keeps_access_times(folder: str) -> bool:
    """Tell whether reading a file in a folder is sure to update its access time."""
    if sys.platform != "linux":
        return False
    try:
        mount, flags = mount_of(folder), os.statvfs(folder).f_flag
    except OSError:
        return False
    return mount.type in _MARK_READS and not flags & (os.ST_NOATIME | os.ST_RDONLY)


def scratch_parent(*, for_torch: bool = False) -> str:
    """Return a folder where a test compile can be written and loaded."""
    for folder in (settings.temp_dir(), os.path.expanduser("~"), "/var/tmp", "/dev/shm"):
        if for_torch and paths.breaks_compiler(folder):
            continue
        if os.access(folder, os.W_OK) and not mount_of(folder).noexec:
            return folder
    return settings.temp_dir()
