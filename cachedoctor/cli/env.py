"""`cachedoctor env`."""

import os
import sys
from enum import Enum
from typing import Annotated

from typer import Option

from cachedoctor.cli import options as o


class Shell(str, Enum):
    sh = "sh"
    bash = "bash"
    zsh = "zsh"
    fish = "fish"
    powershell = "powershell"
    github = "github"


def env(
    shell: Annotated[
        Shell | None, Option(help="By default sh, or powershell on Windows.", show_default=False)
    ] = None,
    *,
    record: o.Record = False,
    target: o.Target = None,
    max_name: o.MaxName = None,
    max_path: o.MaxPath = None,
) -> None:
    """Print the settings that turn the hook on.

    \b
    Examples:
      eval "$(cachedoctor env)"
      eval "$(cachedoctor env --record)"
      cachedoctor env --shell fish | source
      cachedoctor env --shell powershell | Invoke-Expression
      cachedoctor env --shell github >> "$GITHUB_ENV"
    """
    from cachedoctor.jobs.run import env
    from cachedoctor.report.shells import assignments

    chosen = shell or (Shell.powershell if os.name == "nt" else Shell.sh)
    syntax = "sh" if chosen in (Shell.bash, Shell.zsh) else chosen.value
    lines = assignments(
        syntax, env(record=record, target=o.value_of(target), max_name=max_name, max_path=max_path)
    )
    sys.stdout.buffer.write(os.fsencode(lines))
