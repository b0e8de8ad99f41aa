"""One online Laplace step: the likeliest weights, given a batch and a Gaussian for all before it."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.encoding import Floats
from wardmesh.models.replay.blocks import to_blocks
from wardmesh.models.replay.curvature import Curvature, Posterior
from wardmesh.models.replay.linear import along_line, chances, gradient, scores_of, spread

_MAX_ITERATIONS = 15
_TOLERANCE = 0.02  # of log likelihood


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The log likelihood of some records, to second order about `weights`."""

    weights: Floats
    pull: Floats
    """Its gradient there."""
    curvature: Curvature

    def loosened(self, overall: float, each: Floats, borne_out: NDArray[np.bool_]) -> "Likelihood":
        """With its hold on all weights multiplied by `overall`, and on each feature's by `each` too.

        The past's pull is what holds a weight out against the prior, so without it the weight falls back
        towards zero. Those that are `borne_out` by recent records keep theirs, and are only freer to move.
        """
        curvature = self.curvature * overall
        roots = to_blocks(np.sqrt(each), curvature.size)
        scatter = curvature.scatter * roots[:, :, None] * roots[:, None, :]
        pull = np.where(borne_out, self.pull, self.pull * overall * np.append(np.float32(1), each))
        return Likelihood(self.weights, pull, replace(curvature, scatter=scatter))

    def __mul__(self, factor: float) -> "Likelihood":
        return Likelihood(self.weights, self.pull * factor, self.curvature * factor)


def absorb(past: Likelihood, ridge: Floats, features: Floats, targets: Floats) -> Likelihood:
    """The likelihood of the past and this batch, about the posterior's mode. By conjugate gradients."""
    prior = np.append(np.float32(0), ridge)
    weights, pull, scores = past.weights, past.pull, scores_of(past.weights, features)
    last: tuple[Floats, Floats, float] | None = None
    for iteration in range(_MAX_ITERATIONS):
        probabilities = chances(scores)
        # A batch that outweighs the past changes the curvature as the weights move.
        if iteration == 0 or (
            iteration in (2, 5) and 2 * spread(probabilities).sum() > past.curvature.mass.sum()
        ):
            posterior = Posterior(past.curvature + Curvature.of(features, spread(probabilities)), ridge)
            last = None
        uphill = gradient(features, targets - probabilities) + pull - prior * weights
        direction = newton = posterior.solve(uphill)
        gain = float((uphill * newton).sum())
        if gain < _TOLERANCE:
            break
        if last:
            direction = newton + max(0.0, (gain - float((uphill * last[1]).sum())) / last[2]) * last[0]
        last = direction, newton, gain
        moved, resisted = scores_of(direction, features), past.curvature @ direction
        slope = float(((pull - prior * weights) * direction).sum())
        length = _line_search(
            scores, moved, targets, slope, float(((resisted + prior * direction) * direction).sum())
        )
        weights, pull, scores = (
            weights + length * direction,
            pull - length * resisted,
            scores + length * moved,
        )
    probabilities = chances(scores)
    curvature = past.curvature + Curvature.of(features, spread(probabilities))
    return Likelihood(weights, pull + gradient(features, targets - probabilities), curvature)


def _line_search(scores: Floats, moved: Floats, targets: Floats, slope: float, bend: float) -> float:
    """Newton's method within a bracket. `slope` and `bend` are those of the past and the prior."""
    length, low, high = 0.0, 0.0, 8.0
    for _ in range(8):
        rise, fall = along_line(chances(scores + length * moved), moved, targets)
        rise, fall = rise + slope - length * bend, fall + bend
        low, high = (length, high) if rise > 0 else (low, length)
        step = rise / max(fall, 1e-12)
        if abs(step) < 0.05 * length:
            return length + step
        length = length + step if low < length + step < high else (low + high) / 2
    return low or length
