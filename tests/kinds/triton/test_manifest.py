"""The manifest reader on odd and damaged files."""

import json

import pytest
from hypothesis import given, settings

from cachedoctor.kinds.triton import manifest
from tests.support.common import FIXTURES, one
from tests.support.strategies import json_values, mutations

ODD = json_values().map(lambda children: json.dumps({"child_paths": children}).encode())
DAMAGED = mutations(one(FIXTURES / "caches/triton-3.6.0", "__grp__*").read_bytes())


@pytest.mark.parametrize("files", [ODD, DAMAGED], ids=["odd", "damaged"])
def test_a_manifest_lists_its_metadata_or_has_a_problem(files):
    outcomes = set()

    @settings(max_examples=500)
    @given(files)
    def read(data):
        parsed = manifest.parse("__grp__k.json", data)
        assert parsed.problem or parsed.stem + ".json" in parsed.members
        outcomes.add("read" if parsed.problem is None else "refused")

    read()
    assert outcomes == {"read", "refused"}
