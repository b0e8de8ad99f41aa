"""What one record adds to a gradient. It depends on that record and on noised state alone:

    row = gain(x) (y - p) z        z = (1, A^-½ (x - μ))        A = Σ + λP

All coordinates get the same noise, so z whitens each column by its covariance Σ. The prior's precision P
keeps a rare cell from taking the whole norm. The gain gives the row a norm of 1 under its least expected
label. It does not look at the actual label, so it does not bias the gradient as clipping would. All this
decides only accuracy: the guarantee rests on the mechanism's own bound.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from wardmesh.models.encoding import Encoding, Floats, Indices
from wardmesh.models.glm.logistic import indicators, probabilities_of, scores_of, variances_of
from wardmesh.models.glm.prior import Prior
from wardmesh.models.privacy.mechanism import Doubles, on_grid
from wardmesh.models.strategies.replay.expansion import Expansion

_FEATURE_BITS, _WEIGHT_BITS = 8, 16  # grids on which float64 sums the products exactly
_NORM = 0.999  # just under the mechanism's bound, so that it need not clip
_LONGEST_RUN = 64  # features that are whitened together, which bounds the time that a large category takes
_RIDGE = 0.1  # λ; anything from 0.02 to 0.15 scores alike
GATED_RIDGE = 0.05  # λP for a gated feature, about that of the others


class Rows(ABC):
    """Each record's row, for some z."""

    @abstractmethod
    def whiten(self, rounded: Doubles) -> Doubles:
        """z, as (its length, records), from features on a grid, so that all of it is exact."""

    @abstractmethod
    def gradient(self, sums: Doubles) -> Floats:
        """Σ gain(x) (y - p)(1, the features that z whitens), from a sum of rows."""

    def rows(self, features: Floats, labels: Indices, head: Floats) -> Doubles:
        """(records, outputs * the length of z), each with a norm of 1 at most."""
        rounded = on_grid(features, _FEATURE_BITS)
        probabilities = probabilities_of(scores_of(on_grid(head, _WEIGHT_BITS), rounded))
        whitened = self.whiten(rounded)
        residuals = (indicators(labels, len(head)) - probabilities).T * gains(whitened, probabilities)
        return (residuals[:, None] * whitened).reshape(-1, len(features)).T

    def mean_gain(self, samples: Floats, head: Floats) -> float:
        """Over rows like the records, each weighted by its curvature."""
        scores = scores_of(head, samples)
        found = gains(self.whiten(on_grid(samples, _FEATURE_BITS)), probabilities_of(scores))
        return float(np.average(found, weights=variances_of(scores).sum(axis=1) + 1e-9))


class Whitening(Rows):
    def __init__(self, encoding: Encoding, shares: Floats) -> None:
        """`shares` has each cell's share of its column."""
        self._mean, variances = encoding.feature_moments(shares)
        prior, self._runs = Prior.of(encoding) * _RIDGE, []
        for places in _runs(encoding):
            # A ramp is 0 or 1 but for one bin, and implies those below it. Other features exclude each other.
            ones, shared = self._mean[places] % 1, prior.shared[places]
            both = np.minimum(ones[:, :, None], ones[:, None, :]) * encoding.ramps[places[:, :1, None]]
            matrices = both - ones[:, :, None] * ones[:, None, :] - shared[:, :, None] * shared[:, None, :]
            np.einsum("rii->ri", matrices)[:] = variances[places] + prior.ridge[places] - shared**2
            self._runs.append((places, matrices))

    def whiten(self, rounded: Doubles) -> Doubles:
        centred = rounded.T - on_grid(self._mean, _FEATURE_BITS)[:, None]
        whitened = np.ones((1 + len(centred), len(rounded)))
        for places, matrices in self._whitenings:
            whitened[1 + places] = matrices @ centred[places]
        return whitened

    def gradient(self, sums: Doubles) -> Floats:
        gradient = sums.reshape(-1, 1 + len(self._mean)).copy()
        for places, matrices in self._whitenings:
            gradient[:, 1 + places] = np.linalg.solve(matrices, gradient[:, 1 + places, None])[..., 0]
        gradient[:, 1:] += gradient[:, :1] * on_grid(self._mean, _FEATURE_BITS)
        return gradient.astype(np.float32)

    def noise_covariance(self, size: int) -> Floats:
        """A, in blocks of `size`: what noise of variance 1 on the sum of rows becomes in the gradient."""
        blocks = np.tile(np.eye(size, dtype=np.float32), (-(-len(self._mean) // size), 1, 1))
        for places, matrices in self._runs:
            rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None, :])
            kept = rows // size == columns // size
            blocks[rows[kept] // size, rows[kept] % size, columns[kept] % size] = matrices[kept]
        return blocks

    @cached_property
    def _whitenings(self) -> list[tuple[Indices, Doubles]]:
        found = []
        for places, matrices in self._runs:
            values, vectors = np.linalg.eigh(matrices)
            found.append((places, on_grid(vectors / np.sqrt(values)[:, None] @ vectors.mT, _WEIGHT_BITS)))
        return found


class GatedWhitening(Rows):
    """z = (1, the gated features of `Expansion`, each over its scale)."""

    def __init__(self, encoding: Encoding, gates: Floats, scales: Floats) -> None:
        self._expansion, self._gates, self._scales = Expansion(encoding), on_grid(gates, _WEIGHT_BITS), scales

    def whiten(self, rounded: Doubles) -> Doubles:
        expanded = self._expansion(rounded, self._gates)  # type: ignore[arg-type]
        return np.vstack([np.ones(len(rounded)), (expanded[:, rounded.shape[1] :] / self._scales).T])

    def gradient(self, sums: Doubles) -> Floats:
        return np.asarray(sums.reshape(-1, 1 + len(self._scales)) * np.append(1, self._scales), np.float32)


def gains(whitened: Doubles, probabilities: Doubles | Floats) -> Doubles:
    """For each record, the factor that gives its row a norm of 1 if its label is the least expected one."""
    added = (1 - 2 * probabilities).max(axis=1)
    # With one output, the first class is "no class".
    worst = np.square(probabilities).sum(axis=1) + (added.clip(0) if probabilities.shape[1] == 1 else added)
    return np.asarray(_NORM / np.sqrt(np.einsum("fr,fr->r", whitened, whitened) * worst))


def _runs(encoding: Encoding) -> Iterator[Indices]:
    """The features that are whitened together: (runs, length) for each length of run."""
    places = np.arange(encoding.width)
    begins = np.diff(2 * encoding.feature_columns + ~encoding.ramps, prepend=-1) != 0
    begins |= (places - np.maximum.accumulate(places * begins)) % _LONGEST_RUN == 0
    starts = np.flatnonzero(begins)
    lengths = np.diff(starts, append=encoding.width)
    for length in np.unique(lengths):
        yield starts[lengths == length, None] + np.arange(length)
