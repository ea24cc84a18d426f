"""Write the rules page from the registry, and the picture and the examples from real runs.

python scripts/make_docs.py [SCENE...]    with scenes, only their examples
"""

import io
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(PROJECT))

from cachedoctor.core.rules import CACHE_RULES, HOST_RULES  # noqa: E402
from cachedoctor.logs.causes import CAUSES  # noqa: E402
from scripts import examples  # noqa: E402

INTRODUCTION = """# Rules

<!-- Written by `make docs` from cachedoctor/core/rules.py and cachedoctor/logs/causes.py. -->

Each finding in a report belongs to one of these rules, whose terms [Concepts](concepts.md)
explains. An `error` means that a job will crash, compute wrongly, or be unable to use the entry. A
`warning` costs time or space, and an `info` is only worth knowing. The tables give each rule's
usual severity. A finding may carry another, when its case costs more or less.
`cachedoctor explain RULE` prints one rule.
"""


def rules_page():
    only_in_logs = {
        name: rule for name, rule in CAUSES.items() if name not in CACHE_RULES | HOST_RULES
    }
    lines = [INTRODUCTION]
    for title, rules in (
        ("The cache's files", CACHE_RULES),
        ("The host, the source and the launches", HOST_RULES),
        ("Causes that only `explain` reports", only_in_logs),
    ):
        lines += [f"## {title}\n", "| Rule | Severity | Meaning | Advice |", "|---|---|---|---|"]
        lines += [
            f"| `{r.name}` | {r.severity} | {r.meaning} | {r.advice} |" for r in rules.values()
        ]
        lines.append("")
    return "\n".join(lines)


def picture():
    from rich.console import Console
    from rich.text import Text

    from scripts import demo

    console = Console(record=True, width=84, file=io.StringIO())
    cache = Path("/tmp/demo-cache")
    try:
        for shown, command, _ in demo.steps(cache):
            env = demo.settings(cache, FORCE_COLOR=1, COLUMNS=84)
            output = subprocess.run(command, env=env, capture_output=True, text=True).stdout
            if "--dry-run" not in shown and "verify" not in shown:
                console.print(Text(f"$ {shown}", "bold blue"))
                console.print(Text.from_ansi(output), no_wrap=True, overflow="ellipsis")
    finally:
        for folder in (cache, Path(f"{cache}-state")):
            shutil.rmtree(folder, ignore_errors=True)
    return console.export_svg(title="cachedoctor")


if __name__ == "__main__":
    if not sys.argv[1:]:
        (PROJECT / "docs/rules.md").write_text(rules_page())
        (PROJECT / "docs/demo.svg").write_text(picture())
    for page in examples.PAGES:
        for scene in examples.scenes_of(page.read_text()):
            if scene in sys.argv[1:] or not sys.argv[1:]:
                page.write_text(examples.played(page.read_text(), scene))
