"""Helper libraries that have a path in the cache compiled into them."""

import contextlib
import os
import re

from cachedoctor.formats.elf import Elf
from cachedoctor.hook.cachedoctor_hook import split_path
from cachedoctor.host import files, paths
from cachedoctor.kinds.triton.versions import scheme_of_key
from cachedoctor.model.finding import Finding, Remove, finding
from cachedoctor.model.root import Contents

_KEY_IN_PATH = re.compile(rb"/([\w-]{32,64})(?=[/:\0])")


def check_root(contents: Contents, name: str) -> Finding | None:
    """Some launchers open their kernel, or link another helper, by an absolute path."""
    data = contents.listing.read(name, files.MAX_BINARY)
    if not _KEY_IN_PATH.search(data):
        return None
    home, job_home = os.path.dirname(contents.listing.path), split_path(contents.job_folder)[0]
    with contextlib.suppress(ValueError):
        library = Elf(data)
        # Paths in debugging information are never opened.
        strings = b"\0".join([library.named(".rodata"), library.named(".dynstr"), b""])
        for match in _KEY_IN_PATH.finditer(strings):
            key = match[1].decode()
            start = max(strings.rfind(end, 0, match.start()) for end in (b"\0", b":")) + 1
            old = os.fsdecode(strings[start : match.start()])
            is_entry = scheme_of_key(key) and os.path.isdir(os.path.join(home, key))
            if is_entry and old.startswith("/") and not paths.same_folder(old, job_home):
                message = f"It has {old} compiled into it. Triton will build it again."
                old_root = contents.root.top.old_place(os.path.join(home, key), f"{old}/{key}")
                fix = Remove(name, costs_a_compile=True)
                path = contents.listing.child(name)
                return finding("library-stale", path, message, fix=fix, old_root=old_root)
    return None
