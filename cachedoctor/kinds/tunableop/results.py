"""TunableOp result files. torch splits each line at commas, with no quoting and no trimming."""

import codecs
import io
import re
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_SIZE = 16 << 20
_OPERATOR = re.compile(r"\w{0,99}TunableOp[\w:<>]{0,200}")
_CONTENT = re.compile(r'\s*"?(Validator"?[,;\t]"?[A-Z_]+|\w{1,99}TunableOp_[\w:<>]+"?[,;\t])')
_BLAS_LOG = "BLAS_PARAMS"
_TIME = re.compile(r"[-+0-9.,eE]*|inf|nan")
_SOLUTION = re.compile(r"Default|[A-Za-z0-9]{1,99}_[^\s]{0,999}[^\s_]")
CRLF = "CRLF line ends"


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
    encoding_faults: list[str] = field(default_factory=list)
    """How the file was saved, where torch on Linux then refuses it."""
    starts_as_torch_does: bool = False
    """Whether the first row is a validator or an operation."""
    clean: bytes = b""
    """The file without any of the faults above."""


def _decode(data: bytes) -> tuple[str, str | None]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace"), "UTF-16"
    mark = "a byte order mark" if data.startswith(codecs.BOM_UTF8) else None
    return data.decode("utf-8-sig", "surrogateescape"), mark


def parse(data: bytes) -> Results:
    text, fault = _decode(data)
    reader = _RowReader({fault} if fault else set())
    for number, raw in enumerate(io.StringIO(text, newline=""), 1):
        reader.read(number, raw)
    results = reader.results
    results.starts_as_torch_does = _CONTENT.match(text) is not None
    results.encoding_faults = sorted(reader.faults)
    results.clean = "".join(line + "\n" for line in reader.kept).encode("utf-8", "surrogateescape")
    return results


class _RowReader:
    def __init__(self, faults: set[str]) -> None:
        self.results = Results()
        self.faults = faults
        self.kept: list[str] = []
        self._seen: set[tuple[str, str]] = set()

    def read(self, number: int, raw: str) -> None:
        line = raw.rstrip("\r\n")
        fields = _fields(line)
        if not line.strip():
            self.kept.append("")
        elif len(fields) == 3 and fields[0] == "Validator":
            self._note_form(raw, fields, is_exact=",".join(fields) == line)
            # The last value of a validator wins, and the first of two results.
            self.results.validators[fields[1]] = fields[2]
            self.kept.append(",".join(fields))
        elif _is_result(fields):
            self._note_form(raw, fields, is_exact=line.startswith(",".join(fields[:3])))
            self._read_result(number, line, fields)
        else:
            self.results.malformed.append(number)

    def _note_form(self, raw: str, fields: list[str], *, is_exact: bool) -> None:
        if not is_exact:
            self.faults.add("a spreadsheet's separators, quotes or padding")
        # After a time, a carriage return does no harm.
        if "\r" in raw and (len(fields) == 3 or raw.endswith("\r")):
            self.faults.add(CRLF)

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
