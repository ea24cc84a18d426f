"""Text from a cache stays text."""


def printable(text: str) -> str:
    """Control characters, invisible ones and undecodable bytes, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _spelled(ord(c)) for c in text)


def _spelled(code: int) -> str:
    if 0xDC80 <= code <= 0xDCFF:
        code -= 0xDC00
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def inert(line: str) -> str:
    """A line that a CI runner does not take for one of its commands."""
    if line.lstrip().startswith("::"):
        line = line.replace("::", "\\x3a:", 1)
    return line.replace("##[", "#\\x23[")
