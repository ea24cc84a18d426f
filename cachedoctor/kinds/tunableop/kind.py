"""TunableOp's result files as a `Kind`. Each file is a root."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cachedoctor.host import files, paths
from cachedoctor.host.folders import Listing
from cachedoctor.host.settings import Location, from_variable
from cachedoctor.model.artifact import Artifact, single_file
from cachedoctor.model.conventions import Conventions
from cachedoctor.model.finding import Finding
from cachedoctor.model.kind import Kind
from cachedoctor.model.options import ScanOptions
from cachedoctor.model.root import Claim, Contents, Evidence, Root, Site

if TYPE_CHECKING:
    from cachedoctor.model.plan import Content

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
        import glob

        default = Location(paths.on_this_host(_PREFIX + ".csv"), "TunableOp's default")
        path, found_by = from_variable("PYTORCH_TUNABLEOP_FILENAME") or default
        # torch puts the device's number in place of `%d`, or before the suffix.
        before, marker, after = path.partition("%d")
        if not marker:
            before, after = os.path.splitext(path)
        matches = sorted(glob.glob(glob.escape(before) + "[0-9]*" + glob.escape(after)))
        exact = re.compile(re.escape(before) + "[0-9]+" + re.escape(after))
        return [Location(match, found_by) for match in matches if exact.fullmatch(match)]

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

    def rewrite(self, contents: Contents, name: str) -> tuple[str, Content]:
        from cachedoctor.kinds.tunableop import results

        return name, results.parse(contents.listing.read(name, results.MAX_SIZE)).clean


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
