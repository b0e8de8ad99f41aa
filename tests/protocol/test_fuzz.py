"""The fuzz targets, briefly. tests/fuzz/run.py runs them at length."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz import targets

EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 2), st.binary(max_size=3)), max_size=4)


@pytest.fixture(scope="module")
def seeds():
    return targets.seeds()


@pytest.mark.parametrize("target", [targets.codec, targets.message, targets.card, targets.broker])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from mqtt5's panics
@settings(max_examples=200)
@given(choice=st.integers(0, 3), edits=EDITS)
def test_damaged_input_is_refused_cleanly(seeds, target, choice, edits):
    data = bytearray(seeds[target][choice % len(seeds[target])])
    for place, cut, inserted in edits:
        start = int(place * len(data))
        data[start : start + cut] = inserted
    target(bytes(data))
