"""Variables with marked values, and a search of every byte of a copy for them."""

import contextlib
import gzip
import io
import re
import tarfile
from pathlib import Path

from cachedoctor.transport import streams

# Names that nothing reads, and settings of torch's that take any text.
_NAMES = """TORCH_HUB_TOKEN DYNAMODB_PASSWORD TORCHINDUCTOR_REDIS_URL MY_TRITON_KEY HF_TOKEN
AWS_SESSION_TOKEN VLLM_API_KEY VLLM_BUILD_URL TORCH_COMPILE_CACHE_KEY_TAG TORCHINDUCTOR_CK_DIR
TORCHINDUCTOR_DISABLED_PASSES TORCHINDUCTOR_CUTLASS_ALLOWLIST TORCHINDUCTOR_PROFILE_OUTPUT"""
MARKED = {name: f"MARK_{name}" for name in _NAMES.split()} | {
    "TORCH_CERTIFICATE": "-----BEGIN 'KEY'\nMARK_LINES\nimport os\n-----END é",
}


def _marks(data):
    if data.startswith(b"\x1f\x8b"):
        return _marks(gzip.decompress(data))
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return _marks(streams._zstd().decompress(data))
    found = {mark.decode() for mark in re.findall(rb"MARK_([A-Z_]+)", data)}
    if data[257:262] == b"ustar":
        with contextlib.closing(tarfile.open(fileobj=io.BytesIO(data))) as archive:
            members = [archive.extractfile(each).read() for each in archive if each.isfile()]
        return found.union(*map(_marks, members))
    return found


def marks_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return set().union(*(_marks(bytes(path) + b"\0") | _marks(path.read_bytes()) for path in files))
