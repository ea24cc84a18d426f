"""Export or import Triton's cache with torch 2.16's own code, which needs only Triton.

python runtime_cache.py TORCH_FOLDER export|import BUNDLE
"""

import runpy
import sys
import types
from pathlib import Path

from triton.runtime.cache import triton_key

torch, verb, bundle = sys.argv[1:]
compat = sys.modules["torch._inductor.runtime.triton_compat"] = types.ModuleType("compat")
compat.triton_key = triton_key
real = runpy.run_path(f"{torch}/compiler/_triton_runtime_cache.py")
if verb == "export":
    Path(bundle).write_bytes(real["export_runtime_cache"]())
else:
    real["import_runtime_cache"](Path(bundle).read_bytes())
