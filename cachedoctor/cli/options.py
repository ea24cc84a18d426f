"""The options that several commands share."""

from enum import Enum
from typing import Annotated

from typer import Argument, Option


class Format(str, Enum):
    text = "text"
    json = "json"


class CiFormat(str, Enum):
    text = "text"
    json = "json"
    github = "github"
    junit = "junit"


class FailOn(str, Enum):
    error = "error"
    warning = "warning"
    never = "never"


class TargetName(str, Enum):
    ecryptfs = "ecryptfs"
    windows = "windows"
    macos = "macos"


def value_of(choice: Enum | None) -> str | None:
    return None if choice is None else str(choice.value)


Paths = Annotated[
    list[str] | None,
    Argument(
        metavar="[PATH]...",
        help="Caches, folders that hold some, or globs. By default, those of this environment.",
        show_default=False,
    ),
]
Target = Annotated[TargetName | None, Option("--target", help="Use this file system's limits.")]
MaxName = Annotated[int | None, Option("--max-name", metavar="N", help="Longest file name.")]
MaxPath = Annotated[int | None, Option("--max-path", metavar="N", help="Longest path.")]
ForRoot = Annotated[
    str | None, Option("--for-root", metavar="PATH", help="Where jobs will see this cache.")
]
Deep = Annotated[bool, Option("--deep", help="Also hash and parse the large files.")]
Select = Annotated[
    list[str] | None, Option("--select", metavar="RULES", help="Only these rules, with commas.")
]
Ignore = Annotated[list[str] | None, Option("--ignore", metavar="RULES", help="Not these rules.")]
Kernel = Annotated[
    list[str] | None, Option("--kernel", metavar="GLOB", help="Kernels with such a name.")
]
Threshold = Annotated[FailOn, Option("--fail-on", help="The least severity that exits with 1.")]
MissingOk = Annotated[bool, Option("--missing-ok", help="No cache at a PATH is not an error.")]
DryRun = Annotated[bool, Option("--dry-run", "-n", help="Print the plan and write nothing.")]
Python = Annotated[
    str | None,
    Option("--python", metavar="EXE", help="The job's interpreter. By default, the active one."),
]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", metavar="N", help="Workers. By default, as many as pay.")
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show every item, with whole names.")]
Output = Annotated[Format, Option("--format", help="The form of the result.")]
CiOutput = Annotated[CiFormat, Option("--format", help="The form of the result.")]
Slim = Annotated[bool, Option("--slim", help="Leave out the IR, which jobs do not read.")]
UsedWithin = Annotated[
    str | None,
    Option("--used-within", metavar="AGE", help="Only what a job has used within 7d or 12h."),
]
ForImage = Annotated[
    bool, Option("--for-image", help="Let any user id hit the copy in a container.")
]
Url = Annotated[str, Argument(metavar="URL", help="A store: a folder, s3://, gs:// or az://.")]
NoStoreOk = Annotated[bool, Option("--missing-ok", help="No store at the URL is not an error.")]
SavedFingerprint = Annotated[
    str | None,
    Option("--fingerprint", metavar="FILE", help="Stand in for the host that saved this."),
]
Record = Annotated[
    bool, Option("--record", help="Record what jobs use, for `why`, `prune` and `migrate`.")
]
ReportFile = Annotated[
    str | None, Option("--output", metavar="FILE", help="Write the report there.")
]
