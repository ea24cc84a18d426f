"""The real torch or Triton runs with one thing changed, and `why` names that thing."""

import pytest

from tests.support.judge import TESTED
from tests.support.torches import OWN, VERSIONS
from tests.support.variants import HITS, TORCH, TRITON, torch_case

TORCHES = [VERSIONS[0], "2.8.0", OWN, VERSIONS[-1]]
# One of each verdict runs in CI. `make test-variants` runs the rest.
SAMPLE = {
    "torch": [
        *("line_moved", "matmul_precision", "no_grad", "pass_no_uuid"),
        "recompile",
    ],
    "triton": ["file_moved", "constexpr", "helper_code", "address", "always_compile"],
}


def cases(producer, variants, versions, in_ci):
    """The cases of one version share a worker, and so one filled cache."""
    for version in versions:
        for variant in variants:
            is_sample = version in in_ci and variant in SAMPLE[producer]
            marks = [pytest.mark.variants, pytest.mark.xdist_group(producer + version)]
            marks.append(pytest.mark.compiler if is_sample else pytest.mark.matrix)
            yield pytest.param(version, variant, marks=marks)


@pytest.mark.parametrize("version, variant", list(cases("torch", TORCH, TORCHES, [OWN])))
def test_torch(filled, version, variant):
    case = torch_case(version, variant)
    if isinstance(case, str):
        pytest.skip(case)
    filled("torch", version).check(variant, case)


@pytest.mark.parametrize("version, variant", list(cases("triton", TRITON, TESTED, TESTED)))
def test_triton(filled, version, variant):
    # Triton 3.1 leaves a global's value out of the key.
    is_stale_hit = (version, variant) == ("3.1.0", "global_constexpr")
    filled("triton", version).check(variant, HITS if is_stale_hit else TRITON[variant])
