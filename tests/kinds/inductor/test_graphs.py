"""Reading and relocating pickled graphs, with the standard library as the judge."""

import contextlib
import io
import pickle
import pickletools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachedoctor.formats import pickles
from cachedoctor.kinds.inductor import graphs
from tests.support.strategies import graph_leaves, graph_values, module_path, mutations

ROOTS = ["/old", "/n", "/caf\xe9 2", "/" + "long" * 70]
GRAPHS = {root: graph_values(root) | st.permutations(graph_leaves(root)) for root in ROOTS}


def moved(value, old, new):
    if isinstance(value, dict):
        return {moved(key, old, new): moved(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(moved(item, old, new) for item in value)
    inside = isinstance(value, str) and (value + "/").startswith(old + "/")
    return new + value[len(old) :] if inside else value


def opcodes(data):
    """The standard library's reading, with frames and the width of a string's length left out."""
    pairs = [(op.name, argument) for op, argument, _ in pickletools.genops(data)]
    return [(name.removeprefix("SHORT_"), argument) for name, argument in pairs if name != "FRAME"]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@given(roots=st.permutations(ROOTS), draws=st.data())
def test_a_rewritten_pickle_differs_in_those_strings_alone(protocol, roots, draws):
    old, new = roots[:2]
    value = [draws.draw(GRAPHS[old]), module_path(old)]
    data = pickle.dumps(value, protocol=protocol)
    rewritten = graphs.relocate(data, {old: new})
    # Protocol 2 writes bytes as text, and so moves them too.
    if protocol > 2:
        assert pickle.loads(rewritten) == moved(value, old, new)
    assert opcodes(rewritten) == moved(opcodes(data), old, new)
    assert graphs.describe(rewritten).roots == graphs.hints_of(rewritten).roots == {new}
    assert list(pickles.walk(io.BytesIO(rewritten), len(rewritten), skip_frames=True))


@pytest.mark.parametrize("new", ROOTS[1:])
@pytest.mark.parametrize("padding", [0, 70_000])
def test_nested_pickles_are_rewritten_and_other_bytes_are_not(new, padding):
    tensor = pickle.dumps(module_path("/old"), protocol=2) + b"raw data"
    inner = pickle.dumps([module_path("/old"), b"x" * padding])
    data = pickle.dumps({"entry": pickle.dumps(inner), "tensor": tensor})
    outer = pickle.loads(graphs.relocate(data, {"/old": new}))
    assert pickle.loads(pickle.loads(outer["entry"])) == [module_path(new), b"x" * padding]
    assert outer["tensor"] == tensor


@settings(max_examples=700)
@given(mutations(pickle.dumps([module_path("/old"), {"k": (1.5, b"x")}] * 3)))
def test_a_damaged_pickle_is_read_or_refused(data):
    with contextlib.suppress(pickles.PickleError):
        graphs.describe(data)
        graphs.relocate(data, {"/old": "/new"})
