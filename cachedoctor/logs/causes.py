"""Causes that a log can show and that no scan reports. The others are rules."""

from typing import Literal

from cachedoctor.core.rules import HOST_RULES, RULES, Rule
from cachedoctor.logs.tools import TOOLS, Tool

Blame = Literal["cache", "suspect", "unknown", "not-cache"]
BISECT = "`cachedoctor bisect -- CMD` runs the job with and without the cache to find out."
_NO_WIPE = "Clearing the cache will not help."
_FIND_IT = "`cachedoctor bisect --fix -- CMD` finds out, and quarantines the guilty entries alone."
# Our own interpreter may not be the job's, and to another one a sound cache is stale.
_FOREIGN = (
    "In the job's environment, `cachedoctor prune --stale --dry-run` shows what the job cannot "
    f"use. Without --dry-run it removes that for good. If it shows no library, {BISECT}"
)

_CACHE_FAULTS = [
    Rule(
        "concurrent-race",
        "error",
        "A cache file changed under the job: ranks share the cache over a network file system, or "
        "something cleaned it while the job ran. The files look healthy afterwards.",
        RULES["dir-network"].cure + " Clean a live cache only with prune.",
    ),
    Rule(
        "rename-refused",
        "error",
        "Windows refused to replace a cache file that exists or is open in another process.",
        "Upgrade torch and triton-windows, which tolerate this. Until then set "
        "TORCHINDUCTOR_COMPILE_THREADS=1, and exclude the cache from virus scanning.",
    ),
    Rule(
        "cache-manager",
        "error",
        "TRITON_CACHE_MANAGER names a class that this job cannot import or use.",
        "Start the job with `cachedoctor run -- CMD`, which also sets PYTHONPATH.",
    ),
    Rule(
        "other-cache",
        "error",
        "The fault is in another tool's cache, which cachedoctor neither reads nor changes.",
        "Remove the entry that the log names, or give each node a writable, local folder.",
    ),
]
_SUSPECTS = [
    Rule(
        "entry-suspect",
        "error",
        "The job failed in compiled code from a cache. An entry can be whole and still wrong, if "
        "its key leaves something out.",
        _FIND_IT,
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
        f"`cachedoctor fix --deep` finds and mends such a file. If it finds none, {BISECT}",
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
        "worker-crash",
        "error",
        "A DataLoader worker died. The traceback shows only what the main process was doing then.",
        f"Run with num_workers=0 to see the worker's own error. {_NO_WIPE}",
    ),
    Rule(
        "bundle-incomplete",
        "warning",
        "A graph's bundle lacks the binary of one of its kernels, as torch bundles only those "
        "that won their autotuning. The files are sound.",
        f"The job goes on, and loads or compiles that kernel in the usual way. {_NO_WIPE}",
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
]
_UNDECIDED = [
    Rule(
        "recompiles",
        "warning",
        "The job compiled or autotuned, which it should not do on a warm cache.",
        "`cachedoctor why -- CMD` names the reason for each.",
    ),
    Rule(
        "kernel-fault",
        "error",
        "A kernel touched memory that is not its own, or failed an assertion.",
        f"Run with CUDA_LAUNCH_BLOCKING=1 to find it. {BISECT}",
    ),
    Rule(
        "inductor-error",
        "error",
        "Inductor failed, and the exception inside is not one that a cache is known to cause.",
        f"Read the exception that it wraps. {BISECT}",
    ),
]

_ONLY_IN_LOGS: dict[Blame, list[Rule]] = {
    "cache": _CACHE_FAULTS,
    "suspect": _SUSPECTS,
    "unknown": _UNDECIDED,
    "not-cache": _OTHER_FAULTS,
}
CAUSES = RULES | {rule.name: rule for rules in _ONLY_IN_LOGS.values() for rule in rules}
_BLAMES = {rule.name: blame for blame, rules in _ONLY_IN_LOGS.items() for rule in rules}
_ABOUT_THE_CACHE = ("dir-", "locks-", "user-", "name-", "cache-", "autotune-", "kernel-failed")


def _case_of(tool: Tool) -> tuple[str, str]:
    meaning = (
        f"The fault is in the cache of {tool.name}, which is in {tool.folder} unless "
        f"{tool.variable} moves it. cachedoctor neither reads nor changes that cache."
    )
    return meaning, f"{CAUSES['other-cache'].cure[:-1]} in {tool.variable}."


# By rule and case, the meaning and the cure where a log shows more than the rule says.
_CASES = {
    **{("other-cache", tool.name): _case_of(tool) for tool in TOOLS},
    ("name-too-long", "back end"): (
        "A name in the cache is over the limit. A back end made it, not Triton, so the hook "
        "cannot shorten it.",
        "Upgrade that back end, or have Inductor leave the operations out of its kernel names: "
        "set torch._inductor.config.triton.descriptive_names and cpp.descriptive_names to False.",
    ),
    ("dir-unwritable", "shared"): (
        "A job cannot write in a cache in a shared folder, as happens when another user made it.",
        RULES["dir-unwritable"].cure,
    ),
    ("dir-unquoted", "TMPDIR"): (
        "TMPDIR has a space, a quote or a backslash, which torch does not quote when it compiles "
        "a header there.",
        "Set TMPDIR to a plain path: `export TMPDIR=/var/tmp`. The cache's path must be plain too.",
    ),
    ("concurrent-race", "old Triton"): (
        "Triton read another rank's temporary file. An old Triton does that even on a local disk.",
        "Upgrade Triton, or give each rank a TRITON_CACHE_DIR of its own.",
    ),
    ("library-foreign", "processor"): (
        "The loader calls a cached library missing, as it does one built for another processor.",
        _FOREIGN,
    ),
    ("library-foreign", ""): (RULES["library-foreign"].meaning, _FOREIGN),
    ("library-foreign", "extension"): (
        "A torch extension lacks a symbol. It was built for another torch, or its source is wrong.",
        _FIND_IT,
    ),
    ("entry-partial", "vLLM"): (
        "A compile that failed, or one in another process, left vLLM's folder unfinished.",
        f"Let one server at a time fill a cache. If it fails alone too, {_FIND_IT}",
    ),
    ("entry-suspect", "empty"): (
        "vLLM loaded a saved model that holds no compiled graph, so it runs uncompiled.",
        "Remove that file, and vLLM compiles the model again. With a CMD that fails on this "
        "line of the log, `cachedoctor bisect --fix -- CMD` does so.",
    ),
    ("cache-disabled", "redis"): (
        "A remote cache is turned on, and its client is not installed.",
        "Install the client: `pip install redis`. Or remove the setting, which "
        "`cachedoctor preflight` names.",
    ),
    ("cache-disabled", "no back end"): (
        "TRITON_CACHE_MANAGER turns on Triton's remote cache, which has been given no back end.",
        "Set TRITON_REMOTE_CACHE_BACKEND, or turn it off: `unset TRITON_CACHE_MANAGER`.",
    ),
    ("autotune-unsaved", "timed"): (
        RULES["autotune-unsaved"].meaning,
        f"{RULES['autotune-unsaved'].cure} If it goes on, `cachedoctor why -- CMD` says why.",
    ),
    ("shape-error", "generated"): (
        "A tensor's shape, stride or index is not what the compiled code expects.",
        f"Run with TORCHDYNAMO_DISABLE=1 to see whether it fails uncompiled too. If not, {BISECT}",
    ),
    ("compile-failed", "unread"): (
        "A compiler failed, with an error that cachedoctor does not know.",
        f"{RULES['compile-failed'].cure} {BISECT}",
    ),
}
_BLAMES_OF_CASES: dict[tuple[str, str], Blame] = {
    ("shape-error", "generated"): "unknown",
    ("compile-failed", "unread"): "unknown",
    ("library-foreign", "extension"): "suspect",
}


def rule_of(name: str, case: str = "") -> Rule:
    rule = CAUSES[name]
    meaning, cure = _CASES.get((name, case), (rule.meaning, rule.cure))
    return rule._replace(meaning=meaning, cure=cure)


def blame_of(name: str, case: str = "") -> Blame:
    """Whether the cache or its setup is at fault, as against the toolchain or the program."""
    if (name, case) in _BLAMES_OF_CASES:
        return _BLAMES_OF_CASES[name, case]
    if name in HOST_RULES:
        return "cache" if name.startswith(_ABOUT_THE_CACHE) else "not-cache"
    return _BLAMES.get(name, "cache")
