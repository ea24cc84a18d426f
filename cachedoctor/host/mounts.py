"""The file system under a folder."""

import contextlib
import os
import re
import shutil
import sys
from typing import NamedTuple

from cachedoctor.host import paths, settings

_NETWORK = re.compile(
    r"nfs4?|cifs|smb\w*|lustre|gpfs|beegfs|wekafs|ceph|glusterfs|panfs|afs|9p|unc"
    r"|fuse\.(sshfs|glusterfs|ceph\S*|gcsfuse|s3fs|juicefs|rclone|blobfuse2?|mountpoint\S*|daos)"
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


def find_in_table(path: str, table: str) -> tuple[str, str]:
    """Mount point and type for a real path, from the text of /proc/self/mounts."""
    best = ("", "")
    for fields in (line.split() for line in table.splitlines()):
        if len(fields) >= 3:
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[1])
            if (path + "/").startswith(point.rstrip("/") + "/") and len(point) >= len(best[0]):
                best = point, fields[2]
    return best


def mount_of(folder: str) -> Mount:
    real = os.path.realpath(folder)
    if sys.platform == "win32":
        drive = os.path.splitdrive(real)[0]
        remote = drive.startswith("\\\\") and not re.fullmatch(r"\\\\\?\\.:", drive)
        return Mount(drive, "unc" if remote else "", False, shutil.disk_usage(real).free, None)
    point, kind = real, ""
    with contextlib.suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as table:
        point, kind = find_in_table(real, table.read())
    status = os.statvfs(real)
    noexec = bool(status.f_flag & getattr(os, "ST_NOEXEC", 0))
    inodes = status.f_favail if status.f_files else None
    return Mount(point, kind, noexec, status.f_bavail * status.f_frsize, inodes)


def keeps_access_times(folder: str) -> bool:
    """Whether reading a file there is sure to be marked."""
    if sys.platform != "linux":
        return False
    try:
        mount, flags = mount_of(folder), os.statvfs(folder).f_flag
    except OSError:
        return False
    return mount.type in _MARK_READS and not flags & (os.ST_NOATIME | os.ST_RDONLY)


def scratch_home(*, for_torch: bool = False) -> str:
    """A folder where a test compile can be written and loaded."""
    for folder in (settings.temporary_home(), os.path.expanduser("~"), "/var/tmp", "/dev/shm"):
        if for_torch and paths.breaks_compiler(folder):
            continue
        if os.access(folder, os.W_OK) and not mount_of(folder).noexec:
            return folder
    return settings.temporary_home()
