"""The pickle reader on files that are cut short."""

import io
import pickle

import pytest
from hypothesis import example, given, settings

from cachedoctor.formats import pickles
from tests.support.strategies import OVER_A_FRAME, graph_leaves, graph_values


def walk(data):
    return list(pickles.walk(io.BytesIO(data), len(data), skip_frames=True))


@settings(max_examples=30)
@given(graph_values("/old"))
@example(graph_leaves("/old"))
def test_a_cut_pickle_is_refused(value):
    whole = pickle.dumps([value, bytes(OVER_A_FRAME), "." * 99, {1}], protocol=4)
    assert walk(whole)
    end = len(whole)
    for size in [*range(40), *range(40, end, end // 200), *range(end - 120, end)]:
        with pytest.raises(pickles.PickleError):
            walk(whole[:size])
