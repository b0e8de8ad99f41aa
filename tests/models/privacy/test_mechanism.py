"""Privacy rule 5, and the arithmetic of the budget."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from opendp.combinators import make_zCDP_to_approxDP
from opendp.domains import atom_domain, vector_domain
from opendp.measurements import make_gaussian
from opendp.metrics import l2_distance
from opendp.mod import enable_features

from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.privacy.mechanism import UNIT, Mechanism, bounded
from wardmesh.models.privacy.noise import discrete_gaussian


def opendp_gaussian(scale):
    enable_features("contrib")
    return make_gaussian(vector_domain(atom_domain(T="i64")), l2_distance(T="f64"), scale)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(arrays(np.float64, st.tuples(st.integers(1, 4), st.integers(1, 30)), elements=st.floats()))
def test_any_row_becomes_integers_within_the_bound(rows):
    for row in bounded(rows):
        assert all(value == int(value) for value in row)
        assert sum(int(value) ** 2 for value in row) <= UNIT**2


def test_a_row_within_the_bound_is_only_rounded():
    assert np.allclose(bounded(np.array([[0.6, -0.7]])) / UNIT, [[0.6, -0.7]], atol=1 / UNIT)


def test_opendp_agrees_on_what_a_measurement_spends():
    scales = []
    Mechanism(0.2, lambda sums, scale: scales.append(scale) or sums).measure(np.zeros(1, np.int64), 3.0, 0.25)
    assert opendp_gaussian(scales[0]).map(3.0 * UNIT) == pytest.approx(0.05)


@pytest.mark.parametrize("epsilon", [0.1, 1, 3, 10])
def test_opendp_agrees_on_the_epsilon_of_a_budget(epsilon):
    budget = Budget(epsilon)
    profile = make_zCDP_to_approxDP(opendp_gaussian((2 * budget.rho) ** -0.5)).map(1.0)
    assert 0.999 * epsilon < profile.epsilon(budget.delta) <= epsilon * (1 + 1e-9)


def test_the_noise_is_whole_and_as_large_as_claimed():
    noised = Mechanism(0.5, discrete_gaussian).measure(np.full(5000, 7 * UNIT), 2.0, 1.0)
    assert noised.variance == 4
    assert (noised.sums * UNIT % 1 == 0).all()
    assert (noised.sums.mean(), noised.sums.std()) == pytest.approx((7, 2), abs=0.2)


def test_a_release_cannot_overspend():
    mechanism = Mechanism(0.5, discrete_gaussian)
    mechanism.total([], 1, 0.7)
    with pytest.raises(RuntimeError):
        mechanism.total([], 1, 0.31)
