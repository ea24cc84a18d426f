"""Variables with marked values, and a search of every byte of a copy for them."""

import contextlib
import gzip
import io
import re
import tarfile
from pathlib import Path

from cachedoctor.archives import streams

# Names that nothing reads, and settings of torch's that take any text.
_NAMES = """TORCH_HUB_TOKEN DYNAMODB_PASSWORD TORCHINDUCTOR_REDIS_URL MY_TRITON_KEY HF_TOKEN
AWS_SESSION_TOKEN VLLM_API_KEY VLLM_BUILD_URL TORCH_COMPILE_CACHE_KEY_TAG TORCHINDUCTOR_CK_DIR
TORCHINDUCTOR_DISABLED_PASSES TORCHINDUCTOR_CUTLASS_ALLOWLIST TORCHINDUCTOR_PROFILE_OUTPUT"""
MARKED = {name: f"MARK_{name}" for name in _NAMES.split()} | {
    "TORCH_CERTIFICATE": "-----BEGIN 'KEY'\nMARK_LINES\nimport os\n-----END é",
}


def _found(pattern, data):
    if data.startswith(b"\x1f\x8b"):
        return _found(pattern, gzip.decompress(data))
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return _found(pattern, streams._zstd().decompress(data))
    found = {mark.decode() for mark in re.findall(pattern, data)}
    if data[257:262] == b"ustar":
        with contextlib.closing(tarfile.open(fileobj=io.BytesIO(data))) as archive:
            members = [archive.extractfile(each).read() for each in archive if each.isfile()]
        return found.union(*(_found(pattern, each) for each in members))
    return found


def _found_in(pattern, folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    texts = (text for path in files for text in (bytes(path) + b"\0", path.read_bytes()))
    return set().union(*(_found(pattern, text) for text in texts))


def marks_in(folder):
    return _found_in(rb"MARK_([A-Z_]+)", folder)


def variables_in(folder):
    """Those that a graph's script sets."""
    return _found_in(rb"os\.environ\['(\w+)'\] = '[^']", folder)
