"""Lines of text for a terminal or a pipe, in which text from a cache stays text."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO, TypeVar

T = TypeVar("T")
STYLES = {
    **dict.fromkeys(("error", "failed"), "bold red"),
    **dict.fromkeys(("warning", "inconclusive", "skipped"), "yellow"),
    **dict.fromkeys(("launched", "good"), "bold green"),
    **dict.fromkeys(("info", "loaded", "checked"), "cyan"),
}


def _width(stream: TextIO) -> int | None:
    """Return the page width, or None in a pipe, where whole lines matter more than length."""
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


class TextReport:
    def __init__(self, stream: TextIO | None = None, *, verbose: bool = False) -> None:
        self.stream, self.verbose = stream or sys.stdout, verbose
        self.width = _width(self.stream)
        self._lines: list[tuple[str, str, int | None]] = []

    def add(self, text: str = "", indent: int = 0, style: str = "", *, hang: int = 0) -> None:
        """Add a text. Where it is wrapped, the later lines are indented by `hang` more."""
        for line in self._fitted(text, indent, hang):
            self.add_whole(line, style)

    def add_tagged(self, tag: str, text: str, indent: int, style: str) -> None:
        """Add a line of which only the first word, `tag`, has the style."""
        first, *rest = self._fitted(f"{tag} {text}", indent, 2)
        self.add_whole(first, style, styled=indent + len(tag))
        for line in rest:
            self.add_whole(line)

    def up_to(self, limit: int, items: Sequence[T], indent: int = 0) -> Iterator[T]:
        """Yield the items to show. When the loop over them ends, a line counts the others."""
        shown = self.first(limit, items)
        yield from shown
        self.add_rest(len(items) - len(shown), indent)

    def first(self, limit: int, items: Sequence[T]) -> Sequence[T]:
        """Return the first `limit` items, or all of them if verbose or if there is only one more.

        One more takes no more room than the line that would stand for it.
        """
        return items if self.verbose or len(items) == limit + 1 else items[:limit]

    def add_rest(self, rest: int, indent: int = 0) -> None:
        if rest:
            self.add(f"... and {rest:,} more (--verbose shows all)", indent, "dim")

    def add_next(self, command: str | None) -> None:
        if command:
            self.add_whole(f"Next: {command}", "bold")

    def _fitted(self, text: str, indent: int, hang: int) -> list[str]:
        text = printable(text)
        lines = [text]
        if self.width and len(text) + indent > self.width:
            lines = self._wrap(text, self.width - indent, hang)
        return [" " * indent + line for line in lines]

    def _wrap(self, text: str, width: int, hang: int) -> list[str]:
        """Wrap a text. What is in backticks is for pasting, so it is neither cut nor broken."""
        import textwrap

        text = re.sub(r"`[^`]*`", lambda match: match[0].replace(" ", "\0"), text)
        room, pieces = width - hang, []
        for word in text.split(" "):
            if len(word) <= room or "`" in word:
                pieces.append(word)
            else:
                pieces += textwrap.wrap(
                    word if self.verbose else shorten(word, room), room, break_on_hyphens=False
                )
        lines = textwrap.wrap(
            " ".join(pieces),
            width,
            subsequent_indent=" " * hang,
            break_on_hyphens=False,
            break_long_words=False,
        )
        return [line.replace("\0", " ") for line in lines]

    def add_whole(self, text: str, style: str = "", *, styled: int | None = None) -> None:
        """Add a line that is never wrapped.

        The style covers its first `styled` characters, or all.
        """
        self._lines.append(
            (escape_ci_commands(printable(text)).rstrip(), STYLES.get(style, style), styled)
        )

    def show(self) -> None:
        coloured = self.stream.isatty() or os.environ.get("FORCE_COLOR")
        if not coloured or os.environ.get("NO_COLOR"):
            self.stream.write("".join(line + "\n" for line, *_ in self._lines))
            return
        from rich.console import Console
        from rich.text import Text

        texts = [Text(line) for line, *_ in self._lines]
        for text, (_, style, styled) in zip(texts, self._lines, strict=True):
            text.stylize(style, 0, styled)
        Console(file=self.stream, soft_wrap=True).print(Text("\n").join(texts))


def printable(text: str) -> str:
    """Spell out control characters, invisible ones and undecodable bytes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _spelled(ord(c)) for c in text)


def _spelled(code: int) -> str:
    if 0xDC80 <= code <= 0xDCFF:
        code -= 0xDC00
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def escape_ci_commands(line: str) -> str:
    """Escape a line so that a CI runner does not take it for one of its commands."""
    if line.lstrip().startswith("::"):
        line = line.replace("::", "\\x3a:", 1)
    return line.replace("##[", "#\\x23[")
