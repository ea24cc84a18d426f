"""Other tools that keep compiled code on disk, as their faults show in a log."""

from typing import NamedTuple


class Tool(NamedTuple):
    name: str
    folder: str
    """Where it keeps its cache by default."""
    variable: str
    paths: str
    """A pattern for a path in that cache, wherever the variable has put it."""
    code: str = ""
    """A pattern for the frames of the code that reads and writes it."""
    messages: str = ""
    """A pattern for the tool's own words about a fault there."""
    is_repaired: bool = False
    """Whether `fix` knows its cache."""


_DEEP_EP = r"(DeepEP|deep_ep)/"
_JIT_ASSERTION = r"/jit/\w+\.hpp:\d+\): .*(FILE_NOT_FOUND|runtime != nullptr|created or )"
TOOLS = (
    Tool(
        "FlashInfer",
        "~/.cache/flashinfer",
        "FLASHINFER_WORKSPACE_BASE",
        paths=r"\.cache/flashinfer\b|/cached_ops/",
        code=r"flashinfer/jit/(core|env|cubin_loader)\.py",
        messages=r"flashinfer\.jit: (Failed to acquire lock|sha256 mismatch)"
        r"|Header \S+ (not found at .*Try clearing the cache|at \S+ has wrong checksum)",
        is_repaired=True,
    ),
    Tool(
        "DeepGEMM",
        "~/.deep_gemm or ~/.dj",
        "DG_JIT_CACHE_DIR",
        paths=r"/\.deep_gemm\b|/\.dj(/cache|/tmp|')|deep_?gemm/(cache|tmp)\b|/cache/kernel\.\w+\.[0-9a-f]{12}",
        code=r"deep_gemm/jit/(compiler|runtime)\.py",
        messages=r"Corrupted JIT cache directory|missing CUDA CUBIN"
        rf"|^(?!.*{_DEEP_EP}).*{_JIT_ASSERTION}",
        is_repaired=True,
    ),
    Tool(
        "DeepEP",
        "~/.deep_ep",
        "EP_JIT_CACHE_DIR",
        paths=r"/\.deep_ep\b",
        messages=rf"{_DEEP_EP}\S*{_JIT_ASSERTION}",
        is_repaired=True,
    ),
    Tool(
        "tvm-ffi", "~/.cache/tvm-ffi", "TVM_FFI_CACHE_DIR", r"\.cache/tvm-ffi\b", is_repaired=True
    ),
    Tool(
        "TileLang",
        "~/.tilelang/cache",
        "TILELANG_CACHE_DIR",
        paths=r"/\.tilelang\b|tilelang[/_-]cache\b(?!/\w+\.py)",
        code=r"tilelang/cache/\w+\.py",
        messages=r"Incomplete (kernel cache entry|cache staging directory)"
        r"|(Kernel|Binary) cache entry at .* failed \w+ verification"
        r"|Invalid (parameter metadata in kernel cache entry|binary cache metadata)"
        r"|Published kernel cache entry was not found|Error during atomic cache save",
        is_repaired=True,
    ),
    Tool(
        "CuTe DSL",
        "$TMPDIR/$USER/cutlass_python_cache",
        "CUTE_DSL_CACHE_DIR",
        paths=r"cutlass_python_cache|/cute_dsl_[0-9a-f]{16,}\.mlir",
        code=r"base_dsl/cache_helpers\.py",
        messages=r"failed with (loading|dumping) generated IR cache"
        r"|DSLRuntimeError: .*CRC32 checksum",
    ),
    Tool(
        "unsloth",
        "./unsloth_compiled_cache",
        "UNSLOTH_COMPILE_LOCATION",
        paths=r"unsloth_compiled_(cache|module_)",
        messages=r"Unsloth: (Compiled cache file |Failed to (create directory|write file) "
        r"|Cannot remove bytecode)",
    ),
    Tool("the CUDA driver", "~/.nv/ComputeCache", "CUDA_CACHE_PATH", paths=r"ComputeCache"),
)
TOOL_BY_NAME = {tool.name: tool for tool in TOOLS}
