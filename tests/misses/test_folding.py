"""Which differences are instability, and which misses follow from others."""

import pytest

from cachedoctor.core.key import Key, SourceLine
from cachedoctor.misses import differ, verdicts
from cachedoctor.misses.known_keys import KeyHistory, KeyIndex
from cachedoctor.misses.lookups import WatchedJob
from cachedoctor.misses.miss import cause_of
from cachedoctor.misses.siblings import SiblingMatch, Siblings
from cachedoctor.misses.verdicts import MissClassifier
from cachedoctor.recorder import parts


@pytest.mark.parametrize(
    "name, before, after, verdict",
    [
        ("constant[TAG]", "<Tag at 0x7f00aa10>", "<Tag at 0x7f00bb20>", "unstable"),
        ("post_grad_custom_post_pass", 140123979828256, 139923979828000, "unstable"),
        ("constant[MASK]", "0x7FFFFFFF", "0x0FFFFFFF", "changed"),
        ("code[source k]", "x = a\ny = b\nz = c", "z = c\nx = a\ny = b", "changed"),
        ("inductor_config[max_autotune_gemm_backends]", "ATEN,TRITON", "TRITON,ATEN", "changed"),
    ],
)
def test_an_edit_is_no_instability(name, before, after, verdict):
    old, new = (Key("triton", "", {name: parts.part(value)}, 0) for value in (before, after))
    assert cause_of(SiblingMatch(old, new, differ.differences(old, new))).verdict == verdict


def explained(*events):
    timed = [{"id": "", "time": number, **event} for number, event in enumerate(events)]
    job = WatchedJob([({}, timed)])
    misses = verdicts.explain(job, MissClassifier(job, KeyIndex([]), KeyHistory([], 0), {}))
    return [(miss.layer, miss.verdict, miss.built) for miss in misses]


def test_each_model_has_its_own_graphs_and_no_others():
    model = {"layer": "vllm", "outcome": "miss", "name": "model"}
    graph = {"layer": "fx", "outcome": "miss", "is_vllms": True}
    assert explained(
        {**model, "id": "target"},
        {**graph, "id": "f1"},
        {**model, "id": "draft"},
        {**graph, "id": "f2"},
        {"layer": "fx", "outcome": "bypass", "reason": "sampler"},
    ) == [("vllm", "new", ("graph f1",)), ("vllm", "new", ("graph f2",)), ("fx", "bypass", ())]


def test_a_kernel_whose_cache_is_off_is_not_folded_into_its_graph():
    kernel = {"layer": "triton", "name": "k", "is_generated": True}
    assert explained(
        {**kernel, "id": "A", "outcome": "off", "reason": "always_compile"},
        {**kernel, "id": "B", "outcome": "miss"},
        {"layer": "fx", "id": "f1", "outcome": "miss"},
    ) == [("triton", "disabled", ()), ("fx", "new", ("Triton kernel k",))]


def test_a_repeated_search_is_the_cause_of_the_kernels_that_it_tries():
    kernel = {"layer": "triton", "id": "A", "outcome": "miss", "name": "k", "is_generated": True}
    first = {**kernel, "layer": "autotune", "id": "tuning"}
    repeat = {**first, "outcome": "bypass", "reason": "torch ran coordinate descent again"}
    assert explained(kernel, repeat) == [("autotune", "bypass", ("Triton kernel k",))]
    graph = {"layer": "fx", "id": "f1", "outcome": "miss"}
    assert explained(graph, first, kernel, repeat) == [("fx", "new", ("Triton kernel k",))]


def test_two_forwards_of_one_file_are_no_siblings():
    def graph(name, line, text):
        found = {"gm": parts.part(f"    a = torch.relu(x)\n    b = torch.mul(a, {line})\n")}
        source = (SourceLine("model.py", line, "forward", text, ()),)
        return Key("fx", name, found, line, name="forward", source=source)

    siblings = Siblings()
    siblings.add([graph("A", 5, "return self.a(x).relu() * 2")])
    assert siblings.nearest([graph("B", 15, "return self.b(x).relu() * 3")]) is None
    assert siblings.nearest([graph("edited", 5, "return self.a(x).relu() * 3")]).old.id == "A"
