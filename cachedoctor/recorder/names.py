"""The names of records of use. Every command needs these, and few need the rest."""

import re

FOLDER = ".cachedoctor"
# torch refuses to export a Triton cache that holds anything but keys and names that begin so.
TRITON_FOLDER = ".runtime_cache_bundle" + FOLDER
FOLDERS = (FOLDER, TRITON_FOLDER)
# A file by which the user declares that all in its folder and below is theirs.
KEEP_MARKER = ".cachedoctor-keep"
PACKAGE = "package"
"""The layer of an event whose id is a key and a package's version: `KEY transformers==5.19.0`."""
USE, KEY, TEMPORARY = ".use", ".key", ".tmp"
USE_NAME = re.compile(r"[0-9]+-[0-9a-f]{12}\.use")
KEY_NAME = re.compile(r"([\w-]{43}|[a-zA-Z2-7]{52}|[0-9a-f]{64}|vllm-[0-9a-f]{16})\.key", re.ASCII)
TEMPORARY_NAME = re.compile(r"[0-9]+-[0-9a-f]{12}\.tmp")


def is_record(name: str) -> bool:
    return bool(USE_NAME.fullmatch(name) or KEY_NAME.fullmatch(name))
