"""Logistic models, and the curvature that says how firmly some records hold their weights.

Weights are (outputs, 1 + features) with the intercept first. Two classes need one output, the log odds of
the second; more classes have one each.
"""

from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from wardmesh.models.classifier import Probabilities
from wardmesh.models.dsn import softmax
from wardmesh.models.encoding import Floats, Indices, carry

T = TypeVar("T", bound=np.generic)

_DENSE_VALUES = 1 << 22
_BLOCKED_VALUES = 1 << 19


def outputs_of(classes: int) -> int:
    return 1 if classes == 2 else classes


def scores_of(weights: Floats, features: Floats) -> Floats:
    return features @ weights[:, 1:].T + weights[:, 0]


def class_scores(scores: Floats) -> Floats:
    """A score for every class, from a score for every output."""
    return np.hstack([-scores / 2, scores / 2]) if scores.shape[1] == 1 else scores


def chances(scores: Floats) -> Probabilities:
    """The probability of each output's class."""
    return 0.5 + 0.5 * np.tanh(scores / 2) if scores.shape[1] == 1 else softmax(scores)


def indicators(labels: Indices, outputs: int) -> Floats:
    """What `chances` would be if the labels were certain."""
    return np.eye(max(2, outputs), dtype=np.float32)[labels, -outputs:]


def spread(probabilities: Probabilities) -> Floats:
    """The log loss's second derivative in each output's score."""
    return probabilities * (1 - probabilities)


def gradient(features: Floats, residuals: Floats) -> Floats:
    return np.hstack([residuals.sum(axis=0)[:, None], residuals.T @ features])


def block_size(outputs: int, width: int) -> int:
    """All features together where that fits. Else blocks, so that cost grows with the width, not its square."""
    if outputs * width**2 <= _DENSE_VALUES:
        return width
    return int(np.clip(_BLOCKED_VALUES // (outputs * width), 8, 128))


def to_blocks(array: NDArray[T], size: int) -> NDArray[T]:
    """Split the last axis into blocks, the last one filled up with zeros."""
    if short := -array.shape[-1] % size:
        array = np.concatenate([array, np.zeros((*array.shape[:-1], short), array.dtype)], axis=-1)
    return array.reshape(*array.shape[:-1], array.shape[-1] // size, size)


def regroup(matrices: Floats, sources: Indices, size: int) -> Floats:
    """Block-diagonal matrices over other features, each at its place among the old or -1, in blocks of `size`."""
    if matrices.shape[-3] == 1 and size == len(sources) and (sources == np.arange(size)).all():
        return matrices[..., :size, :size]
    block, place = np.divmod(to_blocks(sources + 1, size) - 1, matrices.shape[-1])
    kept = (block[:, :, None] == block[:, None, :]) & (block[:, :, None] >= 0)
    return np.asarray(matrices[..., block[:, :, None], place[:, :, None], place[:, None, :]] * kept)


def carry_weights(weights: Floats, sources: Indices) -> Floats:
    return np.hstack([weights[:, :1], carry(weights[:, 1:].T, sources).T])


def times(matrices: Floats, vectors: Floats) -> Floats:
    """Each output's block-diagonal matrix times that output's vector."""
    product = matrices @ to_blocks(vectors, matrices.shape[-1])[..., None]
    return product.reshape(len(vectors), -1)[:, : vectors.shape[1]]


@dataclass(frozen=True, eq=False)
class Curvature:
    """For each output, the sum of (1, x)(1, x)' over weighted rows. Terms between outputs are left out.

    It is held about the weighted mean, which keeps the intercept exact when features go in blocks.
    """

    mass: Floats
    """(outputs,)"""
    mean: Floats
    """(outputs, features)"""
    scatter: Floats
    """(outputs, blocks, size, size)"""

    @classmethod
    def of(cls, features: Floats, weights: Floats) -> Self:
        """From rows, and each row's weight for each output."""
        mass = weights.sum(axis=0) + np.float32(1e-12)
        mean = weights.T @ features / mass[:, None]
        size = block_size(*mean.shape)
        scatter = []
        for centre, roots in zip(mean, np.sqrt(weights.T), strict=True):
            rows = to_blocks((features - centre) * roots[:, None], size).transpose(1, 0, 2)
            scatter.append(rows.mT @ rows)
        return cls(mass, mean, np.stack(scatter))

    def __add__(self, other: Self) -> Self:
        mass = self.mass + other.mass
        share = (other.mass / mass)[:, None]
        apart = to_blocks((other.mean - self.mean) * np.sqrt(self.mass[:, None] * share), self.size)
        scatter = apart[..., None] * apart[..., None, :]
        scatter += self.scatter
        scatter += other.scatter
        return type(self)(mass, self.mean + share * (other.mean - self.mean), scatter)

    def __mul__(self, factor: float) -> Self:
        scale = np.float32(max(factor, 1e-12))
        return type(self)(self.mass * scale, self.mean, self.scatter * scale)

    def __matmul__(self, weights: Floats) -> Floats:
        level = (self.mass * self.level(weights))[:, None]
        return np.hstack([level, times(self.scatter, weights[:, 1:]) + self.mean * level])

    @property
    def size(self) -> int:
        return int(self.scatter.shape[-1])

    def level(self, weights: Floats) -> Floats:
        """The scores of the mean row."""
        return np.asarray(weights[:, 0] + (self.mean * weights[:, 1:]).sum(axis=1))

    def take(self, sources: Indices) -> Self:
        """For other features, each at its place among these or -1, of which nothing is then known."""
        scatter = regroup(self.scatter, sources, block_size(len(self.mass), len(sources)))
        return type(self)(self.mass, carry(self.mean.T, sources).T, scatter)


class Posterior:
    """Curvature and a Gaussian prior of precision `ridge` on each feature's weight, factored for solving."""

    def __init__(self, curvature: Curvature, ridge: Floats) -> None:
        self.curvature = curvature
        matrices = torch.from_numpy(curvature.scatter).double()
        diagonal = matrices.diagonal(dim1=-2, dim2=-1)
        # The small relative term outweighs float32's rounding, which could make a matrix indefinite.
        diagonal += 1e-5 * diagonal.abs() + torch.from_numpy(to_blocks(ridge - 1, curvature.size) + 1)
        self._factor = torch.linalg.cholesky(matrices).float()

    def solve(self, pull: Floats) -> Floats:
        """The change of weights that balances this gradient of the log likelihood."""
        mass, mean = self.curvature.mass, self.curvature.mean
        centred = torch.from_numpy(to_blocks(pull[:, 1:] - mean * pull[:, :1], self.curvature.size))
        half = torch.linalg.solve_triangular(self._factor, centred[..., None], upper=False)
        solved = torch.linalg.solve_triangular(self._factor.mT, half, upper=True)
        slopes = solved.reshape(len(mass), -1)[:, : mean.shape[1]].numpy()
        return np.hstack([(pull[:, 0] / mass - (mean * slopes).sum(axis=1))[:, None], slopes])

    def covariance(self) -> Floats:
        """Of the features' weights, in blocks."""
        return np.asarray(torch.cholesky_inverse(self._factor).numpy())


@dataclass(frozen=True, eq=False)
class Axes:
    """The principal axes of a curvature, along which everything about it is diagonal."""

    curvature: Curvature
    vectors: Floats
    """(outputs, blocks, size, size), an axis in each column."""
    values: Floats
    """(outputs, blocks * size): the curvature along each."""

    @classmethod
    def of(cls, curvature: Curvature) -> Self:
        values, vectors = torch.linalg.eigh(torch.from_numpy(curvature.scatter).double())
        return cls(
            curvature, vectors.float().contiguous().numpy(), values.flatten(1).clamp(min=0).float().numpy()
        )

    def coordinates(self, weights: Floats) -> Floats:
        """Weights as the level followed by a slope along each axis."""
        slopes = times(
            self.vectors.mT, to_blocks(weights[:, 1:], self.curvature.size).reshape(self.values.shape)
        )
        return np.hstack([self.curvature.level(weights)[:, None], slopes])

    def weights(self, coordinates: Floats) -> Floats:
        mean = self.curvature.mean
        slopes = times(self.vectors, coordinates[:, 1:])[:, : mean.shape[1]]
        return np.hstack([coordinates[:, :1] - (mean * slopes).sum(axis=1, keepdims=True), slopes])
