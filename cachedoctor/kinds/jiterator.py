"""The kernels that torch compiles with NVRTC for eager operations, such as `torch.prod`.

An entry is one bare binary, whose name is its key. torch renames it before it has closed it, so a
kill can leave a short file, on which the driver fails until the file is gone.
"""

import re

from cachedoctor.core.finding import Finding, damaged
from cachedoctor.core.location import CacheLocation
from cachedoctor.core.model import Entry
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.requirements import Requirements
from cachedoctor.kinds.shared_checks import check_binary, gpu_requirements
from cachedoctor.kinds.single_files import SingleFiles
from cachedoctor.system import files
from cachedoctor.system.folders import Listing
from cachedoctor.system.settings import user_cache_folder

_NAME = (
    r"(?P<name>\w+)_arch(?P<major>[0-9]+)\.(?P<minor>[0-9])_nvrtc[0-9]+\.[0-9]+"
    r"_(sass|ptx)_[0-9]+_[0-9a-f]{40}"
)


class Jiterator(SingleFiles):
    name, title = "jiterator", "torch's jiterator"
    location = CacheLocation(
        "jiterator", "PYTORCH_KERNEL_CACHE_PATH", "torch/kernels", base=user_cache_folder
    )
    file, temporary = _NAME, _NAME + "_tmp_[0-9]+"

    def target_of(self, match: re.Match[str]) -> str:
        return f"cuda:sm_{match['major']}{match['minor']}"

    def check_file(self, listing: Listing, name: str, options: ScanOptions) -> Finding | None:
        if name.split("_")[-3] == "sass":
            return check_binary("binary-corrupt", listing, name, options)
        is_whole = _is_whole_ptx(listing.read(name, files.MAX_TEXT))
        return None if is_whole else damaged("binary-corrupt", listing, name, "is cut short")

    def requirements(self, entry: Entry) -> Requirements:
        """Require the GPU, and the torch whose source the name hashes."""
        return gpu_requirements(entry, assumed=["torch"])


def _is_whole_ptx(text: bytes) -> bool:
    return b".entry " in text and text.count(b"{") == text.count(b"}") > 0


KIND = Jiterator()
