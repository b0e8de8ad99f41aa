"""The peers' *advice*: the change of our weights that their likelihoods call for.

Each peer's likelihood is raised to a weight a between 0 and 1, as in a power prior (Ibrahim and Chen 2000).
With its curvature Hₚ and its gradient gₚ at our weights, and our own curvature H,

    advice = (H + ridge + Σ a Hₚ)⁻¹ Σ a gₚ

Three things limit a peer: a cap on the records that it may claim, a chi-squared test of its head against
the local memory, and how its advice did on each new batch before that batch was learned.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import Self

import numpy as np

from wardmesh.models.encoding import Floats
from wardmesh.models.glm.blocks import times
from wardmesh.models.glm.curvature import Posterior
from wardmesh.models.glm.laplace import discount
from wardmesh.models.glm.logistic import line_derivatives, probabilities_of, scores_of
from wardmesh.models.strategies.replay.local.drift import RECENT_RECORDS
from wardmesh.models.strategies.replay.local.memory import MainEffects
from wardmesh.models.strategies.replay.peers.evidence import PeerLikelihood

# All tuned.
_CAP_MEDIANS, _LEAST_CAP = 2, 1000  # a peer counts as so many median members at most, or so many records
_TRACKED_RECORDS = 4 * RECENT_RECORDS  # over which a track record fades by a factor of e
_PRIOR_CURVATURE = 4.0  # of a prior that advice is right, in log likelihood
_TRUST_MARGIN = 1.3  # advice that is nearly right is taken whole
_SHRINKAGE_POWER = 3  # how fast peers lose weight as our prior gets weaker than at first
_LARGEST_VARIANCE = 2  # of the advice's scores, that the intercept is corrected for


@dataclass(frozen=True)
class TrackRecord:
    """The slope and curvature of the log likelihood along some advice, on records not yet learned."""

    slope: float = 0.0
    curvature: float = 0.0

    def after(self, advice: Floats, features: Floats, scores: Floats, targets: Floats) -> Self:
        slope, curvature = line_derivatives(scores, scores_of(advice, features), targets)
        fading = float(np.exp(-len(targets) / _TRACKED_RECORDS))
        return type(self)(fading * self.slope + slope, fading * self.curvature + curvature)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.slope + other.slope, self.curvature + other.curvature)

    @property
    def trust(self) -> float:
        """The share of the advice that it would have been best to take: a Newton step along it."""
        slope, curvature = self.slope + _PRIOR_CURVATURE, self.curvature + _PRIOR_CURVATURE
        return float(np.clip(_TRUST_MARGIN * slope / curvature, 0, 1))

    def state(self) -> list[float]:
        return [self.slope, self.curvature]


@dataclass(frozen=True, eq=False)
class Opinion:
    likelihood: PeerLikelihood  # capped
    advice: Floats  # of this peer alone
    weight: float  # a

    @classmethod
    def of(cls, ours: MainEffects, likelihood: PeerLikelihood, track: TrackRecord) -> Self:
        theirs = likelihood.with_random_intercept()
        gradient = theirs.gradient(ours.weights)
        advice = Posterior(ours.curvature + theirs.curvature, ours.prior).solve(gradient)
        # How far the peer is from our weights, less what our own uncertainty explains.
        their_step = Posterior(theirs.curvature, ours.prior).solve(gradient)
        statistic = float((gradient * (their_step - advice)).sum())
        freedom = min(ours.freedom, float((theirs.precisions / (theirs.precisions + ours.precision)).sum()))
        # Where our records call for far larger weights than a head's prior allows, every head is too shrunk.
        fit = min(1.0, ours.precision / 5) ** _SHRINKAGE_POWER
        return cls(likelihood, advice, fit * min(discount(statistic, freedom + 1), track.trust))


@dataclass(frozen=True, eq=False)
class Consensus:
    opinions: dict[str, Opinion]
    advice: Floats
    shares: dict[str, float]  # each peer's part of all the records that count, ours included
    expected: TrackRecord
    """The advice's track record on patients like those already learned, by the risk estimate of Stein (1981).
    The slope is tr H (our covariance - the joint one), whatever the peers' bias."""

    @classmethod
    def of(
        cls, ours: MainEffects, likelihoods: Mapping[str, PeerLikelihood], tracks: Mapping[str, TrackRecord]
    ) -> Self:
        curvature, gradient = ours.curvature, np.zeros_like(ours.weights)
        if not likelihoods:
            return cls({}, gradient, {}, TrackRecord())
        # The cap rests on the median, which no minority can move.
        median = median_low([ours.records, *(each.records for each in likelihoods.values())])
        cap, opinions, counts = max(_CAP_MEDIANS * median, _LEAST_CAP), {}, {}
        for name, each in likelihoods.items():
            capped = (each * (cap / each.records) if each.records > cap else each).completed(ours.curvature)
            opinions[name] = Opinion.of(ours, capped, tracks.get(name, TrackRecord()))
            weighted = capped.with_random_intercept() * opinions[name].weight
            curvature, gradient = curvature + weighted.curvature, gradient + weighted.gradient(ours.weights)
            counts[name] = weighted.records
        total = ours.records + sum(counts.values()) + 1e-9
        shares = {name: count / total for name, count in counts.items()}
        joint = Posterior(curvature, ours.prior)
        advice = joint.solve(gradient)
        slope = float((ours.curvature.scatter * (ours.covariance - joint.covariance())).sum())
        expected = TrackRecord(slope, ours.curvature_along(advice))
        return cls(opinions, _calibrated(advice, ours), shares, expected)


def _calibrated(advice: Floats, ours: MainEffects) -> Floats:
    """A variance v in the scores raises the mean risk p as (1/2 - p) v on the intercept would. Undo that."""
    curvature = ours.curvature
    variances = (advice[:, 1:] * times(curvature.scatter, advice[:, 1:])).sum(axis=1) / curvature.mass
    risks = probabilities_of(curvature.level(ours.weights)[None])[0]
    calibrated = advice.copy()
    calibrated[:, 0] -= (0.5 - risks) * variances.clip(max=_LARGEST_VARIANCE)
    return calibrated
