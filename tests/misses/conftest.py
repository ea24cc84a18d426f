from functools import cache

import pytest

from tests.support.variants import Variants


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    """The cache that `base` fills on a version of torch or Triton."""

    @cache
    def fill(producer, version):
        make = Variants.of_torch if producer == "torch" else Variants.of_triton
        return make(version, tmp_path_factory.mktemp(producer))

    return fill
