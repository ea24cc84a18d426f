"""TunableOp result files. torch splits each line at commas, with no quoting and no trimming."""

import codecs
import io
import re
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_SIZE = 16 << 20
_NAME = re.compile(r"tunableop_results.*\.csv")
_OPERATOR = re.compile(r"\w{0,99}TunableOp[\w:<>]{0,200}")
_CONTENT = re.compile(r'\s*"?(Validator"?[,;\t]"?[A-Z_]+|\w{1,99}TunableOp_[\w:<>]+"?[,;\t])')
_TIME = re.compile(r"[-+0-9.,eE]*|inf|nan")
_SOLUTION = re.compile(r"Default|[A-Za-z0-9]{1,99}_[^\s]{0,999}[^\s_]")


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
    clean: bytes = b""
    """The file without any of the faults above."""


def has_results_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def _decode(data: bytes) -> tuple[str, str | None]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace"), "UTF-16"
    mark = "a byte order mark" if data.startswith(codecs.BOM_UTF8) else None
    return data.decode("utf-8-sig", "replace"), mark


def looks_like_results(head: bytes) -> bool:
    return _CONTENT.match(_decode(head)[0]) is not None


def parse(data: bytes) -> Results:
    text, fault = _decode(data)
    results = Results()
    faults = {fault} if fault else set()
    kept, seen = [], set()
    for number, raw in enumerate(io.StringIO(text, newline=""), 1):
        line = raw.rstrip("\r\n")
        fields = _fields(line)
        if not fields:
            if line.strip():
                results.malformed.append(number)
            else:
                kept.append("")
            continue
        validator = fields[0] == "Validator" and len(fields) == 3
        if not validator and not _is_result(fields):
            results.malformed.append(number)
            continue
        if ",".join(fields) != line and (validator or not line.startswith(",".join(fields[:3]))):
            faults.add("a spreadsheet's separators, quotes or padding")
        if "\r" in raw and (validator or len(fields) == 3 or raw.endswith("\r")):
            faults.add("CRLF line ends")
        if not validator and not _TIME.fullmatch(",".join(fields[3:])):
            results.bad_times.append(number)
            del fields[3:]
        if validator:
            # The last value of a validator wins, and the first of two results.
            results.validators[fields[1]] = fields[2]
        elif (fields[0], fields[1]) in seen:
            results.duplicates.append(number)
            continue
        else:
            seen.add((fields[0], fields[1]))
            results.rows.append(Row(number, *fields[:3]))
        kept.append(",".join(fields))
    results.encoding_faults = sorted(faults)
    results.clean = "".join(line + "\n" for line in kept).encode()
    return results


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
