"""The kernels that torch compiles with NVRTC for eager operations, such as `torch.prod`.

An entry is one bare binary, whose name is its key. torch renames it before it has closed it, so a
kill can leave a short file, on which the driver fails until the file is gone.
"""

import re
from collections.abc import Iterator

from cachedoctor.core.checks import temporary_file
from cachedoctor.core.finding import Finding, damaged
from cachedoctor.core.location import CacheLocation
from cachedoctor.core.model import Entry, Evidence, Kind, Position, Role, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import Portable
from cachedoctor.core.requirements import Requirements
from cachedoctor.kinds.shared_checks import check_binary, gpu_requirements
from cachedoctor.system import files
from cachedoctor.system.folders import Names

_NAME = re.compile(
    r"(?P<kernel>\w+)_arch(?P<major>[0-9]+)\.(?P<minor>[0-9])_nvrtc[0-9]+\.[0-9]+"
    r"_(?P<form>sass|ptx)_[0-9]+_[0-9a-f]{40}(?P<temporary>_tmp_[0-9]+)?"
)


class Jiterator(Kind, Portable):
    name, title = "jiterator", "torch's jiterator"
    location = CacheLocation(
        "jiterator", "PYTORCH_KERNEL_CACHE_PATH", "torch/kernels", follows_xdg=True
    )
    is_recorded = False

    def detect(self, directory: Names, position: Position) -> Evidence | None:
        named = (name for name in directory.others if "_nvrtc" in name and _NAME.fullmatch(name))
        return next((Evidence(f"{name} is named as torch names a kernel") for name in named), None)

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        for match in filter(None, map(_NAME.fullmatch, sorted(directory.listing.files))):
            if match["temporary"]:
                yield temporary_file(directory, match[0])
                continue
            yield Entry(
                directory,
                [match[0]],
                "kernel",
                "its name holds a kernel, a GPU, a version of NVRTC and a hash",
                Role.KERNEL,
                name=match["kernel"],
                target=f"cuda:sm_{match['major']}{match['minor']}",
                is_interchangeable=True,
            )

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        listing, match = directory.listing, _NAME.fullmatch(entry.id)
        if match and match["form"] == "sass":
            yield from filter(None, [check_binary("binary-corrupt", listing, entry.id, options)])
        elif not _is_whole_ptx(listing.read(entry.id, files.MAX_TEXT)):
            yield damaged("binary-corrupt", listing, entry.id, "is cut short")

    def requirements(self, entry: Entry) -> Requirements:
        """Require the GPU, and the torch whose source the name hashes."""
        return gpu_requirements(entry, assumed=["torch"])


def _is_whole_ptx(text: bytes) -> bool:
    return b".entry " in text and text.count(b"{") == text.count(b"}") > 0


KIND = Jiterator()
