"""The formulas that the modules state, against autograd and dense solves."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.models.glm.reference import (
    assert_close,
    autograd,
    dense,
    dense_prior,
    double,
    log_likelihoods,
    solve,
)
from tests.models.replay.wards import SCHEMA, member, release, visits
from wardmesh.models.encoding import Encoding
from wardmesh.models.glm.logistic import probabilities_of, scores_of
from wardmesh.models.privacy.mechanism import Mechanism, on_grid
from wardmesh.models.strategies.replay.local.memory import Expansion, LocalMemory
from wardmesh.models.strategies.replay.peers.ensemble import _discriminant
from wardmesh.models.strategies.replay.peers.evidence import PeerLikelihood
from wardmesh.models.strategies.replay.peers.weighting import Consensus
from wardmesh.models.strategies.replay.release import discriminator
from wardmesh.models.strategies.replay.release.generator import Generator
from wardmesh.models.strategies.replay.release.moments import Cells, Moments
from wardmesh.models.strategies.replay.release.whitening import Whitening

ENCODING, RECORDS = Encoding(SCHEMA), visits(500, 0)
FEATURES = ENCODING.features(RECORDS.values)


@pytest.fixture(scope="module")
def memory():
    return LocalMemory.empty(Expansion(ENCODING)).learn(FEATURES, RECORDS.labels)


@pytest.fixture(scope="module")
def peer():
    body = release(member("peer"), visits(1000, 1, ages=(0, 60))).body
    return PeerLikelihood.of(Generator.from_body(body, SCHEMA), ENCODING)


def test_leverage_and_degrees_of_freedom_are_the_dense_ones(memory):
    [curvature], expanded = dense(memory.past.curvature), memory.expansion(FEATURES, memory.gates)
    covariance = np.linalg.inv(curvature + dense_prior(memory._prior))
    rows = np.insert(expanded, 0, 1, axis=1)
    assert_close(memory._leverage(expanded)[:, 0], np.einsum("ri,ij,rj->r", rows, covariance, rows))
    assert_close(memory._freedom, np.diag(covariance @ curvature)[1:].clip(0))


def test_main_effects_take_in_the_interactions_by_a_ridge_regression(memory):
    curvature, weights, end = dense(memory.past.curvature), memory.past.weights, 1 + ENCODING.width
    cross = curvature[:, :end, end:] @ weights[0, end:]
    expected = weights[:, :end] + solve(curvature[:, :end, :end], memory.main_effects.prior, cross)
    assert_close(memory.main_effects.weights, expected)


def test_a_peers_gradient_is_autograds(memory, peer):
    curvature, weights = peer.curvature, memory.main_effects.weights

    def log_likelihood(w):
        slopes = w[0, 1:]
        apart = w[0, 0] + double(curvature.mean[0]) @ slopes - float(peer.level[0])
        quadratic = float(curvature.mass[0]) * apart**2 + slopes @ double(curvature.scatter[0, 0]) @ slopes
        return slopes @ double(peer.information[0]) - quadratic / 2

    assert_close(peer.gradient(weights), autograd(log_likelihood, weights))


def test_advice_is_the_dense_solve_of_the_weighted_sum(memory, peer):
    ours = memory.main_effects
    consensus = Consensus.of(ours, {"a": peer, "b": peer * 0.5}, {})
    curvature, gradient = dense(ours.curvature), 0
    for opinion in consensus.opinions.values():
        theirs = opinion.likelihood.with_random_intercept()
        alone = solve(
            dense(ours.curvature) + dense(theirs.curvature), ours.prior, theirs.gradient(ours.weights)
        )
        assert_close(opinion.advice, alone, 1e-3)
        assert opinion.weight > 0
        curvature += opinion.weight * dense(theirs.curvature)
        gradient += opinion.weight * theirs.gradient(ours.weights)
    assert_close(consensus.advice[:, 1:], solve(curvature, ours.prior, gradient)[:, 1:], 1e-3)


def test_a_peers_weights_stand_for_the_columns_that_it_lacks_by_a_regression(memory, peer):
    known = np.array([column != "pulse" for column, _ in ENCODING.feature_keys])
    ours = memory.main_effects.curvature
    scatter = ours.scatter[0, 0] + np.eye(ENCODING.width)
    regression = np.linalg.solve(scatter[known][:, known], scatter[known])
    completed = replace(peer, known=known).completed(ours)
    assert_close(completed.information, peer.information[:, known] @ regression)
    theirs = peer.curvature.scatter[0, 0][known][:, known]
    assert_close(completed.curvature.scatter[0, 0], regression.T @ theirs @ regression)


def test_covariate_shift_is_measured_by_the_mahalanobis_distance(memory, peer):
    ours = memory.main_effects
    covariance = (ours.curvature.scatter[0, 0] + dense_prior(ours.prior)[1:, 1:]) / ours.curvature.mass[0]
    [apart] = peer.curvature.mean - ours.curvature.mean
    weights, distance = _discriminant(ours, peer)
    assert distance == pytest.approx((apart @ np.linalg.solve(covariance, apart)) ** 0.5, rel=1e-3)
    means = np.vstack([ours.curvature.mean, peer.curvature.mean])
    assert_close(scores_of(weights, means)[:, 0], [0, distance])


@pytest.mark.parametrize("outputs", [1, 3])
def test_whitened_rows_are_bounded_and_add_up_to_autograds_weighted_gradient(outputs):
    rng, features = np.random.default_rng(0), on_grid(FEATURES, 8)
    head = rng.normal(0, 0.3, (outputs, 1 + ENCODING.width)).astype(np.float32)
    labels = rng.integers(max(2, outputs), size=len(features))
    whitening = Whitening.of(FEATURES, head, 500, 500, 10.0)
    rows = whitening.rows(FEATURES, labels, head)
    assert 0.9 < np.linalg.norm(rows, axis=1).max() <= 1
    gains = double(whitening.gains(whitening.whiten(features), probabilities_of(scores_of(head, features))))
    expected = autograd(lambda w: gains @ log_likelihoods(w, features, labels), head) / whitening.gain
    assert_close(whitening.gradient(rows.sum(axis=0)), expected, 0.01)  # the mean row is rounded to the grid


def test_the_discriminators_surrogate_has_autograds_gradient_of_the_loss():
    cells = Cells(ENCODING)
    critic = discriminator.Discriminator(
        cells, Moments.measure(cells, [RECORDS], Mechanism(None), (0.5, 0.5))
    )
    shape = len(ENCODING.cell_keys), critic._points
    probabilities = torch.tensor(np.random.default_rng(0).random(shape, np.float32), requires_grad=True)
    means = probabilities.mean(1)
    halves = (probabilities - means[:, None])[cells.counted].chunk(2, 1)
    first, second = (half @ half.T / half.shape[1] - critic._covariance[0] for half in halves)
    pairs = (critic._emphasis[0] * first * second).triu().sum()
    loss = pairs - discriminator._SHARES_WEIGHT * critic._shares @ means.log()
    found, expected = (
        torch.autograd.grad(f, probabilities)[0] for f in (critic.surrogate_loss(probabilities), loss)
    )
    assert_close(found.numpy(), expected.numpy())
