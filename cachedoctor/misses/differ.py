"""Which parts of two keys differ, with each consequence folded into its cause."""

import re
from collections.abc import Mapping
from functools import lru_cache

from cachedoctor.core.key import AOT, Key, Part
from cachedoctor.misses import code, inputs
from cachedoctor.recorder import parts

BUILD, SETTING, INPUT, CODE = "build", "setting", "input", "code"
INPUTS = "example_inputs"

_TOPICS = (
    (BUILD, r"(torch|triton|vllm)_version|system_info.*|target|assembler|command|compiler.*"),
    (INPUT, r"example_inputs.*|(type|alignment|constant)\[.*|tuning_key"),
    (CODE, r"gm|code.*|body.*|.*triton.*_source.*|configs"),
)
# With another build, hundreds of parts differ.
_OVERRIDING = ("vllm_version", "torch_version", "triton_version")
_ANY = ".*"
# Parts that are no news when a cause has changed too. Each row has the parts, then their causes.
_FOLLOWS = (
    (r"aot_config|inputs_to_check.*|system_info\[hash\]", _ANY),
    (r"config_hash", r"config\..*"),
    (r"fx_kwargs\[(?!is_inference).*|var_to_hint_override.*|options\[extern_libs\]", _ANY),
    (r"body_lines|example_inputs\.hash", _ANY),
    (r"body", r"(?!code\[line).*"),
    (r"fx_kwargs\[is_inference\]", r"example_inputs\.requires_grad"),
    (r"deterministic_algorithms|inductor_config\[deterministic\]", r"deterministic.*_settings.*"),
    (r"example_inputs\.(requires_grad|is_inference|count)", r"grad_enabled"),
    (r"example_inputs\.dtype", r"default_dtype"),
    (r"assembler|options\[(?!num_(warps|stages)).*", r"target"),
    (r"options\[(debug|enable_fp_fusion|ptx_options|instrumentation_mode)\]", r"variable.*"),
    (r"variable\[VLLM_BUILD.*", _ANY),
    (r"config\.compilation_config.*", r"config\.(?!compilation_config).*|variable.*"),
)
# torch hashes these as tuples, and the user sets each member by itself.
_TUPLES = ("cuda_matmul_settings", "deterministic_algorithms_settings")
_MEMBER = re.compile(r"\(.*?\)|[^,\s][^,]*")


@lru_cache(maxsize=8192)
def topic_of(name: str) -> str:
    return next((topic for topic, pattern in _TOPICS if re.fullmatch(pattern, name)), SETTING)


def part_of(key: Key, name: str) -> Part | None:
    """Return the named part of a key, if it has one. `name[2]` names a member of a tuple."""
    whole, _, index = name.partition("[")
    if whole not in _TUPLES or not index:
        return key.parts.get(name)
    return _members(key.parts, whole).get(name)


def _members(found: Mapping[str, Part], whole: str) -> dict[str, Part]:
    members = _MEMBER.findall(found.get(whole, ("", ""))[1][1:-1])
    return {f"{whole}[{index}]": parts.part(text) for index, text in enumerate(members)}


def _is_same(old: Part | None, new: Part | None) -> bool:
    """Tell whether two parts have the same digest.

    The digest of a part that held a secret is cut short.
    """
    if old is None or new is None:
        return False
    return old[0].startswith(new[0]) or new[0].startswith(old[0])


def _differing(old: Mapping[str, Part], new: Mapping[str, Part]) -> list[str]:
    unequal = {name for name, _ in old.items() ^ new.items()}
    return sorted(name for name in unequal if not _is_same(old.get(name), new.get(name)))


def _with_details(old: Key, new: Key) -> list[str]:
    """Return the names of the parts that differ, but for the inputs.

    A detail counts only if its whole differs, and the whole only if no detail does.
    """
    names = [name for name in _differing(old.parts, new.parts) if not name.startswith(INPUTS)]
    for whole in set(names).intersection(_TUPLES):
        names += _differing(_members(old.parts, whole), _members(new.parts, whole))
    wholes = {name: name.partition("[")[0] for name in names if "[" in name}
    idle = {name for name, whole in wholes.items() if whole in new.parts and whole not in names}
    explained = {whole for name, whole in wholes.items() if name not in idle}
    return [name for name in names if name not in idle and name not in explained]


def _is_in_one_only(name: str, old: Key, new: Key) -> bool:
    return (name in old.parts) != (name in new.parts)


def _without_kernel_noise(names: list[str], old: Key, new: Key) -> list[str]:
    """Leave out the differences of a kernel that only follow from others.

    An argument that turns constant loses its type. A kernel's callees move with it.
    """
    if ("body" in old.parts) != ("body" in new.parts):
        # One entry has lost its IR to `prune --slim`.
        return [name for name in names if topic_of(name) in (BUILD, SETTING)]
    own_line = f"code[line {new.name}]"
    is_edited = any(name.startswith("code[source") for name in names)
    kept = []
    for name in names:
        kind, _, argument = name.partition("[")
        if name.startswith("code[line") and (is_edited or (name != own_line and own_line in names)):
            continue
        if kind == "alignment" and _is_in_one_only(name, old, new):
            continue
        if kind != "type" or f"constant[{argument}" not in names:
            kept.append(name)
    return kept


def _without_consequences(names: list[str]) -> list[str]:
    for followers, causes in _FOLLOWS:
        others = [name for name in names if not re.fullmatch(followers, name)]
        if any(re.fullmatch(causes, name) for name in others):
            names = others
    return names


def _is_edited(old: Key, new: Key, causes: list[str]) -> bool:
    """Tell whether the user's source was edited between two graphs.

    Lines come and go in an optimised graph, and as sizes turn dynamic. There an edit must show
    on both sides.
    """
    diff = code.source_diff(old, new)
    if new.is_recorded and f"{INPUTS}.shape" not in causes:
        return bool(diff)
    return bool(diff.removed and diff.added)


def _settle_graph(names: list[str], old: Key, new: Key) -> list[str]:
    """Decide whether a changed graph is a cause or a consequence, and return the causes.

    Inputs and settings shape a graph, and a graph decides which inputs it takes.
    """
    shaped = (f"{INPUTS}.count", f"{INPUTS}.name")
    others = [name for name in names if name != "gm"]
    is_alike = code.operators(code.graph_text(old)) == code.operators(code.graph_text(new))
    if others == [f"{INPUTS}.name"] and is_alike:
        return others
    causes = [name for name in others if name not in shaped]
    if causes and not _is_edited(old, new, causes):
        return causes
    return ["gm", *causes]


def differences(old: Key, new: Key) -> list[str]:
    """Return the names of the parts that the user changed.

    A field of inputs is `example_inputs.shape`.
    """
    names = _with_details(old, new)
    for name in _OVERRIDING:
        if name in names:
            return [name]
    for difference in inputs.differences(old, new):
        # Only AOT autograd's key holds the names of inputs.
        if difference.field != "name" or new.layer == AOT:
            names.append(f"{INPUTS}.{difference.field}")
    names = _without_consequences(_without_kernel_noise(names, old, new))
    return _settle_graph(names, old, new) if "gm" in names else names
