"""TunableOp's result files as a `Kind`. Each file is a root."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cachedoctor.host import files, paths
from cachedoctor.host.folders import Listing
from cachedoctor.host.settings import Home, Location, from_variable
from cachedoctor.model.artifact import Artifact, single_file
from cachedoctor.model.conventions import Conventions
from cachedoctor.model.finding import Finding
from cachedoctor.model.kind import Kind
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.root import Claim, Contents, Evidence, Root, Site

if TYPE_CHECKING:
    from cachedoctor.model.plan import Content

_VARIABLE = "PYTORCH_TUNABLEOP_FILENAME"
_PREFIX = "tunableop_results"
_EXACT_NAME = re.compile(_PREFIX + r"(_full)?[0-9]*\.csv")


class _AppendedTo(Conventions):
    name = "tunableop"

    def why_not_replace(self, path: str) -> str | None:
        from cachedoctor.host import activity

        if activity.is_being_written(path):
            return "A job has it open, and would lose its later results. Try again when it ends."
        return None


class TunableOp(Kind):
    name = "tunableop"
    conventions = _AppendedTo()

    def default_roots(self) -> list[Location]:
        pattern, found_by = _configured_pattern()
        return [Location(path, found_by) for path in _files_of(pattern)]

    def home(self, root: Root | None = None) -> Home | None:
        pattern = _configured_pattern().path
        if root:
            pattern, is_numbered = re.subn(r"[0-9]+(?=\.csv$)", "%d", paths.plain(root.path))
            if not is_numbered:
                return None
        return Home(_files_of(pattern), {_VARIABLE: pattern})

    def find_file_root(self, path: str, site: Site) -> Evidence | None:
        if not site.is_given and not (path.endswith(".csv") and _PREFIX in path):
            return None
        name = os.path.basename(path)
        if not site.is_given and not name.startswith(_PREFIX):
            return None
        return _evidence_in(path, has_exact_name=bool(_EXACT_NAME.fullmatch(name)), site=site)

    def claim(self, root: Root, listing: Listing) -> Claim:
        why = "TunableOp's results take hours to make again"
        artifacts = [
            single_file(listing, n, "tunableop", root.evidence.reason) for n in listing.files
        ]
        return Claim([artifact._replace(kept_because=why) for artifact in artifacts])

    def check_artifact(
        self, contents: Contents, artifact: Artifact, options: ScanOptions
    ) -> Iterator[Finding]:
        from cachedoctor.kinds.tunableop import checks, results

        table = results.parse(files.read(artifact.path, results.MAX_SIZE))
        yield from checks.check_rows(
            artifact.path, table, is_torchs=contents.root.evidence.is_proof
        )
        if table.validators and "tunableop-mismatch" in options.rules:
            yield from checks.check_fit(artifact.path, table, options.interpreter.torch)

    def prepare(self, root: Root, folders: list[str], options: ScanOptions) -> ScanOptions:
        # Ask once, here, and not in every worker.
        if root.evidence.is_proof and "tunableop-mismatch" in options.rules:
            _ = options.interpreter.torch
        return options

    def rewrite(self, contents: Contents, name: str) -> Content:
        from cachedoctor.kinds.tunableop import results

        return results.parse(contents.listing.read(name, results.MAX_SIZE)).clean


def _configured_pattern() -> Location:
    default = Location(paths.on_this_host(_PREFIX + ".csv"), "TunableOp's default")
    return from_variable(_VARIABLE) or default


def _files_of(pattern: str) -> list[str]:
    """torch puts the device's number in place of `%d`, or before the suffix."""
    import glob

    before, marker, after = pattern.partition("%d")
    if not marker:
        before, after = os.path.splitext(pattern)
    matches = sorted(glob.glob(glob.escape(before) + "[0-9]*" + glob.escape(after)))
    return list(
        filter(re.compile(re.escape(before) + "[0-9]+" + re.escape(after)).fullmatch, matches)
    )


def _evidence_in(path: str, *, has_exact_name: bool, site: Site) -> Evidence | None:
    """People keep their own tables of such rows, under such names. torch's has validators."""
    from cachedoctor.kinds.tunableop import results

    try:
        with files.opened(path) as file:
            head = results.parse(file.read(16 << 10))
    except OSError:
        return Evidence("it has torch's name", is_proof=False) if has_exact_name else None
    is_named = has_exact_name or (site.is_given and head.starts_as_torch_does)
    # torch ends every name with the device's number.
    is_numbered = re.search(r"[0-9]\.csv$", path) and head.starts_as_torch_does
    has_validators = any(key.endswith("_VERSION") for key in head.validators)
    if has_validators and (is_named or is_numbered):
        return Evidence("it has TunableOp's validators")
    if is_named:
        return Evidence("it is named or begins as TunableOp's files are", is_proof=False)
    return None


KIND = TunableOp()
