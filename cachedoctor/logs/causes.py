"""Causes that a log can show and that no scan reports. The others are rules."""

from cachedoctor.model.rules import HOST_RULES, RULES, Rule

_NO_WIPE = "Clearing the cache will not help."

_CACHE_FAULTS = [
    Rule(
        "concurrent-race",
        "error",
        "A cache file changed under the job: ranks share the cache over a network file system, or "
        "something cleaned it while the job ran. The files look healthy afterwards.",
        RULES["dir-network"].cure + " Clean a live cache only with `cachedoctor prune`.",
    ),
    Rule(
        "rename-refused",
        "error",
        "Windows refused to replace a cache file that exists or is open in another process.",
        "Upgrade torch and triton-windows, which tolerate this. Until then set "
        "TORCHINDUCTOR_COMPILE_THREADS=1, and exclude the cache from virus scanning.",
    ),
    Rule(
        "wrong-gpu",
        "error",
        "The driver refused a kernel: it is for another GPU or a newer CUDA, or it is damaged.",
        "`cachedoctor verify` names the kernels that this driver refuses. If their files are "
        "sound, upgrade the driver or set TRITON_PTXAS_PATH to a ptxas of its CUDA version.",
    ),
    Rule(
        "cache-damaged",
        "error",
        "The job failed as it does on a damaged cache file, but the log does not say which.",
        "`cachedoctor scan --deep` names the file, and `cachedoctor fix --deep` mends it. If the "
        "scan is clean, the cause is elsewhere.",
    ),
    Rule(
        "cache-manager",
        "error",
        "TRITON_CACHE_MANAGER names a class that this job cannot import or use.",
        "Start the job with `cachedoctor run -- CMD`, which also sets PYTHONPATH. For torch's "
        "runtime-cache export, unset it and use a cache with stock names.",
    ),
]
_OTHER_FAULTS = [
    Rule(
        "out-of-memory",
        "error",
        "The job ran out of memory.",
        f"Use a smaller batch or model. {_NO_WIPE}",
    ),
    Rule(
        "shared-memory",
        "error",
        "A kernel needs more shared memory, registers or threads than this GPU has.",
        f"Reduce its block sizes or `num_stages`. {_NO_WIPE}",
    ),
    Rule(
        "host-shared-memory",
        "error",
        "A worker process ran out of room in /dev/shm.",
        f"Enlarge it, as with `docker run --shm-size`. {_NO_WIPE}",
    ),
    Rule(
        "shape-error",
        "error",
        "A tensor's shape, stride or index is not what the code expects.",
        f"Run with TORCHDYNAMO_DISABLE=1 to see whether it fails uncompiled too. {_NO_WIPE}",
    ),
    Rule(
        "lowering-error",
        "error",
        "The compiler cannot translate an operation of this model or kernel.",
        f"Try a newer torch, or keep that code out with `torch.compiler.disable`. {_NO_WIPE}",
    ),
    Rule(
        "torch-build",
        "error",
        "torch, or an extension, was built without kernels for this GPU.",
        f"Install a build whose `torch.cuda.get_arch_list()` has this GPU. {_NO_WIPE}",
    ),
    Rule(
        "kernel-fault",
        "error",
        "A kernel touched memory that is not its own, or failed an assertion.",
        "Run with CUDA_LAUNCH_BLOCKING=1 to find it. `cachedoctor verify --deep` rules out a "
        "wrong binary.",
    ),
    Rule(
        "inductor-error",
        "error",
        "Inductor failed, and the exception inside is not one that a cache is known to cause.",
        "Read the exception that it wraps. `cachedoctor scan --deep` rules out the cache.",
    ),
]

CAUSES = RULES | {rule.name: rule for rule in _CACHE_FAULTS + _OTHER_FAULTS}
_ABOUT_THE_DIRECTORY = ("dir-", "locks-", "user-", "name-", "cache-", "kernel-failed")


def is_cache_fault(name: str) -> bool:
    """Whether the cache or its directory is to blame, as against the toolchain or the program."""
    if name in HOST_RULES:
        return name.startswith(_ABOUT_THE_DIRECTORY)
    return all(rule.name != name for rule in _OTHER_FAULTS)
