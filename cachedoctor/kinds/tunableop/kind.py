"""TunableOp's result files. Each file is a root."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cachedoctor import words
from cachedoctor.core.entry import Artifact, single_file
from cachedoctor.core.finding import Finding, Rewrite, finding
from cachedoctor.core.kind import Kind
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.root import Claim, Contents, Evidence, Root, Site
from cachedoctor.core.rules import Severity
from cachedoctor.core.write_protocol import WriteProtocol
from cachedoctor.kinds.tunableop.results import Results
from cachedoctor.system import files, paths
from cachedoctor.system.folders import Listing
from cachedoctor.system.interpreter import Torch
from cachedoctor.system.settings import ConfiguredPath, JobSettings, from_variable

if TYPE_CHECKING:
    from cachedoctor.core.plan import Content

_VARIABLE = "PYTORCH_TUNABLEOP_FILENAME"
_PREFIX = "tunableop_results"
_EXACT_NAME = re.compile(_PREFIX + r"(_full)?[0-9]*\.csv")
_MAX_LINES = 1000


class _AppendedTo(WriteProtocol):
    name = "tunableop"

    def why_not_replace(self, path: str) -> str | None:
        from cachedoctor.system import processes

        if processes.is_being_written(path):
            return "A job has it open, and would lose its later results. Try again when it ends."
        return None


class TunableOp(Kind):
    name = "tunableop"
    conventions = _AppendedTo()

    def default_roots(self) -> list[ConfiguredPath]:
        pattern, found_by = _configured_pattern()
        return [ConfiguredPath(path, found_by) for path in _files_of(pattern)]

    def home(self, root: Root | None = None) -> JobSettings | None:
        pattern = _configured_pattern().path
        if root:
            pattern, is_numbered = re.subn(r"[0-9]+(?=\.csv$)", "%d", paths.display_path(root.path))
            if not is_numbered:
                return None
        return JobSettings(_files_of(pattern), {_VARIABLE: pattern})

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
        from cachedoctor.kinds.tunableop import results

        table = results.parse(files.read(artifact.path, results.MAX_SIZE))
        yield from check_rows(artifact.path, table, is_torchs=contents.root.evidence.is_proof)
        if table.validators and "tunableop-mismatch" in options.rules:
            yield from check_fit(artifact.path, table, options.interpreter.torch)

    def prepare(self, root: Root, folders: list[str], options: ScanOptions) -> ScanOptions:
        # Ask once, here, and not in every worker.
        if root.evidence.is_proof and "tunableop-mismatch" in options.rules:
            _ = options.interpreter.torch
        return options

    def rewrite(self, contents: Contents, name: str) -> Content:
        from cachedoctor.kinds.tunableop import results

        return results.parse(contents.listing.read(name, results.MAX_SIZE)).clean


def _configured_pattern() -> ConfiguredPath:
    default = ConfiguredPath(paths.abspath(_PREFIX + ".csv"), "TunableOp's default")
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


def check_rows(path: str, results: Results, *, is_torchs: bool) -> Iterator[Finding]:
    if results.malformed and not (results.validators or results.rows):
        # A list of untuned operations starts so too.
        severity: Severity = "info" if results.starts_as_torch_does else "warning"
        yield finding("unknown-format", path, "It holds no TunableOp results.", severity=severity)
    if not (results.rows or results.malformed):
        # torch writes the validators as it starts, and a job may have no matmul to tune.
        cure = "If a job was to tune, run it again with PYTORCH_TUNABLEOP_ENABLED=1."
        level: Severity = "info" if results.validators else "warning"
        yield finding("tunableop-corrupt", path, "It holds no result.", severity=level, cure=cure)
    if results.rows and "PT_VERSION" not in results.validators:
        yield finding("tunableop-mismatch", path, "With no PT_VERSION validator, torch ignores it.")
    if is_torchs:
        yield from _check_form(path, results)


def _check_form(path: str, results: Results) -> Iterator[Finding]:
    fix = Rewrite(os.path.basename(path))
    for fault in results.encoding_faults:
        if os.name != "nt" or "CRLF" not in fault:
            message = f"It was saved with {fault}, so torch ignores its results."
            yield finding("tunableop-corrupt", path, message, fix=fix)
    faults: list[tuple[list[int], str, Severity]] = [
        (results.malformed, "A malformed row.", "error"),
        (results.duplicates, "A repeated row. torch uses the first.", "warning"),
        (results.bad_times, "Its time is not a number. torch uses the rest.", "warning"),
    ]
    for lines, message, severity in faults:
        for line in lines[:_MAX_LINES]:
            yield finding("tunableop-corrupt", path, message, fix=fix, line=line, severity=severity)


def check_fit(path: str, results: Results, torch: Torch | None) -> Iterator[Finding]:
    if "PT_VERSION" not in results.validators:
        return
    if torch is None:
        message = "Validators were not compared: the interpreter has no torch. Pass --python."
        yield finding("tunableop-mismatch", path, message, severity="info")
        return
    # Without a GPU, torch can tell its own version and no other validator.
    host = torch.validators or {"PT_VERSION": torch.version.partition("+")[0].partition("a")[0]}
    keys = host.keys() | results.validators.keys() if torch.validators else host.keys()
    for key in sorted(keys):
        theirs, ours = results.validators.get(key, "absent"), host.get(key, "absent")
        if theirs != ours and (torch.validators or not ours.startswith(theirs + ".")):
            message = f"{key} is {theirs} in the file and {ours} here, so torch ignores the file."
            yield finding("tunableop-mismatch", path, message)
    yield from _check_tf32(path, results, tf32=torch.tf32)


def _check_tf32(path: str, results: Results, *, tf32: bool) -> Iterator[Finding]:
    used, idle = ("_tf32_", "_float_") if tf32 else ("_float_", "_tf32_")
    present = {(row.operator, row.parameters) for row in results.rows}
    alone = [
        row
        for row in results.rows
        if idle in row.operator
        and (row.operator.replace(idle, used), row.parameters) not in present
    ]
    if alone:
        message = (
            f"{words.count(len(alone), idle.strip('_') + ' row')} serve only with TF32 "
            f"{'off' if tf32 else 'on'}. It is {'on' if tf32 else 'off'} here unless the job sets "
            "torch.backends.cuda.matmul.allow_tf32."
        )
        yield finding("tunableop-mismatch", path, message, severity="warning", line=alone[0].line)
