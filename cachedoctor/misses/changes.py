"""Each part that differs, as the user would name it and set it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cachedoctor import words
from cachedoctor.core.key import Key
from cachedoctor.misses import code, differ, inputs
from cachedoctor.recorder.parts import scrubbed

_UNSET = "(not set)"
_MAX_DIFF_LINES, _MAX_VALUE = 6, 4000
# As `repr`, `hex` and `id` give it.
_ADDRESS = re.compile(r"(?<= at )0x[0-9a-fA-F]+|\b0x[57][0-9a-fA-F]{11}\b|\b(1[34]|9)[0-9]{13}\b")
_SYMBOL = re.compile(r"\b[su][0-9]+\b")
_THREADS = "cpp_runtime_thread_count"
_MATMUL = "torch.backends.cuda.matmul"
# The first pattern that matches a part gives its name.
_NAMES = (
    (r"inductor_config\[cpp\.cxx\]", "torch._inductor.config.cpp.cxx (CXX)"),
    (r"inductor_config\[(triton\.cudagraphs)\]", r'torch._inductor.config.\1 ("reduce-overhead")'),
    (r"inductor_config\[(.*)\]", r"torch._inductor.config.\1"),
    (r"inductor_config_comms\[(.*)\]", r"torch._inductor.config_comms.\1"),
    (r"autograd_config\[(.*)\]", r"torch._functorch.config.\1"),
    (r"autograd_config", "a setting in torch._functorch.config"),
    (r"(\w+_(custom_\w*pass|passes|partitioner_fn))(\[.*)?", r"torch._inductor.config.\1"),
    (r"cache_key_tag", "torch.compiler.config.cache_key_tag (TORCH_COMPILE_CACHE_KEY_TAG)"),
    (r"cuda_matmul_settings\[0\]", "torch.set_float32_matmul_precision"),
    (r"cuda_matmul_settings\[1\]", f"{_MATMUL}.allow_fp16_reduced_precision_reduction"),
    (r"cuda_matmul_settings\[2\]", f"{_MATMUL}.allow_bf16_reduced_precision_reduction"),
    (r"deterministic_algorithms(_settings\[0\])?", "torch.use_deterministic_algorithms"),
    (r"deterministic_algorithms_settings\[1\]", "torch.use_deterministic_algorithms(warn_only)"),
    (r"deterministic\w+\[2\]", "torch.utils.deterministic.fill_uninitialized_memory"),
    (_THREADS, "the number of CPU threads"),
    (r"default_dtype", "torch.set_default_dtype"),
    (r"grad_enabled", "torch.set_grad_enabled (torch.no_grad, torch.inference_mode)"),
    (r"disable_amp", "torch.autocast"),
    (r"autocast_state\[(.*)\]", r'torch.autocast("\1")'),
    (r"fx_kwargs\[is_inference\]", "whether it needs gradients (requires_grad, torch.no_grad)"),
    (r"fx_kwargs\[static_input_idxs\]|aot_config", "which inputs are parameters or static"),
    (r"inputs_to_check.*", "the alignment of an input"),
    (r"fx_kwargs\[(.*)\]", r"the compile's \1"),
    (r"(torch|triton|vllm)_version", r"the \1 build"),
    (r"system_info\[device\]", "the GPU"),
    (r"system_info.*", "the Triton build or the CUDA version"),
    (r".*triton.*_source.*", "a Triton kernel that the graph calls"),
    (r"target", "the GPU architecture"),
    (r"assembler", "the version of ptxas"),
    (r"command", "the C++ compiler's command"),
    (r"options\[extern_libs\]", "the path of Triton's libraries"),
    (r"options", "an option, or Triton's libdevice"),
    (r"(?:options|variable)\[(.*)\]", r"\1"),
    (r"constant\[(.*)\]", r"the constant \1"),
    (r"type\[(.*)\]", r"the type of \1"),
    (r"alignment\[(.*)\]", r"whether \1 is divisible by 16"),
    (r"code\[source (.*)\]", r"the source of \1"),
    (r"code\[line (.*)\]", r"the line at which \1 begins"),
    (r"code\[global (.*)\]", r"the global \1"),
    (r"code", "a function that the kernel calls"),
    (r"body", "the kernel's code, a function that it calls, or a constexpr"),
    (r"body_lines", "the lines of the kernel, or of a function that it calls"),
    (r"tuning_key", "the autotuning key"),
    (r"configs", "the autotuning configurations"),
    (r"config\.(\w+)\[(.*)\]", r"\1.\2"),
    (r"config\.(.*)", r"\1"),
    (r"config_hash", "vLLM's configuration"),
    (r"code_hash\[(.*)\]", r"the file \1"),
    (r"code_hash", "a source file of the model"),
    (r"compiler_hash", "the torch build or Inductor's settings"),
)
_FLAGS = tuple(
    f"inductor_config[{name}]"
    for name in ("max_autotune", "coordinate_descent_tuning", "triton.cudagraphs")
)
_MODES: dict[tuple[str, ...], str] = {
    ("False", "False", "False"): "default",
    ("False", "False", "True"): "reduce-overhead",
    ("True", "True", "False"): "max-autotune-no-cudagraphs",
    ("True", "True", "True"): "max-autotune",
}
# `medium` has the same key as `high`.
_PRECISIONS = {"'none'": "highest", "'ieee'": "highest", "False": "highest"} | dict.fromkeys(
    ("'tf32'", "True"), "high"
)


@dataclass(frozen=True)
class Change:
    part: str
    before: str
    after: str
    topic: str
    """`build`, `setting`, `input` or `code`."""
    is_diff: bool = False
    """Whether `before` and `after` are the lines that were removed and added."""
    place: str = ""
    instability: str = ""
    """`address` or `order`, if that is all that differs."""
    is_shape: bool = False
    """Whether `before` and `after` are the shapes of an input."""
    case: str = ""
    """Chooses a remedy of its own, in place of its topic's."""

    def to_json(self) -> dict[str, object]:
        shown = {"part": self.part, "before": self.before, "after": self.after}
        return {**shown, "topic": self.topic, "place": self.place or None}


def describe(names: list[str], old: Key, new: Key) -> Iterator[Change]:
    """Describe each difference between two keys as a change that the user can act on.

    `names` come from `differ.differences`.
    """
    by_field = {difference.field: difference for difference in inputs.differences(old, new)}
    modes = [
        _MODES.get(tuple(key.parts.get(flag, ("", ""))[1] for flag in _FLAGS)) for key in (old, new)
    ]
    if all(modes) and len(set(names).intersection(_FLAGS)) > 1:
        yield Change("torch.compile(mode=...)", str(modes[0]), str(modes[1]), differ.SETTING)
        names = [name for name in names if name not in _FLAGS]
    for name in names:
        if name == "gm":
            yield _graph_change(old, new)
        elif name.startswith(differ.INPUTS):
            yield _input_change(by_field[name.partition(".")[2]])
        else:
            yield _part_change(name, old, new)


def _diff_change(part: str, diff: code.Diff, topic: str = differ.CODE) -> Change:
    sides = scrubbed(["\n".join(side) for side in (diff.removed, diff.added)])
    before, after = ("\n".join(_first_lines(side.splitlines())) for side in sides)
    return Change(part, before, after, topic, is_diff=True, place=diff.place)


def _first_lines(lines: list[str]) -> list[str]:
    shown, rest = [line[:300] for line in lines[:_MAX_DIFF_LINES]], len(lines) - _MAX_DIFF_LINES
    return [*shown, f"... and {words.count(rest, 'more line')}"] if rest > 0 else shown


def _graph_change(old: Key, new: Key) -> Change:
    if diff := code.source_diff(old, new):
        return replace(_diff_change("the code", diff), case="lines")
    if diff := code.graph_diff(old, new):
        has_lines = old.source and new.source
        return replace(_diff_change("the graph", diff), case="value" if has_lines else "")
    return Change("a tensor or a string that is a constant in the graph", "", "", differ.CODE)


def _input_change(difference: inputs.Difference) -> Change:
    field, names, before, after = difference
    if field == "count":
        part = "the number of inputs"
    elif field == "name":
        part = "the name of an input"
    else:
        others = f" and {words.count(len(names) - 1, 'more input')}" if len(names) > 1 else ""
        article = "torch's " if field == "hash" else "" if "_" in field else "the "
        part = f"{article}{field} of {names[0]}{others}"
    is_dynamic = field == "shape" and bool(_SYMBOL.search(before + after))
    case = "dynamic" if is_dynamic else "hash" if field == "hash" else ""
    return Change(part, before, after, differ.INPUT, case=case, is_shape=field == "shape")


def _display_name(name: str, old: Key, new: Key) -> str:
    matches = ((re.fullmatch(pattern, name, re.S), shown) for pattern, shown in _NAMES)
    shown = next((match.expand(shown) for match, shown in matches if match), name)
    if name == _THREADS:
        setters = (
            setter for setter in new.variables + old.variables if "threads" in setter.lower()
        )
        return next((s for s in setters if not s.startswith("TORCHINDUCTOR_")), shown)
    setting = name.removeprefix("inductor_config[").removesuffix("]")
    variable = "TORCHINDUCTOR_" + setting.replace(".", "_").upper()
    return f"{shown} ({variable})" if variable in old.variables + new.variables else shown


def _part_change(name: str, old: Key, new: Key) -> Change:
    shown, topic = _display_name(name, old, new), differ.topic_of(name)
    parts = differ.part_of(old, name), differ.part_of(new, name)
    # A record has been scrubbed already, but an entry has not.
    before, after = scrubbed([part[1] if part else _UNSET for part in parts])
    if name == "cuda_matmul_settings[0]" and _PRECISIONS.get(before) != _PRECISIONS.get(after):
        before, after = _PRECISIONS.get(before, before), _PRECISIONS.get(after, after)
    if name == "fx_kwargs[is_inference]":
        before, after = str(before != "True"), str(after != "True")
    if before == after:
        # Two builds of one version are told apart by their digests.
        if topic == differ.BUILD and before:
            before, after = [f"{part[1]} ({part[0]})" for part in parts if part]
        return Change(shown, before, after, topic)
    if topic != differ.CODE and (instability := _instability(before, after)):
        return Change(shown, before, after, topic, instability=instability)
    if name == "command":
        return _diff_change(shown, code.text_diff(before.split(), after.split()), topic)
    if topic == differ.CODE and "\n" in before + after:
        diff = code.text_diff(before.splitlines(), after.splitlines())
        return _diff_change(shown, diff._replace(place=os.path.basename(new.file)))
    case = {"assembler": "assembler", _THREADS: "threads"}.get(name, "")
    return Change(shown, before[:_MAX_VALUE], after[:_MAX_VALUE], topic, case=case)


def _instability(before: str, after: str) -> str:
    if _ADDRESS.sub("", before) == _ADDRESS.sub("", after):
        return "address"
    old, new = (sorted(re.findall(r"[\w.]+", text)) for text in (before, after))
    has_names = sum(not word[0].isdigit() for word in old) > 2
    return "order" if old == new and has_names and "\n" not in before else ""
