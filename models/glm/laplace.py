"""Online Laplace steps (Spiegelhalter and Lauritzen 1990; Ritter, Botev and Barber 2018).

All earlier records are held as a quadratic about the last weights W₀, with gradient g and curvature H.
For a new batch, a step maximises over W = W₀ + d, whose part without the intercepts is w,

    log likelihood(batch; W) + g'd - d'Hd / 2 - w'Pw / 2

and expands the first three terms about the maximum. The prior P stays outside, so it may change.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.encoding import Floats
from wardmesh.models.glm.blocks import to_blocks
from wardmesh.models.glm.curvature import Curvature, Posterior
from wardmesh.models.glm.logistic import (
    gradient_of,
    line_derivatives,
    probabilities_of,
    scores_of,
    variances_of,
)
from wardmesh.models.glm.prior import Prior

_INTERCEPT_PRECISION = 0.1  # without a prior, an unseen class has no likeliest intercept; tuned
_FLAT_VARIANCE = 1e-3  # a direction is flat if the records vary less than this along it; tuned
_TRUST_RADIUS = 4.0  # root mean square change of the scores within which a curvature holds; tuned
# Limits on the search, all tuned.
_MAX_ITERATIONS, _MAX_LINE_ITERATIONS = 15, 12
_TOLERANCE, _LINE_TOLERANCE = 0.02, 0.05  # in log likelihood, and as a share of the step
_LONGEST_STEP = 8.0  # as a multiple of the search direction
_REFACTOR_AT = (2, 5)  # iterations
# `discount` tolerates a multiple of the mean, some standard deviations and a constant; all tuned.
_MISFIT, _DEVIATIONS, _SLACK = 1.25, 4, 4


def discount(statistic: float, freedom: float) -> float:
    """The weight, from 1 down to 0, that an estimate keeps when it disagrees with a better one.

    `statistic` is chi-squared with about `freedom` degrees if they agree. No model is exactly right, so
    more than chance is tolerated.
    """
    tolerated = _MISFIT * freedom + _DEVIATIONS * math.sqrt(2 * freedom) + _SLACK
    return 1.0 if statistic <= tolerated else float((tolerated / statistic) ** 2)


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The log likelihood of some records, with the intercepts' prior, to second order about `weights`."""

    weights: Floats
    gradient: Floats
    curvature: Curvature

    @classmethod
    def of_no_records(cls, weights: Floats) -> Self:
        """The intercepts' prior alone. Its curvature is that of one row whose features are all zero."""
        gradient = np.zeros_like(weights)
        gradient[:, 0] = -_INTERCEPT_PRECISION * weights[:, 0]
        precisions = np.full((1, len(weights)), _INTERCEPT_PRECISION, np.float32)
        return cls(weights, gradient, Curvature.of(gradient[:1, 1:], precisions))

    def discounted(self, overall: float, each: Floats, prior: Prior, confirmed: NDArray[np.bool_]) -> Self:
        """Multiplied by `overall`, and along each feature by `each` too. The intercepts' prior stays whole.

        The gradient balances the prior, so a weight whose gradient is discounted falls back towards zero.
        One that recent records have `confirmed` keeps enough gradient to stay, and only loses curvature.
        """
        curvature = self.curvature * overall
        roots = to_blocks(np.sqrt(each), curvature.size)
        curvature = replace(curvature, scatter=curvature.scatter * roots[:, :, None] * roots[:, None, :])
        faded = self.gradient * overall * np.append(np.float32(1), each)
        # Absolute residuals add up to about twice the mass, which bounds the remaining records' gradient.
        most = np.minimum(2 * curvature.mass[:, None], abs(prior @ self.weights))
        gradient = np.where(confirmed & (most > abs(faded)), self.gradient.clip(-most, most), faded)
        # Project out flat directions, such as a constant column's: a gradient there has no maximum.
        flat = np.full_like(each, _INTERCEPT_PRECISION + _FLAT_VARIANCE * self.curvature.mass.mean())
        gradient = self.curvature @ Posterior(self.curvature, Prior.independent(flat)).solve(gradient)
        levels = self.of_no_records(self.weights) * (1 - overall)
        return type(self)(self.weights, gradient + levels.gradient, curvature + levels.curvature)

    def __mul__(self, factor: float) -> Self:
        return type(self)(self.weights, self.gradient * factor, self.curvature * factor)


def laplace_step(past: Likelihood, prior: Prior, features: Floats, targets: Floats) -> Likelihood:
    """The likelihood of the past and this batch, about the posterior's mode.

    The search is by conjugate gradients (Polak and Ribière 1969), preconditioned by the posterior.
    """
    weights, past_gradient, scores = past.weights, past.gradient, scores_of(past.weights, features)
    previous: tuple[Floats, Floats, float] | None = None
    travelled = 0.0
    for iteration in range(_MAX_ITERATIONS):
        # The curvature changes after a long move, and after any move if the batch outweighs the past.
        outweighs = iteration in _REFACTOR_AT and 2 * variances_of(scores).sum() > past.curvature.mass.sum()
        if iteration == 0 or travelled > _TRUST_RADIUS / 2 or outweighs:
            posterior = Posterior(past.curvature + Curvature.of(features, variances_of(scores)), prior)
            previous, travelled = None, 0.0
        gradient = gradient_of(features, targets - probabilities_of(scores)) + past_gradient - prior @ weights
        direction = newton = posterior.solve(gradient)
        decrement = float((gradient * newton).sum())
        if decrement < _TOLERANCE:
            break
        if previous:
            last_direction, last_newton, last_decrement = previous
            beta = (decrement - float((gradient * last_newton).sum())) / last_decrement
            direction = newton + max(0.0, beta) * last_direction
        previous = direction, newton, decrement
        score_change, gradient_change = scores_of(direction, features), past.curvature @ direction
        slope = float(((past_gradient - prior @ weights) * direction).sum())
        curvature = float(((gradient_change + prior @ direction) * direction).sum())
        reach = float(np.sqrt(np.square(score_change, dtype=np.float64).mean())) + 1e-12
        longest = min(_LONGEST_STEP, _TRUST_RADIUS / reach)
        length = _line_search(scores, score_change, targets, slope, curvature, longest)
        travelled += length * reach
        weights, scores = weights + length * direction, scores + length * score_change
        past_gradient = past_gradient - length * gradient_change
    gradient = past_gradient + gradient_of(features, targets - probabilities_of(scores))
    return Likelihood(weights, gradient, past.curvature + Curvature.of(features, variances_of(scores)))


def _line_search(
    scores: Floats, change: Floats, targets: Floats, past_slope: float, past_curvature: float, longest: float
) -> float:
    """Newton's method within a bracket. The past's derivatives include the prior's.

    If it does not converge, it stops short of the maximum, so a step never lowers the posterior.
    """
    length, low, high = 0.0, 0.0, longest
    for _ in range(_MAX_LINE_ITERATIONS):
        slope, curvature = line_derivatives(scores + length * change, change, targets)
        slope = slope + past_slope - length * past_curvature
        low, high = (length, high) if slope > 0 else (low, length)
        step = slope / max(curvature + past_curvature, 1e-12)
        if abs(step) < _LINE_TOLERANCE * length:
            return min(length + step, longest)
        length = length + step if low < length + step < high else (low + high) / 2
    return low
