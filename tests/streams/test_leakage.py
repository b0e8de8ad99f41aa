import numpy as np
import pytest

from tests.streams.visits import one_column
from wardmesh.streams.leakage import leakage_warnings
from wardmesh.streams.records import Records

RNG = np.random.default_rng(0)
DIED = (RNG.random(2000) < 0.1).astype(int)
NOISE = RNG.normal(size=2000)
NUMBER, FLAG = {"type": "number", "range": [-10, 10]}, {"type": "flag"}


@pytest.mark.parametrize(
    ("column", "values", "sign"),
    [
        (NUMBER, -5 * DIED + NOISE, "alone predicts 'y' with an AUROC of 0.99"),
        (NUMBER, np.where(DIED & (NOISE > 0), np.nan, NOISE), "is missing in a way"),
        (FLAG, DIED & (NOISE > 0.5), "has a value that nearly always means 'y' is '1'"),
        (NUMBER, 1.8 * DIED + NOISE, None),
        (FLAG, (DIED == 0) & (NOISE > 1), None),
        ({"type": "category", "values": list(map(str, range(1000)))}, np.arange(2000) // 2, None),
    ],
)
def test_a_column_that_follows_the_outcome_is_named_and_a_good_predictor_is_not(column, values, sign):
    found = leakage_warnings(Records(values.astype(np.float32)[:, None], DIED), one_column(column))
    assert [sign in line for line in found] == [True] * bool(sign)


def test_too_few_records_say_nothing():
    for rows in (0, 30):
        assert not leakage_warnings(
            Records(DIED[:rows, None].astype(np.float32), DIED[:rows]), one_column(FLAG)
        )
