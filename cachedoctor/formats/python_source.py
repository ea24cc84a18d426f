"""Python source as a syntax tree. Nothing is imported or run."""

import ast
import threading
import warnings
from typing import Any

# Python 3.11.7, among others, raises SystemError when two threads parse at once.
_PARSING = threading.Lock()


def parse(source: str | bytes) -> ast.Module:
    with _PARSING, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def parse_literal(source: str) -> Any:
    with _PARSING:
        return ast.literal_eval(source)
