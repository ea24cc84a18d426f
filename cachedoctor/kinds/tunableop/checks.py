"""TunableOp files: what torch would skip, and what would make it ignore the whole file."""

import os
from collections.abc import Iterator

from cachedoctor import words
from cachedoctor.host.interpreter import Torch
from cachedoctor.kinds.tunableop.results import Results
from cachedoctor.model.finding import Finding, Rewrite, finding
from cachedoctor.model.rules import Severity

_MAX_LINES = 1000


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
