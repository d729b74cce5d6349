"""The fuzz targets, without the fuzzer."""

import pytest

from tests.fuzz import corpus
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_whole_and_cut_short(name):
    for seed in corpus.seeds(name):
        for length in {0, len(seed) // 2, len(seed) - 1, len(seed)}:
            TARGETS[name](seed[:length])


@pytest.mark.parametrize("name", [name for name in TARGETS if corpus.findings(name)])
def test_what_the_fuzzer_found(name):
    for data in corpus.findings(name):
        TARGETS[name](data)
