"""The registry of rules. It feeds the reports, `explain`, `--select` and docs/rules.md."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from cachedoctor.core.advice import (
    ADD_FOR_ROOT,
    ELSEWHERE,
    FIX,
    FIX_DEEP,
    PRUNE_KERNEL,
    PRUNE_STALE,
    SHOW_STALE,
    Advice,
)
from cachedoctor.errors import CacheDoctorError

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


class Rule(NamedTuple):
    name: str
    severity: Severity
    """The usual severity. A finding may carry another."""
    meaning: str
    advice: Advice
    cost: str = ""
    """What it does to jobs, where a finding's message does not say."""
    is_about_paths: bool = False
    """Whether a move of the cache is what causes it."""
    is_about_tools: bool = False
    """Whether the toolchain or the program is at fault, and not the cache or its setup."""
    gives_way: bool = False
    """Whether a store's entry should take the place of one that has this fault, and is whole."""


_CRASH = "Jobs may crash."
_MISS = "Jobs compile again."
_WRONG = "Jobs may crash, or get wrong numbers."
_WASTE = "It only takes space."
_NO_COMPILE = "A compile may fail."
_UNTUNED = "Jobs lose tuning results."
_REBUILT = Advice((FIX, " quarantines the file, and the job writes it again."))
_RECOMPILED = Advice((FIX, " quarantines that entry alone, and the next job makes it again."))
_SHORTEN = Advice(
    (FIX, " gives the entry short names."),
    "Run the job as `cachedoctor run -- CMD` so that the next long name fits too.",
)
_REPOINTED = Advice((FIX, " updates the paths."), ADD_FOR_ROOT)
NOT_REPOINTED = Advice((FIX, " quarantines it."), ADD_FOR_ROOT)
REFILL = "Fill the cache with the job's own torch, Triton and GPU."
_STALE = Advice(
    (PRUNE_STALE, " removes it for good, with every other entry that the job's Python cannot use."),
    "The job then compiles it again.",
)

_CACHE = [
    Rule(
        "name-too-long",
        "error",
        "A file name is over the limit, or the longer name that Triton writes first was over it.",
        _SHORTEN,
        _CRASH,
    ),
    Rule(
        "path-too-long",
        "error",
        "A path is over the limit, or the longer path that Triton writes first was over it.",
        Advice(_SHORTEN, "Migrating to a shorter root helps as well."),
        _CRASH,
    ),
    Rule(
        "write-will-fail",
        "error",
        "A generated module needs a kernel that is not cached yet, and its name or path is too "
        "long for Triton to write without the hook.",
        Advice("Run the job as `cachedoctor run -- CMD`."),
        _CRASH,
    ),
    Rule(
        "name-collision",
        "error",
        "Two names differ only in a way that the target file system ignores, or two different "
        "entries need the same path.",
        Advice((FIX, " gives them distinct names where it can, and otherwise keeps one.")),
        _WRONG,
    ),
    Rule(
        "name-truncated",
        "warning",
        "A kernel's name is over 150 characters, so a second start compiles it, but for the hook.",
        Advice(
            "Run the job under `cachedoctor run`.",
            "Or fill the cache with TORCHINDUCTOR_UNIQUE_KERNEL_NAMES=0.",
        ),
    ),
    Rule(
        "manifest-missing",
        "error",
        "A complete entry has no manifest, so Triton cannot find it.",
        Advice((FIX, " writes the manifest from the files.")),
        _MISS,
    ),
    Rule(
        "manifest-corrupt",
        "error",
        "A manifest is empty, cut short, of no known shape, or lists no binary.",
        Advice((FIX, " writes the manifest again from the files.")),
        _CRASH,
    ),
    Rule(
        "manifest-stale",
        "error",
        "A manifest names another folder: the cache was moved or copied.",
        _REPOINTED,
        "Jobs may recompile.",
        is_about_paths=True,
    ),
    Rule(
        "member-missing",
        "error",
        "A file that an entry needs is missing, or is IR that cannot be read.",
        Advice((FIX, " quarantines the entry, or drops missing IR from its manifest.")),
        _CRASH,
    ),
    Rule(
        "metadata-corrupt", "error", "Triton cannot read an entry's metadata.", _RECOMPILED, _CRASH
    ),
    Rule(
        "binary-corrupt",
        "error",
        "A kernel's binary is empty, cut short or another kernel's. A job may hang or crash.",
        _RECOMPILED,
        "Jobs may hang or crash.",
    ),
    Rule("key-mismatch", "error", "An entry lies under another kernel's key.", _RECOMPILED, _WRONG),
    Rule(
        "source-corrupt",
        "error",
        "Generated source is damaged. A job may crash or compute wrong numbers.",
        _REBUILT,
        _WRONG,
    ),
    Rule(
        "autotune-corrupt",
        "error",
        "An autotuning result is cut short or damaged.",
        _REBUILT,
        _CRASH,
    ),
    Rule("graph-corrupt", "error", "A pickled graph is cut short or altered.", _REBUILT, _CRASH),
    Rule("library-corrupt", "error", "A compiled library is empty or cut short.", _REBUILT, _CRASH),
    Rule(
        "header-corrupt",
        "error",
        "A precompiled header is unfinished or cut short.",
        _REBUILT,
        _CRASH,
    ),
    Rule(
        "graph-stale",
        "warning",
        "A graph names the folder that the cache was in before. If that path is in generated C++, "
        "it cannot be updated, and the file has to be made again.",
        _REPOINTED,
        "Jobs use the old folder.",
        is_about_paths=True,
    ),
    Rule(
        "artifact-corrupt",
        "error",
        "A vLLM artifact or `model` file, or a Mega-Cache blob, is cut short or altered.",
        Advice((FIX, " quarantines it and the files that depend on it.")),
        "Jobs crash or compile again.",
    ),
    Rule(
        "blob-saved-twice",
        "error",
        "A process saved a Mega-Cache blob again after more compiles, so torch drops the earlier "
        "graphs.",
        Advice((FIX, " rewrites the blob so that every graph loads.")),
        _MISS,
    ),
    Rule(
        "pack-corrupt",
        "error",
        "A pack in a store, or its index, is cut short or altered, so nothing is taken from it.",
        Advice("`cachedoctor compact` removes it, and the next `push` sends its entries again."),
        _MISS,
    ),
    Rule(
        "handle-dangling",
        "error",
        "vLLM's handle file names an artifact that is missing or unusable, so vLLM cannot start.",
        Advice((FIX, " quarantines the handle file, and vLLM compiles that model again.")),
        _CRASH,
    ),
    Rule(
        "handle-stale",
        "error",
        "vLLM's handle file names another folder, which vLLM before 0.32 opens.",
        _REPOINTED,
        _CRASH,
        is_about_paths=True,
    ),
    Rule(
        "lock-stale",
        "error",
        "A killed build of a torch extension or of AITER left a lock, on which later jobs wait.",
        Advice(
            (FIX, " quarantines an extension's lock."), "Then restart the jobs that were waiting."
        ),
        "Jobs wait for ever.",
    ),
    Rule(
        "build-moved",
        "error",
        "A module of FlashInfer's or tvm-ffi's names the folder that the cache was in before.",
        _REPOINTED,
        _MISS,
        is_about_paths=True,
    ),
    Rule(
        "build-outdated",
        "warning",
        "ninja will build a module again, as after a new install or a copy that lost the file "
        "times.",
        Advice((FIX, " gives it new times, as its inputs are proven to be the same.")),
        _MISS,
        gives_way=True,
    ),
    Rule(
        "build-stale",
        "error",
        "ninja takes a module for up to date, but it was built from other sources or headers.",
        _RECOMPILED,
        _WRONG,
    ),
    Rule(
        "library-stale",
        "error",
        "One of Triton's helper libraries has the path of another root compiled into it.",
        _REBUILT,
        _CRASH,
        is_about_paths=True,
    ),
    Rule(
        "library-foreign",
        "error",
        "A job here cannot link a library: it needs another processor, Python, library or symbol.",
        _STALE,
        _CRASH,
    ),
    Rule(
        "cpu-mismatch",
        "error",
        "A graph would hit on this host, but its C++ is for another vector width, such as AVX-512 "
        "on a host with AVX2.",
        Advice(
            (FIX, " quarantines the graph, and the job compiles it again."),
            "If only other hosts use this cache, give their width in CACHEDOCTOR_VECTOR_BITS.",
        ),
        _WRONG,
    ),
    Rule(
        "graph-foreign",
        "error",
        "A packed cache, or a copy for another place, has C++ that is for another vector width "
        "than this host's.",
        Advice(
            "Use it on hosts of that width.",
            (
                PRUNE_STALE,
                " removes such graphs from a folder, and `migrate` leaves them out of one that is"
                " for this host.",
            ),
        ),
        _WRONG,
    ),
    Rule(
        "temp-leftover",
        "warning",
        "An interrupted writer left a temporary file over an hour ago.",
        Advice((FIX, " quarantines it.")),
        _WASTE,
    ),
    Rule(
        "entry-partial",
        "warning",
        "A compile stopped halfway over an hour ago.",
        Advice((FIX, " quarantines its files.")),
        _WASTE,
    ),
    Rule(
        "tunableop-corrupt",
        "error",
        "A TunableOp file has malformed or repeated rows, or was saved in a form torch refuses.",
        Advice((FIX, " drops those rows and saves the rest as torch does.")),
        _UNTUNED,
    ),
    Rule(
        "tunableop-mismatch",
        "error",
        "This host would ignore a TunableOp file, or some of its rows.",
        Advice("Move the file away and tune again here with PYTORCH_TUNABLEOP_ENABLED=1."),
        _UNTUNED,
    ),
    Rule(
        "hook-required",
        "info",
        "Only the hook can find this entry. Without it, Triton compiles the kernel again.",
        Advice('Run the job as `cachedoctor run -- CMD`, or after `eval "$(cachedoctor env)"`.'),
        _MISS,
    ),
    Rule(
        "unreadable",
        "error",
        "A path could not be examined.",
        Advice(
            "Check its permissions and its mount.", "Pass a link's target as a PATH of its own."
        ),
        "It was not checked.",
    ),
    Rule(
        "unknown-format",
        "warning",
        "A path is in a format that this release does not know, and was not fully checked.",
        Advice("If Triton or torch wrote it, try a newer cachedoctor."),
    ),
]

_HOST = [
    Rule(
        "kernel-global",
        "error",
        "A @triton.jit function reads a global that Triton refuses or leaves out of the key.",
        Advice(
            "Pass the value as a `tl.constexpr` argument.",
            ("After changing such a global, run ", PRUNE_KERNEL, "."),
        ),
        is_about_tools=True,
    ),
    Rule(
        "dir-unwritable",
        "error",
        "A job cannot write in the cache directory.",
        Advice(("Make it writable, or move the cache: ", ELSEWHERE, ".")),
        _CRASH,
    ),
    Rule(
        "dir-untrusted",
        "warning",
        "Another user owns the job's cache or store, or can write in it, and so can run code in "
        "the job.",
        Advice(
            "Unless you trust them, start a new cache in a folder that only the job's user "
            "can write."
        ),
    ),
    Rule(
        "dir-noexec",
        "error",
        "The cache is on a noexec mount, so compiled libraries cannot be loaded.",
        Advice(("Mount it with exec, or move the cache: ", ELSEWHERE, ".")),
        _CRASH,
    ),
    Rule(
        "dir-full",
        "error",
        "The cache's file system is out of space or inodes.",
        Advice(
            ("Free some space, and repair the files that were cut short with ", FIX, "."),
            ("Or move the cache: ", ELSEWHERE, "."),
        ),
        _CRASH,
    ),
    Rule(
        "dir-network",
        "warning",
        "The cache is on a network file system, where ranks that compile at once crash.",
        Advice(("Give each node its own local cache: ", ELSEWHERE, ".")),
        "Ranks that compile there at once may crash.",
    ),
    Rule(
        "dir-unquoted",
        "error",
        "The cache's path or TMPDIR has a space, a quote or a backslash, which torch does not "
        "quote for the C++ compiler. With such a TMPDIR, even a hit on a C++ kernel crashes.",
        Advice(
            "Copy the cache to a plain path with `cachedoctor migrate SRC DEST`, and set "
            "TORCHINDUCTOR_CACHE_DIR to DEST.",
            ("Or start a new cache: ", ELSEWHERE, "."),
            "TMPDIR must be plain too.",
        ),
        "Jobs crash when they next need the C++ compiler.",
    ),
    Rule(
        "locks-unwritable",
        "error",
        "Inductor takes a lock for each C++ kernel, even on a hit, and cannot write it.",
        Advice(
            "Make the folder `locks` in the cache writable for the job's user, with all that "
            "is in it."
        ),
        _CRASH,
    ),
    Rule(
        "cache-disabled",
        "warning",
        "A setting turns a cache off, or turns on one that cannot work.",
        Advice("Remove that setting.", "`cachedoctor preflight` names those in the environment."),
    ),
    Rule(
        "autotune-unsaved",
        "info",
        "Triton times an autotuned kernel again at every start, unless it saves the results.",
        Advice("Have it save them: `export TRITON_CACHE_AUTOTUNING=1`."),
    ),
    Rule(
        "user-unnamed",
        "error",
        "The user id has no name, which torch before 2.13 needs for its default folder.",
        Advice("`export USER=app`.", "Setting TORCHINDUCTOR_CACHE_DIR is not enough."),
        _CRASH,
    ),
    Rule(
        "name-budget",
        "info",
        "The longest kernel name that this Triton can write here.",
        Advice("Run the job as `cachedoctor run -- CMD` to lift the limit."),
    ),
    Rule(
        "torch-missing",
        "error",
        "The job's interpreter has neither torch nor Triton, or cannot import them.",
        Advice(
            "Name the job's interpreter: `cachedoctor preflight --python /path/to/venv/bin/python`."
        ),
        is_about_tools=True,
    ),
    Rule(
        "triton-missing",
        "error",
        "torch finds no working Triton, so it cannot compile for a GPU.",
        Advice(
            "Install the Triton that your torch requires: `pip install triton`, or `pip "
            "install triton-windows`."
        ),
        _NO_COMPILE,
        is_about_tools=True,
    ),
    Rule(
        "triton-mismatch",
        "error",
        "The installed Triton is not the one that torch was built for.",
        Advice("Install the version that `pip check` names, or reinstall torch."),
        _NO_COMPILE,
        is_about_tools=True,
    ),
    Rule(
        "gpu-too-old",
        "error",
        "The GPU is older than Triton supports (compute capability 7.0).",
        Advice(
            "Choose another with CUDA_VISIBLE_DEVICES, or skip compiling: `export "
            "TORCHDYNAMO_DISABLE=1`."
        ),
        _NO_COMPILE,
        is_about_tools=True,
    ),
    Rule(
        "gpu-missing",
        "error",
        "No GPU is visible, or its driver library is not found.",
        Advice(
            "Check `nvidia-smi`, CUDA_VISIBLE_DEVICES and the container's `--gpus all`.",
            "TRITON_LIBCUDA_PATH names the folder of libcuda.so.1.",
        ),
        is_about_tools=True,
    ),
    Rule(
        "compiler-missing",
        "error",
        "No working C or C++ compiler. Inductor needs one even with a warm cache.",
        Advice(
            "`apt-get install g++`, or name one in CC and CXX.",
            "On Windows, start from a Visual Studio developer prompt.",
        ),
        _NO_COMPILE,
        is_about_tools=True,
    ),
    Rule(
        "python-headers-missing",
        "error",
        "Python.h is not installed, so launchers and C++ kernels cannot be built.",
        Advice(
            "`apt-get install python3-dev`, or `dnf install python3-devel`, for the job's Python."
        ),
        _NO_COMPILE,
        is_about_tools=True,
    ),
    Rule(
        "compile-failed",
        "error",
        "The toolchain failed to build a kernel.",
        Advice(
            "Read the compiler's first error.",
            "`cachedoctor preflight` tries a tiny kernel, which tells a broken toolchain from"
            " a fault in one graph.",
        ),
        _NO_COMPILE,
        is_about_tools=True,
    ),
    Rule(
        "cache-fit",
        "info",
        "How much of the cache was made by these versions, for this device.",
        Advice(REFILL, (SHOW_STALE, " shows what other versions left.")),
    ),
    Rule(
        "kernel-failed",
        "error",
        "A kernel is damaged, cannot be found or loaded, or computes wrong results.",
        Advice(
            ("Run ", FIX_DEEP, "."), ("Remove a kernel that still fails with ", PRUNE_KERNEL, ".")
        ),
    ),
]

CACHE_RULES = {rule.name: rule for rule in _CACHE}
HOST_RULES = {rule.name: rule for rule in _HOST}
RULES = CACHE_RULES | HOST_RULES


def resolve(names: Iterable[str]) -> frozenset[str]:
    """Return the rules that the user named. Each name may be a list with commas."""
    chosen = frozenset(part.strip() for name in names for part in name.split(",")) - {""}
    if unknown := chosen - RULES.keys():
        name = min(unknown)
        raise CacheDoctorError(f"Unknown rule {name!r}. {suggestion(name, RULES)}")
    return chosen


def suggestion(name: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {close[0]}?" if close else "`cachedoctor explain rules` lists them."
