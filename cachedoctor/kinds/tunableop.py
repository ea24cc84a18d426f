"""TunableOp's result files, each of which is a root. torch splits a line at commas, unquoted."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cachedoctor import words
from cachedoctor.core.finding import Finding, Rewrite, finding
from cachedoctor.core.location import CacheLocation, JobSettings
from cachedoctor.core.model import Entry, Evidence, Kind, Position, Root, ScannedDirectory
from cachedoctor.core.options import ScanOptions
from cachedoctor.core.protocols import HasFileRoots, PreparesChecks
from cachedoctor.core.rules import Severity
from cachedoctor.core.write_protocol import WriteProtocol
from cachedoctor.system import files, paths, processes
from cachedoctor.system.folders import Names
from cachedoctor.system.interpreter import Torch
from cachedoctor.system.settings import ConfiguredPath, from_variable

MAX_SIZE = 16 << 20
_OPERATOR = re.compile(r"\w{0,99}TunableOp[\w:<>]{0,200}")
_CONTENT = re.compile(r'\s*"?(Validator"?[,;\t]"?[A-Z_]+|\w{1,99}TunableOp_[\w:<>]+"?[,;\t])')
_BLAS_LOG = "BLAS_PARAMS"
_TIME = re.compile(r"[-+0-9.,eE]*|inf|nan")
_SOLUTION = re.compile(r"Default|[A-Za-z0-9]{1,99}_[^\s]{0,999}[^\s_]")
CRLF = "CRLF line ends"
_PREFIX = "tunableop_results"
_EXACT_NAME = re.compile(_PREFIX + r"(_full)?[0-9]*\.csv")
_MAX_LINES = 1000
_NOUNS = {"tunableop": "TunableOp file"}


class Row(NamedTuple):
    line: int
    operator: str
    parameters: str
    solution: str


@dataclass
class Results:
    validators: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    malformed: list[int] = field(default_factory=list)
    bad_times: list[int] = field(default_factory=list)
    """torch uses these rows all the same."""
    duplicates: list[int] = field(default_factory=list)
    encoding_errors: list[str] = field(default_factory=list)
    """How the file was saved, where torch on Linux then refuses it."""
    starts_as_torch_does: bool = False
    """Whether the first row is a validator or an operation."""
    clean: bytes = b""
    """The file without any of the defects above."""


def _decode(data: bytes) -> tuple[str, str | None]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace"), "UTF-16"
    mark = "a byte order mark" if data.startswith(codecs.BOM_UTF8) else None
    return data.decode("utf-8-sig", "surrogateescape"), mark


def parse(data: bytes) -> Results:
    text, encoding = _decode(data)
    reader = _RowReader({encoding} if encoding else set())
    for number, raw in enumerate(io.StringIO(text, newline=""), 1):
        reader.read(number, raw)
    results = reader.results
    results.starts_as_torch_does = _CONTENT.match(text) is not None
    results.encoding_errors = sorted(reader.encoding_errors)
    results.clean = "".join(line + "\n" for line in reader.kept).encode("utf-8", "surrogateescape")
    return results


class _RowReader:
    def __init__(self, encoding_errors: set[str]) -> None:
        self.results = Results()
        self.encoding_errors = encoding_errors
        self.kept: list[str] = []
        self._seen: set[tuple[str, str]] = set()

    def read(self, number: int, raw: str) -> None:
        line = raw.rstrip("\r\n")
        fields = _fields(line)
        if not line.strip():
            self.kept.append("")
        elif len(fields) == 3 and fields[0] == "Validator":
            self._note_format(raw, fields, is_exact=",".join(fields) == line)
            # The last value of a validator wins, and the first of two results.
            self.results.validators[fields[1]] = fields[2]
            self.kept.append(",".join(fields))
        elif _is_result(fields):
            self._note_format(raw, fields, is_exact=line.startswith(",".join(fields[:3])))
            self._read_result(number, line, fields)
        else:
            self.results.malformed.append(number)

    def _note_format(self, raw: str, fields: list[str], *, is_exact: bool) -> None:
        if not is_exact:
            self.encoding_errors.add("a spreadsheet's separators, quotes or padding")
        # After a time, a carriage return does no harm.
        if "\r" in raw and (len(fields) == 3 or raw.endswith("\r")):
            self.encoding_errors.add(CRLF)

    def _read_result(self, number: int, line: str, fields: list[str]) -> None:
        # With PYTORCH_TUNABLEOP_BLAS_LOG a last field follows the time, and holds commas.
        if len(fields) > 4 and fields[4].startswith(_BLAS_LOG):
            fields = [*fields[:4], line[line.index(_BLAS_LOG) :]]
        elif not _TIME.fullmatch(",".join(fields[3:])):
            self.results.bad_times.append(number)
            fields = fields[:3]
        if (fields[0], fields[1]) in self._seen:
            self.results.duplicates.append(number)
            return
        self._seen.add((fields[0], fields[1]))
        self.results.rows.append(Row(number, *fields[:3]))
        self.kept.append(",".join(fields))


def _fields(line: str) -> list[str]:
    separator = re.search("[,;\t]", line)
    fields = [part.strip().strip('"') for part in line.split(separator[0] if separator else ",")]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _is_result(fields: list[str]) -> bool:
    if len(fields) < 3 or not _OPERATOR.fullmatch(fields[0]) or not fields[1]:
        return False
    return _SOLUTION.fullmatch(fields[2]) is not None


class _AppendedTo(WriteProtocol):
    name = "tunableop"

    def why_not_replace(self, path: str) -> str | None:
        if processes.is_being_written(path):
            return "A job has it open, and would lose its later results. Try again when it ends."
        return None


def _matching_files(pattern: str) -> list[str]:
    """Find the result files that match a pattern.

    torch puts the device's number in place of `%d`, or before the suffix.
    """
    import glob

    before, marker, after = pattern.partition("%d")
    if not marker:
        before, after = os.path.splitext(pattern)
    matches = sorted(glob.glob(glob.escape(before) + "[0-9]*" + glob.escape(after)))
    return list(
        filter(re.compile(re.escape(before) + "[0-9]+" + re.escape(after)).fullmatch, matches)
    )


def _evidence_in(path: str, *, has_exact_name: bool, position: Position) -> Evidence | None:
    """Return the evidence that a file is TunableOp's, if there is any.

    People keep their own tables of such rows, under such names. torch's file has validators.
    """

    try:
        with files.opened(path) as file:
            head = parse(file.read(16 << 10))
    except OSError:
        return Evidence("it has torch's name", is_proof=False) if has_exact_name else None
    is_named = has_exact_name or (position.is_given and head.starts_as_torch_does)
    # torch ends every name with the device's number.
    is_numbered = re.search(r"[0-9]\.csv$", path) and head.starts_as_torch_does
    has_validators = any(key.endswith("_VERSION") for key in head.validators)
    if has_validators and (is_named or is_numbered):
        return Evidence("it has TunableOp's validators")
    if is_named:
        return Evidence("it is named or begins as TunableOp's files are", is_proof=False)
    return None


def check_rows(path: str, results: Results, *, is_torchs: bool) -> Iterator[Finding]:
    if results.malformed and not (results.validators or results.rows):
        # A list of untuned operations starts so too.
        severity: Severity = "info" if results.starts_as_torch_does else "warning"
        yield finding("unknown-format", path, "It holds no TunableOp results.", severity=severity)
    if not (results.rows or results.malformed):
        # torch writes the validators as it starts, and a job may have no matmul to tune.
        advice = "If a job was to tune, run it again with PYTORCH_TUNABLEOP_ENABLED=1."
        level: Severity = "info" if results.validators else "warning"
        yield finding(
            "tunableop-corrupt", path, "It holds no result.", severity=level, advice=advice
        )
    if results.rows and "PT_VERSION" not in results.validators:
        yield finding("tunableop-mismatch", path, "With no PT_VERSION validator, torch ignores it.")
    if is_torchs:
        yield from _check_format(path, results)


def _check_format(path: str, results: Results) -> Iterator[Finding]:
    fix = Rewrite(os.path.basename(path), results.clean)
    for encoding in results.encoding_errors:
        if os.name != "nt" or encoding != CRLF:
            message = f"It was saved with {encoding}, so torch ignores its results."
            yield finding("tunableop-corrupt", path, message, fix=fix)
    bad_rows: list[tuple[list[int], str, Severity]] = [
        (results.malformed, "A malformed row.", "error"),
        (results.duplicates, "A repeated row. torch uses the first.", "warning"),
        (results.bad_times, "Its time is not a number. torch uses the rest.", "warning"),
    ]
    for lines, message, severity in bad_rows:
        for line in lines[:_MAX_LINES]:
            yield finding("tunableop-corrupt", path, message, fix=fix, line=line, severity=severity)


def check_compatibility(path: str, results: Results, torch: Torch | None) -> Iterator[Finding]:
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
        in_file, on_host = results.validators.get(key, "absent"), host.get(key, "absent")
        if in_file != on_host and (torch.validators or not on_host.startswith(in_file + ".")):
            message = (
                f"{key} is {in_file} in the file and {on_host} here, so torch ignores the file."
            )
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


class _TunableOpLocation(CacheLocation):
    """The location of TunableOp's files. The variable holds the pattern of their names."""

    path_pattern = "tunableop"

    def configured(
        self, environment: Mapping[str, str] = os.environ, cwd: str = ""
    ) -> ConfiguredPath:
        chosen = from_variable(self.variable, environment=environment, cwd=cwd)
        return chosen or ConfiguredPath(paths.abspath(_PREFIX + ".csv"), "TunableOp's default")

    def default_roots(self) -> list[ConfiguredPath]:
        pattern, found_by = self.configured()
        return [ConfiguredPath(path, found_by) for path in _matching_files(pattern)]

    def settings_for(self, path: str | None = None) -> JobSettings | None:
        pattern = re.sub(r"[0-9]+(?=\.csv$)", "%d", path) if path else self.configured().path
        return (
            None
            if pattern == path
            else JobSettings(_matching_files(pattern), {self.variable: pattern})
        )

    def running_job(self, path: str, libraries: Sequence[str] = ()) -> None:
        return None


class TunableOp(Kind, HasFileRoots, PreparesChecks):
    name, title = "tunableop", "TunableOp"
    location = _TunableOpLocation("TunableOp", "PYTORCH_TUNABLEOP_FILENAME")
    location.folder_name = ""
    nouns = _NOUNS
    write_protocol = _AppendedTo()

    def detect(self, directory: Names, position: Position) -> None:
        return None

    def detect_file(self, path: str, position: Position) -> Evidence | None:
        if not position.is_given and not (path.endswith(".csv") and _PREFIX in path):
            return None
        name = os.path.basename(path)
        if not position.is_given and not name.startswith(_PREFIX):
            return None
        is_exact = bool(_EXACT_NAME.fullmatch(name))
        return _evidence_in(path, has_exact_name=is_exact, position=position)

    def entries(self, directory: ScannedDirectory) -> Iterator[Entry]:
        why, evidence = "TunableOp's results take hours to make again", directory.root.evidence
        for name in directory.listing.files:
            yield Entry(directory, [name], "tunableop", evidence.reason, pinned_reason=why)

    def prepare(self, root: Root, folders: list[str], options: ScanOptions) -> ScanOptions:
        # Ask once, here, and not in every worker.
        if root.evidence.is_proof and "tunableop-mismatch" in options.rules:
            _ = options.interpreter.torch
        return options

    def check(
        self, entry: Entry, directory: ScannedDirectory, options: ScanOptions
    ) -> Iterator[Finding]:
        table = parse(files.read(entry.path, MAX_SIZE))
        yield from check_rows(entry.path, table, is_torchs=entry.root.evidence.is_proof)
        if table.validators and "tunableop-mismatch" in options.rules:
            yield from check_compatibility(entry.path, table, options.interpreter.torch)


KIND = TunableOp()
