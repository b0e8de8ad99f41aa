"""The Gaussian prior on a logistic model's weights, other than its intercepts.

Risk mostly rises or falls along a number, so the weights of a number's m ramps share a part t of their
variance. The covariance of such a run is (1 - t) I + t 11', and by Sherman and Morrison its precision is

    (I - t 11' / (1 - t + m t)) / (1 - t)
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from wardmesh.models.encoding import MISSING, Encoding, Floats, Indices
from wardmesh.models.glm.blocks import to_blocks

_TREND = 0.6  # t; against 0 it gains 0.002 to 0.005 in AUROC at a few hundred records
_MISSING_VARIANCE = 0.3  # that a value is missing tells less than most answers, and differs between hospitals


@dataclass(frozen=True, eq=False)
class Prior:
    """The precision diag(`ridge`) - Σ u u', where u is `shared` within one run of features, and 0 outside."""

    ridge: Floats
    shared: Floats
    runs: Indices  # each feature's run, rising from 0

    @classmethod
    def independent(cls, ridge: Floats) -> Self:
        return cls(ridge, np.zeros_like(ridge), np.arange(len(ridge)))

    @classmethod
    def of(cls, encoding: Encoding, further: int = 0) -> Self:
        """With a variance of 1 for an ordinary weight, and for `further` features after the encoding's."""
        ramps = np.pad(encoding.ramps, (0, further))
        missing = np.pad([name == MISSING for _, name in encoding.feature_keys], (0, further))
        # "Missing" follows each number's ramps, so two numbers' ramps never touch.
        runs = np.cumsum(~(ramps & np.append(False, ramps[:-1]))) - 1
        ridge = np.select([ramps, missing], [1 / (1 - _TREND), 1 / _MISSING_VARIANCE], 1)
        shared = ramps * np.sqrt(ridge * _TREND / (1 - _TREND + np.bincount(runs)[runs] * _TREND))
        return cls(ridge.astype(np.float32), shared.astype(np.float32), runs)

    def __mul__(self, precisions: Floats | float) -> Self:
        """`precisions` is one number, or one for each feature that is the same within a run."""
        return type(self)(self.ridge * precisions, self.shared * precisions**0.5, self.runs)

    def __matmul__(self, weights: Floats) -> Floats:
        """Minus the log prior's gradient. The intercepts' is 0."""
        slopes, starts = weights[:, 1:], np.flatnonzero(np.diff(self.runs, prepend=-1))
        sums = np.add.reduceat(self.shared * slopes, starts, axis=1)[:, self.runs]
        return np.hstack([np.zeros_like(weights[:, :1]), self.ridge * slopes - self.shared * sums])

    def blocks(self, size: int) -> Floats:
        """(blocks, size, size). The last block's padding gets a ridge of 1, so that it can be factored."""
        runs, shared = to_blocks(self.runs, size), to_blocks(self.shared, size)
        matrices = -shared[:, :, None] * shared[:, None, :] * (runs[:, :, None] == runs[:, None, :])
        np.einsum("bii->bi", matrices)[:] += to_blocks(self.ridge - 1, size) + 1
        return np.asarray(matrices)
