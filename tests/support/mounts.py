"""Real file systems with real limits. Most need root."""

import contextlib
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("passthrough.c")
IMAGE = 'truncate -s 64M "$0.img" && '
RECIPES = {
    "exfat": IMAGE + 'mkfs.exfat "$0.img" && mount -t exfat-fuse -o loop "$0.img" "$0"',
    "ntfs": IMAGE + 'mkntfs -F -Q "$0.img" && lowntfs-3g -o ignore_case "$0.img" "$0"',
    "btrfs": 'truncate -s 200M "$0.img" && mkfs.btrfs -q "$0.img" && mount -o loop "$0.img" "$0"',
    "tmpfs": 'mount -t tmpfs -o "$OPTIONS" tmpfs "$0"',
    "bind": 'mount --bind "$FOLDER" "$0" && mount -o "remount,bind,$OPTIONS" "$0"',
    "overlay": 'mount -t overlay -o "$OPTIONS" overlay "$0"',
    "passthrough": (
        'cc -O2 "$SOURCE" $(pkg-config --cflags --libs fuse3) -o "$0.fs" && '
        '"$0.fs" -o "max_threads=128,max_idle_threads=128${OPTIONS:+,$OPTIONS}" "$0"'
    ),
}


class CannotMount(Exception):
    pass


@contextlib.contextmanager
def mounted(kind, point, **settings):
    point.mkdir()
    env = {**os.environ, "SOURCE": str(SOURCE), **{k.upper(): str(v) for k, v in settings.items()}}
    done = subprocess.run(
        ["sh", "-c", RECIPES[kind], point], env=env, capture_output=True, text=True
    )
    if done.returncode:
        raise CannotMount(f"cannot mount {kind} here: {done.stderr.strip()[-200:]}")
    try:
        yield point
    finally:
        if subprocess.run(["umount", "-l", point], capture_output=True).returncode:
            subprocess.run(["fusermount3", "-uz", point], check=True)
