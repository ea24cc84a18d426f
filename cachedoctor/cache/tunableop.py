"""TunableOp result files. torch splits each line at commas, with no quoting and no trimming."""

import codecs
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_NAME = re.compile(r"tunableop_results.*\.csv")
_OPERATOR = re.compile(r"\w*TunableOp\w*")
_CONTENT = re.compile(r'^"?(Validator"?[,;\t]"?[A-Z_]+|\w+TunableOp_\w+"?[,;\t])', re.M)
_SOLUTION = re.compile(r"Default|[A-Za-z0-9]+_[\w.-]*[A-Za-z0-9]")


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
    duplicates: list[int] = field(default_factory=list)
    encoding_faults: list[str] = field(default_factory=list)
    """How the file was saved, where torch on Linux then refuses it."""
    untuned: bool = False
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
    return _CONTENT.search(_decode(head)[0].replace("\r", "\n")) is not None


def parse(data: bytes) -> Results:
    text, fault = _decode(data)
    results = Results()
    faults = [fault] if fault else []
    kept, seen = [], set()
    for number, raw in enumerate(re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text), 1):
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
            faults.append("a spreadsheet's separators, quotes or padding")
        if "\r" in raw and (validator or len(fields) == 3 or raw.endswith("\r")):
            faults.append("CRLF line ends")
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
    results.encoding_faults = list(dict.fromkeys(faults))
    results.untuned = not results.validators and not results.rows and "TunableOp" in text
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
    if len(fields) > 3 and not re.fullmatch(r"[-+0-9.,eE]+|inf|nan", fields[3]):
        return False
    return _SOLUTION.fullmatch(fields[2]) is not None
