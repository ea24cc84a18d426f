"""What to do about each verdict."""

from cachedoctor.core.key import AOT, AUTOTUNE, CPP, FX, TRITON, VLLM

# By verdict and case. The empty case is the verdict's default.
_ADVICE = {
    ("changed", "setting"): (
        "Set it as it was when the cache was filled, or fill the cache with this setting."
    ),
    ("changed", "input"): (
        "Pass the inputs that the cache was filled for, or fill it for these too."
    ),
    ("changed", "dynamic"): (
        "A name such as s0 is a dynamic size. Use dynamic= and mark_dynamic as when the cache was "
        "filled, or fill it this way too."
    ),
    ("changed", "hash"): (
        "The input is the same. torch's hash of it depends on how the program was started, as a "
        "script or by an import. Fill the cache by starting the job in the same way."
    ),
    ("changed", "code"): "Other code needs its own entry. Fill the cache again after an edit.",
    ("changed", "lines"): (
        "Other lines ran, after an edit or in another branch. Fill the cache with this code too."
    ),
    ("changed", "value"): (
        "The same lines ran with another size or constant. Fill the cache with this value too."
    ),
    ("changed", "upgraded"): (
        "Either the job passes other inputs, or the package's other version does."
    ),
    ("changed", "build"): (
        "Fill the cache with the same packages, at the same paths, and on the same hardware as "
        "the job has."
    ),
    ("changed", "package"): (
        "The graph runs that package's code. Install the earlier version, or fill the cache again."
    ),
    ("changed", "threads"): (
        "Set OMP_NUM_THREADS to one value both when filling the cache and when using it. torchrun "
        "sets it to 1 for several ranks."
    ),
    ("changed", "assembler"): (
        "torch points Triton at its own ptxas only in a process that compiles a graph. Set "
        "TRITON_PTXAS_PATH for every start, or run the job under `cachedoctor run`."
    ),
    ("changed", "unseen"): (
        "The files do not hold that part. Fill the cache under `cachedoctor run --record`, and "
        "the next change is named."
    ),
    ("changed", ""): "Please report it, with the versions of torch and Triton.",
    ("guard", ""): (
        "The cached graph holds only for those sizes. Fill the cache with sizes on both sides "
        "of the limit."
    ),
    ("unstable", "address"): (
        "It holds a memory address, which differs in every process. Give it a value that "
        "depends on content alone, such as a pass's uuid() or an object's __repr__."
    ),
    ("unstable", "order"): (
        "Only the order differs, as that of a set does in every process. Sort it, or set "
        "PYTHONHASHSEED=0 both when filling the cache and when using it."
    ),
    ("bypass", "pass"): (
        "Make the pass a torch._inductor.custom_graph_pass.CustomGraphPass with a uuid()."
    ),
    ("bypass", "function"): (
        "Register the function as a custom operator (torch.library.custom_op), or list it in "
        "torch._inductor.config.unsafe_marked_cacheable_functions."
    ),
    ("bypass", "descent"): (
        "The cache is valid. torch 2.11 repeats the search if its winner was a configuration that "
        "it began with. Upgrade to torch 2.13, or turn coordinate_descent_tuning off."
    ),
    ("bypass", "silent"): (
        "torch does that for AOTInductor, and before 2.5 for any graph that it cannot cache."
    ),
    ("bypass", "failed"): (
        "This may be the error that the compile failed with. `cachedoctor explain` finds its "
        "cause in the job's log."
    ),
    ("bypass", ""): ("torch compiles this at every start, for as long as that reason holds."),
    ("disabled", ""): "Remove that setting.",
    ("never-saved", AOT): (
        "torch saves a training graph only once its backward is compiled. Run the backward, or "
        "call the function under torch.no_grad()."
    ),
    ("never-saved", "cache_results"): (
        "Pass cache_results=True to @triton.autotune, or set TRITON_CACHE_AUTOTUNING=1."
    ),
    ("never-saved", "unsavable"): (
        "Triton saves no results for an empty key, or for a configuration with a pre_hook."
    ),
    ("never-saved", "CuTe"): (
        "cute.compile saves nothing by itself. For FlashAttention-4, set "
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED=1."
    ),
    ("never-saved", "old"): "This Triton cannot save autotuning results. From 3.4 it can.",
    ("never-saved", ""): (
        "Look in the job's log for a warning that the entry could not be pickled or written."
    ),
    ("failed", ""): (
        "The compile failed, so torch stored nothing. If a cache or the compiler is to blame, "
        "`cachedoctor explain` finds that in the job's log."
    ),
    ("lost", "kernel"): (
        "Copy the whole cache with `cachedoctor migrate`. A Mega-Cache blob holds no C++ kernels."
    ),
    ("lost", ""): (
        "Before a job starts on a cache that was moved or copied, run `cachedoctor fix`. If "
        "entries keep going, look for what cleans the folder."
    ),
    ("late", ""): "Call torch.compiler.load_cache_artifacts before the first compiled call.",
    ("elsewhere", ""): (
        "The job, or a library of its, moves the cache. Put the entries where it looks, with "
        "`cachedoctor migrate`. `cachedoctor run --store URL` learns that place by itself."
    ),
    ("churn", "in vain"): "Its value changes no code. Drop that argument, or its tl.constexpr.",
    ("churn", ""): (
        "Each value is a kernel of its own. If it follows the data, drop its tl.constexpr, or "
        "round it up to a few values."
    ),
    ("recompile", "size"): (
        "The cache keeps the new graph, but Dynamo traces it at every start. To have one graph "
        "for all sizes, mark that size with torch._dynamo.mark_dynamic."
    ),
    ("recompile", "size one"): (
        "torch gives a size of 0 or 1 a graph of its own, as for each new token. The cache keeps "
        "it, but Dynamo traces it at every start."
    ),
    ("recompile", ""): (
        "The cache keeps the new graph, but Dynamo traces it at every start. If it is your own "
        "code that changes that value, keep it the same to have one graph."
    ),
    ("new", ""): (
        "If you expected a hit, check that the job uses the folder that was filled, and that "
        "the filling ran this code."
    ),
}

SETTINGS = {
    "force_disable_caches": (
        "torch._inductor.config.force_disable_caches (TORCHINDUCTOR_FORCE_DISABLE_CACHES, "
        "TORCH_COMPILE_FORCE_DISABLE_CACHES) is on"
    ),
    "fx_graph_cache": "torch._inductor.config.fx_graph_cache (TORCHINDUCTOR_FX_GRAPH_CACHE) is off",
    "enable_autograd_cache": (
        "torch._functorch.config.enable_autograd_cache (TORCHINDUCTOR_AUTOGRAD_CACHE) is off"
    ),
    "always_compile": "TRITON_ALWAYS_COMPILE is on",
    "vllm": "VLLM_DISABLE_COMPILE_CACHE is on",
}
"""The settings that turn a cache off, by the recorder's names for them."""

UNSEEN = {
    AOT: "the grad mode, the name of a local variable, or a setting in torch._functorch.config",
    FX: "a part of the key that torch does not list",
    TRITON: "a comment in the source, an unused constexpr, or Triton's build",
    AUTOTUNE: "the kernel's source, the GPU, or Triton's build",
    CPP: "the C++ compiler's command",
    VLLM: "a factor that vLLM does not list",
}
"""By layer, what may have changed when two entries show no difference."""


def advice(verdict: str, case: str) -> str:
    return _ADVICE.get((verdict, case)) or _ADVICE[verdict, ""]
