import numpy as np

from tests.models.glm.reference import assert_close, dense_prior
from tests.models.replay.wards import SCHEMA, visits
from wardmesh.models.encoding import Encoding
from wardmesh.models.glm.prior import Prior

ENCODING = Encoding(SCHEMA)


def test_only_the_ramps_of_one_number_vary_together():
    covariance = np.linalg.inv(dense_prior(Prior.of(ENCODING) * 4.0)[1:, 1:])
    columns, ramps = ENCODING.feature_columns, ENCODING.ramps
    expected = 0.6 * ((columns[:, None] == columns) & ramps[:, None] & ramps)
    np.fill_diagonal(expected, [0.3 if name == "missing" else 1 for _, name in ENCODING.feature_keys])
    assert_close(covariance, expected / 4)


def test_a_missing_number_is_expected_to_score_as_the_mean_of_those_recorded():
    values = visits(1000, 0, ages=(70, 100)).values
    values[:300, 0] = np.nan
    features = ENCODING.features(values)
    prior = Prior.of(ENCODING).imputing(features.mean(axis=0))
    covariance, age = np.linalg.inv(dense_prior(prior * 4.0)[1:, 1:]), ENCODING.feature_columns == 0
    gap = (features[0] - features[300:].mean(axis=0)) * age
    assert_close(gap @ covariance * ENCODING.ramps + gap @ covariance @ gap, np.full(len(gap), 1 / 4))


def test_its_blocks_are_those_of_the_dense_precision():
    prior = Prior.of(ENCODING, further=3).imputing(np.full(ENCODING.width + 3, 0.2, np.float32))
    whole = dense_prior(prior)[1:, 1:]
    for place, block in enumerate(prior.blocks(4)[:-1]):
        its = slice(4 * place, 4 * place + 4)
        assert_close(block, whole[its, its])


def test_the_features_moments_follow_from_the_cells_shares():
    rng = np.random.default_rng(0)
    cells = ENCODING.cells(visits(40_000, 0).values)
    cells = np.where(rng.random(cells.shape) < 0.2, ENCODING.starts + ENCODING.sizes - 1, cells)
    features = ENCODING.features(ENCODING.values(cells, rng))
    means, variances = ENCODING.feature_moments(ENCODING.one_hot(cells).mean(axis=0))
    assert np.allclose(means, features.mean(axis=0), atol=0.01)
    assert np.allclose(variances, features.var(axis=0), atol=0.01)
