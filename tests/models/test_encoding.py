import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wardmesh.models.encoding import Encoding
from wardmesh.streams.schema import Schema

COLUMNS = {
    "temperature": {"type": "number", "range": [30, 45], "bins": [36.1, 37.2, 38.3]},
    "triage": {"type": "number", "range": [1, 5], "bins": [2, 3, 4, 5]},
    "count": {"type": "number", "range": [0, 2000]},
    "sex": {"type": "category", "values": ["F", "M"]},
    "ambulance": {"type": "flag"},
}
ENCODING = Encoding(Schema(name="s", label="y", classes=["0", "1"], columns=COLUMNS))


def test_bins_are_closed_on_the_left_and_every_column_has_a_cell_for_missing():
    rows = np.float32([[37.2, 5, 0, -1, 0], [np.nan] * 5])
    edge, missing = ([ENCODING.cell_keys[cell][1] for cell in row] for row in ENCODING.cells(rows))
    assert edge == ["2", "4", "0", "other", "no"]
    assert missing == ["missing"] * 5


def test_a_missing_value_sets_only_its_own_feature():
    features = ENCODING.features(np.full((1, 5), np.nan, np.float32))[0]
    assert features.tolist() == [name == "missing" for _, name in ENCODING.feature_keys]


def test_small_counts_in_a_wide_range_are_told_apart():
    none, some = ENCODING.features(np.float32([[37, 1, 0, 0, 0], [37, 1, 10, 0, 0]]))
    assert np.abs(some - none).sum() > 0.5


@given(st.integers(0, 999))
def test_drawn_values_fall_in_their_cells(seed):
    rng = np.random.default_rng(seed)
    cells = ENCODING.starts + rng.integers(ENCODING.sizes, size=(50, 5))
    values = ENCODING.values(cells, rng)
    assert np.array_equal(ENCODING.cells(values), cells)
    assert np.nansum(values[:, 1] % 1) == 0
    assert np.abs(ENCODING.features(values)).max() <= 1
