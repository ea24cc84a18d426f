"""Each option's flag and help, by the name of its keyword in the Python API."""

from enum import Enum
from typing import Annotated, Any, NamedTuple

import typer


class Parameter(NamedTuple):
    """An option or an argument, as typer reads it from a signature."""

    annotation: Any
    default: Any = None
    """The default of the Python function comes before this one."""


def option(kind: Any, flags: str, text: str, metavar: str = "", default: Any = None) -> Parameter:
    declared = typer.Option(*flags.split(), help=text, metavar=metavar or None)
    return Parameter(Annotated[kind | None, declared], default)


def switch(flags: str, text: str, *, hidden: bool = False) -> Parameter:
    return Parameter(Annotated[bool, typer.Option(*flags.split(), help=text, hidden=hidden)], False)


def choice(flag: str, values: str, text: str, default: str | None = None) -> Parameter:
    choices = Enum("Choice", {f"is_{value}": value for value in values.split()})  # type: ignore[misc]
    return option(choices, flag, text, default=default)


def argument(kind: Any, metavar: str, text: str, *, is_required: bool = False) -> Parameter:
    declared = typer.Argument(metavar=metavar, help=text, show_default=False)
    return Parameter(Annotated[kind | None, declared], ... if is_required else None)


PATHS = argument(
    list[str],
    "[PATH]...",
    "Caches, folders that hold some, or globs. By default, those of this environment.",
)
URL = argument(str, "URL", "A store: a folder, s3://, gs:// or az://.", is_required=True)

# These decide how a result is shown, so they are no keywords of the Python functions.
FORMAT = choice("--format", "text json", "The form of the result.", "text")
CI_FORMAT = choice("--format", "text json github junit", "The form of the result.", "text")
FAIL_ON = choice(
    "--fail-on", "error warning never", "The least severity that exits with 1.", "error"
)
OUTPUT = option(str, "--output", "Write the report there.", "FILE")
VERBOSE = switch("--verbose -v", "Show every item, with whole names.")
DEBUG = switch("--debug", "Say why each file is or is not cache. Show tracebacks.")

CHECKING = ("deep", "target", "max_name", "max_path", "for_root", "select", "ignore")
"""The options that decide how a cache is checked. The next command needs them again."""

KEYWORDS = {
    "dry_run": switch("--dry-run -n", "Print the plan and write nothing."),
    "no_undo": switch("--no-undo", "Keep no journal and no copies."),
    "fix": switch("--fix", "Quarantine the culprits. `undo` reverses it."),
    "store": option(
        str, "--store", "Pull from this store first, and push what the job uses.", "URL"
    ),
    "no_push": switch("--no-push", "Only read the store."),
    "retry": switch("--retry", "Run a failed job once more, if its cache needed a repair."),
    "no_repair": switch("--no-repair", "Do not repair the caches."),
    "expect_hits": switch("--expect-hits", "Exit with 1 if the job had to compile, and say why."),
    "record": switch("--record", "Record what jobs use, for `why`, `prune` and `migrate`."),
    # Checking.
    "deep": switch("--deep", "Also hash and parse the large files."),
    "target": choice("--target", "ecryptfs windows macos", "Use this file system's limits."),
    "max_name": option(int, "--max-name", "Longest file name.", "N"),
    "max_path": option(int, "--max-path", "Longest path.", "N"),
    "for_root": option(str, "--for-root", "Where jobs will see this cache.", "PATH"),
    "select": option(list[str], "--select", "Only these rules, with commas.", "RULES"),
    "ignore": option(list[str], "--ignore", "Not these rules.", "RULES"),
    "source": option(list[str], "--source", "Python source with Triton kernels to check.", "PATH"),
    "require_gpu": switch("--require-gpu", "No GPU is an error."),
    "verify": switch("--verify", "Also launch each kernel."),
    "no_compile": switch("--no-compile", "Skip the trial compile."),
    "min_fit": option(
        float, "--min-fit", "Fail if less of a cache matches these versions and GPU.", "PERCENT"
    ),
    "read_only": switch("--read-only", "Check a baked cache for what a hit needs."),
    "no_launch": switch("--no-launch", "Run nothing from the cache."),
    "device": option(int, "--device", "Which of the visible GPUs to use.", "N"),
    "timeout": option(float, "--timeout", "A run that takes longer has failed.", "SECONDS"),
    # Selecting entries.
    "kernel": option(list[str], "--kernel", "Kernels with such a name.", "GLOB"),
    "sort": choice(
        "--sort",
        "size date used name files target version",
        "Largest, newest or first in the alphabet on top.",
    ),
    "unused_for": option(str, "--unused-for", "What no job has used for 30d, 12h or 2w.", "AGE"),
    "older_than": option(str, "--older-than", "What was compiled over 30d, 12h or 2w ago.", "AGE"),
    "used_within": option(
        str, "--used-within", "Only what a job has used within 7d or 12h.", "AGE"
    ),
    "max_size": option(str, "--max-size", "What is worth least, until 5G or 500M is left.", "SIZE"),
    "max_files": option(int, "--max-files", "What is worth least, until N files are left.", "N"),
    "stale": switch("--stale", "What the job's interpreter cannot hit."),
    "slim": switch("--slim", "Leave out the IR, which jobs do not read."),
    # Copying.
    "form": choice(
        "--as",
        "folder tar tar.gz tar.zst mega oci",
        "The form of DEST. By default, as its suffix says.",
    ),
    "for_image": switch("--for-image", "Let any user id hit the copy in a container."),
    "include_foreign": switch("--include-foreign", "Pack or unpack what is not cache too."),
    "fingerprint": option(str, "--fingerprint", "Stand in for the host that saved this.", "FILE"),
    # Everywhere.
    "missing_ok": switch("--missing-ok", "No cache at a PATH is not an error."),
    "python": option(str, "--python", "The job's interpreter. By default, the active one.", "EXE"),
    "jobs": option(int, "--jobs -j", "Workers. By default, as many as pay.", "N"),
}
