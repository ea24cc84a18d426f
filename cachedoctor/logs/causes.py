"""Causes that a log can show and that no scan reports. The others are rules."""

from typing import Literal

from cachedoctor.core.advice import ELSEWHERE, FIX_DEEP, SHOW_STALE, VERIFY, Advice
from cachedoctor.core.rules import RULES, Rule
from cachedoctor.logs.tools import TOOLS, WAITING, Tool

Blame = Literal["cache", "suspect", "unknown", "not-cache"]
BISECT = "`cachedoctor bisect -- CMD` runs the job with and without the cache to find out."
CUT_LIBRARY = "That can be a cut library in any compiler's cache, which `cachedoctor scan` finds."
_NO_WIPE = "Clearing the cache will not help."
_FIND_IT = "`cachedoctor bisect --fix -- CMD` finds out, and quarantines the guilty entries alone."
# Our own interpreter may not be the job's, and to another one a valid cache is stale.
_FOREIGN = Advice(
    ("In the job's environment, ", SHOW_STALE, " shows what the job cannot use."),
    "Without --dry-run it removes that for good.",
    f"If it shows no library, {BISECT}",
)
_OWN_FOLDER = "Remove any entry that the log names, or give each node a writable, local folder"

_CACHE_CAUSES = [
    Rule(
        "concurrent-race",
        "error",
        "A cache file changed under the job: ranks share the cache over a network file system, or "
        "something cleaned it while the job ran. The files look healthy afterwards.",
        Advice(
            ("Give each node its own local cache: ", ELSEWHERE, "."),
            "Clean a live cache only with prune.",
        ),
    ),
    Rule(
        "rename-refused",
        "error",
        "Windows refused to replace a cache file that exists or is open in another process.",
        Advice(
            "Upgrade torch and triton-windows, which tolerate this.",
            "Until then set TORCHINDUCTOR_COMPILE_THREADS=1, and exclude the cache from virus"
            " scanning.",
        ),
    ),
    Rule(
        "cache-manager",
        "error",
        "TRITON_CACHE_MANAGER names a class that this job cannot import or use.",
        Advice("Start the job with `cachedoctor run -- CMD`, which also sets PYTHONPATH."),
    ),
    Rule(
        "other-cache",
        "error",
        "The fault is in another tool's cache.",
        Advice(f"{_OWN_FOLDER}."),
    ),
]
_SUSPECTS = [
    Rule(
        "entry-suspect",
        "error",
        "The job failed in compiled code from a cache. An entry can be whole and still wrong, if "
        "its key leaves something out.",
        Advice(_FIND_IT),
    ),
    Rule(
        "wrong-gpu",
        "error",
        "The driver refused a kernel: it is for another GPU or a newer CUDA, or it is damaged.",
        Advice(
            (VERIFY, " names the kernels that this driver refuses."),
            "If their files are valid, upgrade the driver or set TRITON_PTXAS_PATH to a ptxas"
            " of its CUDA version.",
        ),
    ),
    Rule(
        "cache-damaged",
        "error",
        "The job failed as it does on a damaged cache file, but the log does not say which.",
        Advice(
            (FIX_DEEP, " finds and repairs such a file."),
            "If it finds none, `cachedoctor bisect -- CMD` runs the job with and without the "
            "cache to find out.",
        ),
    ),
]
_OTHER_CAUSES = [
    Rule(
        "out-of-memory",
        "error",
        "The job ran out of memory.",
        Advice("Use a smaller batch or model.", _NO_WIPE),
    ),
    Rule(
        "shared-memory",
        "error",
        "A kernel needs more shared memory, registers or threads than this GPU has.",
        Advice("Reduce its block sizes or `num_stages`.", _NO_WIPE),
    ),
    Rule(
        "host-shared-memory",
        "error",
        "A worker process ran out of room in /dev/shm.",
        Advice("Enlarge it, as with `docker run --shm-size`.", _NO_WIPE),
    ),
    Rule(
        "worker-crash",
        "error",
        "A DataLoader worker died. The traceback shows only what the main process was doing then.",
        Advice("Run with num_workers=0 to see the worker's own error.", _NO_WIPE),
    ),
    Rule(
        "bundle-incomplete",
        "warning",
        "A graph's bundle lacks the binary of one of its kernels, as torch bundles only those "
        "that won their autotuning. The files are valid.",
        Advice("The job goes on, and loads or compiles that kernel in the usual way.", _NO_WIPE),
    ),
    Rule(
        "shape-error",
        "error",
        "A tensor's shape, stride or index is not what the code expects.",
        Advice("Run with TORCHDYNAMO_DISABLE=1 to see whether it fails uncompiled too.", _NO_WIPE),
    ),
    Rule(
        "lowering-error",
        "error",
        "The compiler cannot translate an operation of this model or kernel.",
        Advice("Try a newer torch, or keep that code out with `torch.compiler.disable`.", _NO_WIPE),
    ),
    Rule(
        "gpu-too-new",
        "error",
        "The GPU is newer than this Triton, which cannot compile for it.",
        Advice("Upgrade torch and Triton.", _NO_WIPE),
    ),
    Rule(
        "locale",
        "error",
        "The job's locale cannot read or write a character in a kernel's source or its path.",
        Advice("Have Python use UTF-8: `export PYTHONUTF8=1`.", _NO_WIPE),
    ),
    Rule(
        "torch-build",
        "error",
        "torch, or an extension, was built without kernels for this GPU.",
        Advice("Install a build whose `torch.cuda.get_arch_list()` has this GPU.", _NO_WIPE),
    ),
]
_UNDECIDED = [
    Rule(
        "recompiles",
        "warning",
        "The job compiled or autotuned, which it should not do on a warm cache.",
        Advice("`cachedoctor why -- CMD` names the reason for each."),
    ),
    Rule(
        "kernel-fault",
        "error",
        "A kernel touched memory that is not its own, or failed an assertion.",
        Advice("Run with CUDA_LAUNCH_BLOCKING=1 to find it.", BISECT),
    ),
    Rule(
        "inductor-error",
        "error",
        "Inductor failed, and the exception inside is not one that a cache is known to cause.",
        Advice("Read the exception that it wraps.", BISECT),
    ),
]

_ONLY_IN_LOGS: dict[Blame, list[Rule]] = {
    "cache": _CACHE_CAUSES,
    "suspect": _SUSPECTS,
    "unknown": _UNDECIDED,
    "not-cache": _OTHER_CAUSES,
}
CAUSES = RULES | {rule.name: rule for rules in _ONLY_IN_LOGS.values() for rule in rules}
_BLAMES = {rule.name: blame for blame, rules in _ONLY_IN_LOGS.items() for rule in rules}


def _tool_case(tool: Tool) -> tuple[str, Advice]:
    meaning = (
        f"The fault is in the cache of {tool.name}, which is in {tool.folder} unless "
        f"{tool.variable} moves it."
    )
    repair = "`cachedoctor fix`, in the job's environment, repairs damage there."
    first = [repair] if tool.is_repaired else []
    return meaning, Advice(*first, f"{_OWN_FOLDER} in {tool.variable}.")


def _waiting_case(tool: Tool) -> tuple[str, Advice]:
    meaning = (
        f"The log ends while {tool.name} builds a module, or waits for its lock. That is in "
        f"{tool.folder} unless {tool.variable} moves it."
    )
    return meaning, Advice(
        "While nvcc or ninja is running, wait: one module can take half an hour.",
        "If neither is, another job or a dead one holds the lock. `cachedoctor scan` names a "
        f"stale one, and a local folder in {tool.variable} keeps other nodes out.",
    )


# By rule and case, the meaning and the advice where a log shows more than the rule says.
_CASES = {
    **{("other-cache", tool.name): _tool_case(tool) for tool in TOOLS},
    **{("other-cache", tool.name + WAITING): _waiting_case(tool) for tool in TOOLS},
    ("cache-damaged", "signal"): (
        f"The job died of SIGBUS, with no word on where. {CUT_LIBRARY}",
        CAUSES["cache-damaged"].advice,
    ),
    ("name-too-long", "back end"): (
        "A name in the cache is over the limit. A back end made it, not Triton, so the hook "
        "cannot shorten it.",
        Advice(
            "Upgrade that back end, or have Inductor leave the operations out of its kernel "
            "names: set torch._inductor.config.triton.descriptive_names and "
            "cpp.descriptive_names to False."
        ),
    ),
    ("dir-unwritable", "shared"): (
        "A job cannot write in a cache in a shared folder, as happens when another user made it.",
        RULES["dir-unwritable"].advice,
    ),
    ("dir-unquoted", "TMPDIR"): (
        "TMPDIR has a space, a quote or a backslash, which torch does not quote when it compiles "
        "a header there.",
        Advice(
            "Set TMPDIR to a plain path: `export TMPDIR=/var/tmp`.",
            "The cache's path must be plain too.",
        ),
    ),
    ("concurrent-race", "old Triton"): (
        "Triton read another rank's temporary file. An old Triton does that even on a local disk.",
        Advice("Upgrade Triton, or give each rank a TRITON_CACHE_DIR of its own."),
    ),
    ("library-foreign", "processor"): (
        "The loader calls a cached library missing, as it does one built for another processor.",
        _FOREIGN,
    ),
    ("library-foreign", ""): (RULES["library-foreign"].meaning, _FOREIGN),
    ("library-foreign", "extension"): (
        "A torch extension lacks a symbol. It was built for another torch, or its source is wrong.",
        Advice(_FIND_IT),
    ),
    ("entry-partial", "vLLM"): (
        "A compile that failed, or one in another process, left vLLM's folder unfinished.",
        Advice(
            "Let one server at a time fill a cache.",
            "If it fails alone too, `cachedoctor bisect --fix -- CMD` finds out, and "
            "quarantines the guilty entries alone.",
        ),
    ),
    ("entry-suspect", "empty"): (
        "vLLM loaded a saved model that holds no compiled graph, so it runs uncompiled.",
        Advice(
            "Remove that file, and vLLM compiles the model again.",
            "With a CMD that fails on this line of the log, `cachedoctor bisect --fix -- CMD`"
            " does so.",
        ),
    ),
    ("cache-disabled", "vLLM"): (
        "With TORCHINDUCTOR_FORCE_DISABLE_CACHES=1, torch saves no graph, and vLLM fails so.",
        Advice("Unset it in the job's environment. VLLM_DISABLE_COMPILE_CACHE=1 is vLLM's switch."),
    ),
    ("cache-disabled", "redis"): (
        "A remote cache is turned on, and its client is not installed.",
        Advice(
            "Install the client: `pip install redis`.",
            "Or remove the setting, which `cachedoctor preflight` names.",
        ),
    ),
    ("cache-disabled", "no back end"): (
        "TRITON_CACHE_MANAGER turns on Triton's remote cache, which has been given no back end.",
        Advice("Set TRITON_REMOTE_CACHE_BACKEND, or turn it off: `unset TRITON_CACHE_MANAGER`."),
    ),
    ("autotune-unsaved", "timed"): (
        RULES["autotune-unsaved"].meaning,
        Advice(
            "Have it save them: `export TRITON_CACHE_AUTOTUNING=1`.",
            "If it goes on, `cachedoctor why -- CMD` says why.",
        ),
    ),
    ("shape-error", "generated"): (
        "A tensor's shape, stride or index is not what the compiled code expects.",
        Advice(
            "Run with TORCHDYNAMO_DISABLE=1 to see whether it fails uncompiled too.",
            "If not, `cachedoctor bisect -- CMD` runs the job with and without the cache to "
            "find out.",
        ),
    ),
    ("compile-failed", "unread"): (
        "A compiler failed, with an error that cachedoctor does not know.",
        Advice(
            "Read the compiler's first error.",
            "`cachedoctor preflight` tries a tiny kernel, which tells a broken toolchain from"
            " a fault in one graph.",
            BISECT,
        ),
    ),
}
_BLAMES_OF_CASES: dict[tuple[str, str], Blame] = {
    ("shape-error", "generated"): "unknown",
    ("compile-failed", "unread"): "unknown",
    ("library-foreign", "extension"): "suspect",
}


def rule_of(name: str, case: str = "") -> Rule:
    rule = CAUSES[name]
    meaning, advice = _CASES.get((name, case), (rule.meaning, rule.advice))
    return rule._replace(meaning=meaning, advice=advice)


def blame_of(name: str, case: str = "") -> Blame:
    """Tell whether the cache or its setup is at fault, as against the toolchain or the program."""
    if (name, case) in _BLAMES_OF_CASES:
        return _BLAMES_OF_CASES[name, case]
    return _BLAMES.get(name, "not-cache" if CAUSES[name].is_about_tools else "cache")
