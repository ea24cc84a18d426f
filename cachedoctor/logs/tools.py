"""Other tools that keep compiled code on disk, as their faults show in a log."""

from typing import NamedTuple

from cachedoctor.kinds.registry import LOCATIONS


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
    waits: str = ""
    """A pattern for the last line of a job that waits for a build or its lock."""

    @property
    def is_repaired(self) -> bool:
        """Tell whether `fix` knows its cache."""
        in_engines = (place.engine.variable for at in LOCATIONS for place in at.in_engines)
        return self.variable in {*(location.variable for location in LOCATIONS), *in_engines}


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
        waits=r"flashinfer\.jit: (Loading JIT ops|Building JIT module|Compiling )",
    ),
    Tool(
        "DeepGEMM",
        "~/.deep_gemm or ~/.dj",
        "DG_JIT_CACHE_DIR",
        paths=r"/\.deep_gemm\b|/\.dj(/cache|/tmp|')|deep_?gemm/(cache|tmp)\b|/cache/kernel\.\w+\.[0-9a-f]{12}",
        code=r"deep_gemm/jit/(compiler|runtime)\.py",
        messages=r"Corrupted JIT cache directory|missing CUDA CUBIN"
        rf"|^(?!.*{_DEEP_EP}).*{_JIT_ASSERTION}",
    ),
    Tool(
        "DeepEP",
        "~/.deep_ep",
        "EP_JIT_CACHE_DIR",
        paths=r"/\.deep_ep\b",
        messages=rf"{_DEEP_EP}\S*{_JIT_ASSERTION}",
    ),
    Tool(
        "tvm-ffi",
        "~/.cache/tvm-ffi",
        "TVM_FFI_CACHE_DIR",
        r"\.cache/tvm-ffi\b",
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
        "quack",
        "$TMPDIR/$USER/quack_cache",
        "QUACK_CACHE_DIR",
        paths=r"/quack_cache/",
        code=r"quack/cache/jit\.py",
        messages=r"quack cache: corrupt cached object",
    ),
    Tool(
        "FlashAttention-4",
        "$TMPDIR/$USER/flash_attention_cute_dsl_cache",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
        paths=r"/flash_attention_cute_dsl_cache/",
        code=r"flash_attn/cute/cache_utils\.py",
    ),
    Tool(
        "SGLang's JIT",
        "~/.cache/sglang/jit",
        "SGLANG_JIT_CACHE_DIR",
        paths=r"/sgl_kernel_jit_[^/]+/build-",
        messages=r"Cached JIT module \S+ failed to load",
    ),
    Tool(
        "FlashInfer's autotuner",
        "~/.cache/vllm/flashinfer_autotune_cache or SGLang's folder",
        "VLLM_CACHE_ROOT",
        paths=r"/flashinfer_autotune_cache/|/flashinfer/autotune/",
        code=r"flashinfer/autotuner(/autotuner)?\.py.* in load_configs",
    ),
    Tool(
        "torch's jiterator",
        "~/.cache/torch/kernels",
        "PYTORCH_KERNEL_CACHE_PATH",
        paths=r"\.cache/torch/kernels\b",
    ),
    Tool(
        "DeepSpeed",
        "~/.triton/autotune",
        "TRITON_CACHE_DIR",
        paths=r"/Fp16Matmul_[24]d_kernel\.pickle",
        code=r"deepspeed/ops/transformer/inference/triton/matmul_ext\.py",
    ),
    Tool(
        "AITER",
        "~/.aiter/jit or its package",
        "AITER_JIT_DIR",
        paths=r"aiter/jit/build/lock_",
        waits=r"waiting for baton release",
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
WAITING = ", waiting"
"""It follows a tool's name in the case of a log that ends while the tool waits."""
TOOL_BY_NAME = {tool.name + end: tool for tool in TOOLS for end in ("", WAITING)}
