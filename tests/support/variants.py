"""Jobs that change one thing at a time, with what `why` must say of each."""

import json
import re
import shutil
import sys
from typing import NamedTuple

from cachedoctor import why
from tests.support.common import CLI, RECORDS, WORKLOADS, run, validated
from tests.support.judge import site_of
from tests.support.torches import TorchJob

SAME, NOTHING = "same", ()


class Case(NamedTuple):
    live: tuple
    """Patterns for the causes, as `causes` spells them. Each must match one, and no other be left."""
    offline: object = SAME
    before: tuple = ()
    """The variants that fill the cache after `base`."""


def changed(pattern, *rest, **more):
    return Case((f"changed {pattern}",), *rest, **more)


HITS = Case(NOTHING)
INDUCTOR = r"torch\._inductor\.config\."
AOT_ONLY = ("changed the grad mode, the name of a local variable, or a setting in .*",)
GRADIENTS = ("changed whether it needs gradients .*: False -> True",)
OPAQUE = "changed the code: .*relu.h.* -> .*opaque.*"
TORCH = {
    "base": HITS,
    "config": changed(INDUCTOR + "epilogue_fusion: True -> False"),
    "max_autotune": changed(INDUCTOR + "max_autotune: False -> True"),
    "config_env": changed(INDUCTOR + r"size_asserts \(TORCHINDUCTOR_SIZE_ASSERTS\): True -> False"),
    "env_unrelated": HITS,
    "tag": changed(r"torch\.compiler\.config\.cache_key_tag .*:  -> v2"),
    "shape": changed(r"the shape of x: \[8, 128\] -> \[16, 128\]"),
    "dtype": changed("the dtype of x and 2 more inputs: float32 -> float64"),
    "stride": changed(r"the stride of x: \(128, 1\) -> \(1, 8\)"),
    "requires_grad": changed("requires_grad of x: False -> True", GRADIENTS),
    "requires_grad_again": Case(("never-saved .*",), None, ("requires_grad",)),
    "no_grad": changed(r"torch\.set_grad_enabled .*: True -> False", AOT_ONLY),
    "train": changed(
        r"requires_grad of self\.linear\.weight and 1 more input: False -> True", GRADIENTS
    ),
    "threads": changed(r"the number of CPU threads: 1 -> 2"),
    "matmul_precision": changed(r"torch\.set_float32_matmul_precision: highest -> high"),
    "deterministic": changed(r"torch\.use_deterministic_algorithms: False -> True"),
    "default_dtype": changed(r"torch\.set_default_dtype: torch\.float32 -> torch\.float64"),
    "autocast": changed(
        r'torch\.autocast\("cpu"\): \(not set\) -> torch\.bfloat16',
        ("changed the graph: .*bfloat16.*",),
    ),
    "code": changed(r"the code: return torch\.relu.* -> return torch\.abs.*"),
    "constant": changed(r"the code: .* 2\.0 -> .* 3\.0"),
    "tensor_constant": changed(r"the code: .* 2\.0 -> .*torch\.tensor.*"),
    "weights": HITS,
    "rename_local": changed("the code: h = .* -> hidden = .*", AOT_ONLY),
    "rename_arg": changed("the name of an input: x -> batch"),
    "file_moved": HITS,
    "line_moved": HITS,
    "pass_uuid": changed(INDUCTOR + "post_grad_custom_post_pass: None -> v1"),
    "pass_uuid2": changed(INDUCTOR + "post_grad_custom_post_pass: v1 -> v2", before=("pass_uuid",)),
    "pass_no_uuid": Case(("bypass Unsupported post grad custom pass",), NOTHING),
    "pass_address": Case(
        (f"unstable {INDUCTOR}post_grad_custom_post_pass: .*0x.* -> .*0x.*",),
        before=("pass_address",),
    ),
    "hashseed": Case(
        (f"unstable {INDUCTOR}unsafe_marked_cacheable_functions: .*",), before=("hashseed",)
    ),
    "uncacheable_op": Case(("bypass Can't cache HigherOrderOperator.*",), NOTHING),
    "allow_in_graph": Case(("bypass .*opaque.*", OPAQUE), ("changed the (code|graph): .*",)),
    "allow_in_graph_again": Case(("bypass .*opaque.*",), None, ("allow_in_graph",)),
    "functorch_config": changed(
        r"torch\._functorch\.config\.activation_memory_budget: 1\.0 -> 0\.5", AOT_ONLY
    ),
    "dynamo_config": HITS,
    "dynamic": Case(("changed the code: .*sum.*", r"changed the shape of x: \[8, 128\] -> \[s.*")),
    "dynamic_other_size": Case(NOTHING, before=("dynamic",)),
    "dynamic_guard": Case(
        (r"guard cached only for .*x\.size\(0\) <= 4096.*",), before=("dynamic",)
    ),
    "recompile": Case(
        ("recompile .*x.* size mismatch at index 0. expected 8, actual 16",),
        (r"changed the shape of x: \[8, 128\] -> \[s.*",),
    ),
    "disabled": Case(("disabled .*TORCHINDUCTOR_FORCE_DISABLE_CACHES.*",), NOTHING),
    "cxx_path": changed(INDUCTOR + r"cpp\.cxx \(CXX\): .* -> .*/usr/bin/g\+\+.*"),
}
CACHED_PRINT = changed("the (code|graph): .*_print.*")
NO_PASSES = "torch 2.4 has no CustomGraphPass, and crashes on a plain function"
OTHER_TORCHES = {
    # It has no AOT cache, and fewer parts in its key.
    "2.4.1": {
        **dict.fromkeys(["tag", "no_grad", "threads", "default_dtype", "functorch_config"], HITS),
        **dict.fromkeys(["rename_local", "rename_arg"], HITS),
        **dict.fromkeys(["pass_uuid", "pass_uuid2", "pass_no_uuid", "pass_address"], NO_PASSES),
        "hashseed": "torch 2.4 has no such setting",
        "requires_grad": Case(GRADIENTS),
        "train": Case(GRADIENTS),
        "requires_grad_again": Case(NOTHING, before=("requires_grad",)),
        "autocast": changed("the graph: .*bfloat16.*"),
        "uncacheable_op": Case(("bypass torch compiled it without a lookup",)),
        "allow_in_graph": Case((OPAQUE,)),
        "allow_in_graph_again": Case(NOTHING, before=("allow_in_graph",)),
        "dynamic_guard": Case(NOTHING, before=("dynamic",)),
        "recompile": Case(("recompile a guard failed, and torch does not tell which",)),
    },
    "2.8.0": {
        **dict.fromkeys(["threads", "default_dtype"], HITS),
        "autocast": TORCH["autocast"]._replace(live=(r"changed torch\.autocast: False -> True",)),
        "uncacheable_op": CACHED_PRINT._replace(offline=("changed the graph: .*",)),
        "dynamic_guard": Case(NOTHING, before=("dynamic",)),
    },
    "2.16.0": {
        "config_env": TORCH["config_env"]._replace(
            offline=(f"changed {INDUCTOR}size_asserts: .*",)
        ),
        "autocast": TORCH["autocast"]._replace(
            live=(r"changed torch\.autocast.*False.* -> .*True.*",)
        ),
        "uncacheable_op": CACHED_PRINT,
    },
}
BODY = ("changed the kernel's code, a function that it calls, or a constexpr",)
UNSEEN = ("changed a comment in the source, an unused constexpr, or Triton's build",)
TRITON = {
    "base": HITS,
    "num_warps": changed("num_warps: 4 -> 8"),
    "num_stages": changed("num_stages: 3 -> 2"),
    "constexpr": changed("the constant BLOCK: 128 -> 256", BODY),
    "dtype": Case(
        tuple(rf"changed the type of ({a}): \*fp32 -> \*fp16" for a in ("x|arg0", "out|arg1"))
    ),
    "alignment": changed("whether (n|arg2) is divisible by 16: True -> False"),
    "code": changed(r"the source of add: .*\+ STEP.* -> .*- STEP.*", BODY),
    "comment": changed("the source of add: .* -> .*# a comment", UNSEEN),
    "helper_code": changed(r"the source of twice: return v \* 2 -> return v \* 3", BODY),
    "helper_moved": changed(
        "the line at which twice begins: 10 -> 12", ("changed the lines of the kernel, or .*",)
    ),
    "line_moved": changed("the line at which add begins: [56] -> [89]"),
    "file_moved": HITS,
    "global_constexpr": changed("the global STEP: 1 -> 5", BODY),
    "env_var": changed(r"DISABLE_LLVM_OPT: \(not set\) -> true"),
    "env_unrelated": HITS,
    "arch": changed("the GPU architecture: cuda:(sm_)?90 -> cuda:(sm_)?80"),
    "address": Case(("unstable the constant TAG: .*0x.* -> .*0x.*",), UNSEEN, ("address",)),
    "hashseed": Case(("unstable the constant TAG: [a-h,]+ -> [a-h,]+",), UNSEEN, ("hashseed",)),
    "always_compile": Case(("disabled TRITON_ALWAYS_COMPILE is on",), NOTHING),
}


def torch_case(version, variant):
    """The case as it is in that torch, or why it does not exist there."""
    case = OTHER_TORCHES.get(version, {}).get(variant, TORCH[variant])
    is_mute = version == "2.4.1" and not isinstance(case, str)
    return case._replace(offline=NOTHING) if is_mute else case


def causes(misses):
    """Each distinct change or reason of a report's misses, in one line."""
    found = set()
    for miss in misses:
        for change in miss["changes"]:
            values = f": {change['before']} -> {change['after']}"
            found.add(f"{miss['verdict']} {change['part']}{values if values != ':  -> ' else ''}")
        if not miss["changes"]:
            found.add(f"{miss['verdict']} {miss['reason'] or ''}".strip())
    return sorted(found)


def assert_causes(misses, patterns):
    found = causes(misses)
    matches = [[each for each in found if re.fullmatch(p, each, re.S)] for p in patterns]
    assert sorted(each for some in matches for each in some) == found, (found, patterns)
    assert all(len(some) == 1 for some in matches), (found, patterns)


class Variants:
    """A cache that `base` has filled under the recorder, and that is put back for each case."""

    def __init__(self, home, python, script, **env):
        self.root, self.home = home / "cache", home
        self.command = [python, WORKLOADS / script]
        self.env = {**env, "TMPDIR": home, "CACHEDOCTOR_STATE_DIR": home / "state"}
        self.seed = 0
        assert causes(self.why("base")["misses"]) in (["new"], [])
        shutil.copytree(self.root, home / "base")

    @classmethod
    def of_torch(cls, version, home):
        job = TorchJob(version, home)
        # It is off by default in torch 2.4.
        env = {"TORCHINDUCTOR_FX_GRAPH_CACHE": 1} if version == "2.4.1" else {}
        env |= {**job.env, "TORCHINDUCTOR_CACHE_DIR": home / "cache"}
        return cls(home, job.python, "vary_torch.py", **env)

    @classmethod
    def of_triton(cls, version, home):
        env = {"PYTHONPATH": site_of(version), "TRITON_CACHE_DIR": home / "cache"}
        return cls(home, sys.executable, "vary_triton.py", **env)

    def restore(self, recorded=True):
        shutil.rmtree(self.root)
        shutil.copytree(self.home / "base", self.root)
        if not recorded:
            self.forget()
        return self

    def forget(self):
        for folder in list(self.root.rglob(RECORDS)):
            shutil.rmtree(folder)

    def start(self, variant, *prefix, **env):
        self.seed += 1
        env = {**self.env, "VARIANT": variant, "PYTHONHASHSEED": self.seed, **env}
        return run(*prefix, *self.command, env=env)

    def why(self, variant, **env):
        """The report, with the job's own under `job`."""
        output = self.home / "why.json"
        done = self.start(variant, *CLI, "why", "--format=json", "--output", output, "--", **env)
        assert done.returncode == 0, done.stderr[-3000:]
        report = validated(json.loads(output.read_text()))
        return {**report, "job": json.loads(done.stdout.splitlines()[-1])}

    def check(self, variant, case):
        self.restore()
        for earlier in case.before:
            self.why(earlier)
        known = {path.name for path in self.root.rglob("*")}
        report = self.why(variant.removesuffix("_again"))
        assert report["notes"] == []
        assert_causes(report["misses"], case.live)
        assert report["misses"] or report["hits"]
        own_count = report["job"].get("fx")
        if own_count:
            assert report["layers"]["fx"]["hits"] == own_count.get("hit", 0)
        if case.offline is not None:
            self.forget()
            misses = validated(why(self.root).to_json())["misses"]
            if case.before:
                misses = [m for m in misses if m["key"] not in known or m["verdict"] == "guard"]
            assert_causes(misses, case.live if case.offline == SAME else case.offline)
        return report
