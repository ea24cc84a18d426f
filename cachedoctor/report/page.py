"""Lines of text for a terminal or a pipe."""

import os
import re
import sys
import textwrap
from typing import TextIO

from cachedoctor.report.safe import inert, printable

STYLES = {
    **dict.fromkeys(("error", "failed"), "bold red"),
    **dict.fromkeys(("warning", "inconclusive", "skipped"), "yellow"),
    **dict.fromkeys(("launched", "good"), "bold green"),
    **dict.fromkeys(("info", "loaded", "checked"), "cyan"),
}


def _width(stream: TextIO) -> int | None:
    """None in a pipe, where whole lines matter more than their length."""
    if os.environ.get("COLUMNS", "").isdigit():
        return max(40, int(os.environ["COLUMNS"]))
    try:
        return max(40, os.get_terminal_size(stream.fileno()).columns or 80)
    except (OSError, ValueError):
        return None


def shorten(text: str, width: int) -> str:
    """Cut the middle out of a path's longest parts. The `*` keeps it a glob for that path."""
    parts = re.split(r"([/\\])", text)
    keep = max(map(len, parts))
    while keep > 13 and sum(min(len(part), keep) for part in parts) > width:
        keep -= 1
    tail = (keep - 1) // 2
    return "".join(p if len(p) <= keep else p[: keep - 1 - tail] + "*" + p[-tail:] for p in parts)


class Page:
    def __init__(self, stream: TextIO | None = None, *, verbose: bool = False) -> None:
        self.stream, self.verbose = stream or sys.stdout, verbose
        self.width = _width(self.stream)
        self._lines: list[tuple[str, str]] = []

    def add(self, text: str = "", indent: int = 0, style: str = "") -> None:
        text = printable(text)
        lines = [text]
        if self.width and len(text) + indent > self.width:
            lines = self._wrap(text, self.width - indent)
        for line in lines:
            self.add_whole(" " * indent + line, style)

    def _wrap(self, text: str, room: int) -> list[str]:
        """What is in backticks is for pasting, so it is neither cut nor broken."""
        text = re.sub(r"`[^`]*`", lambda match: match[0].replace(" ", "\0"), text)
        pieces = []
        for word in text.split(" "):
            if len(word) <= room or "`" in word:
                pieces.append(word)
            else:
                pieces += textwrap.wrap(
                    word if self.verbose else shorten(word, room), room, break_on_hyphens=False
                )
        lines = textwrap.wrap(
            " ".join(pieces), room, break_on_hyphens=False, break_long_words=False
        )
        return [line.replace("\0", " ") for line in lines]

    def add_whole(self, text: str, style: str = "") -> None:
        """A command or a table's row, which is never wrapped."""
        self._lines.append((inert(printable(text)).rstrip(), STYLES.get(style, style)))

    def show(self) -> None:
        coloured = self.stream.isatty() or os.environ.get("FORCE_COLOR")
        if not coloured or os.environ.get("NO_COLOR"):
            self.stream.write("".join(line + "\n" for line, _ in self._lines))
            return
        from rich.console import Console
        from rich.text import Text

        text = Text("\n").join(Text(line, style) for line, style in self._lines)
        Console(file=self.stream, soft_wrap=True).print(text)
