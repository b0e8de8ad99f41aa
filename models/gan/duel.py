"""Adversarial training of a generator against a discriminator, on new records and replayed ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.encoding import Encoding, Floats, Indices, places
from wardmesh.models.gan.generator import Generator
from wardmesh.models.gan.view import View
from wardmesh.models.mlp import Layers, Weights
from wardmesh.models.mlp_training import VectorAdam
from wardmesh.streams.records import Records

ROWS = 128
UNITS = 64
_MOST_POOLED = 8192
_BETAS = (0.5, 0.99)
_SMOOTHING = 0.05
"""The newest weights' share in the running mean that is kept: adversaries circle around their optimum."""
K = dict(lg=0.005, ld=0.01, wd=0.01)

Counts = NDArray[np.float64]

Judge = Callable[[Floats, Floats], tuple[Floats, Floats]]
"""From the discriminator's scores (generated, real, any others; rows; outputs) and the rows' one-hot classes
to the slope of its own loss in all the scores, and of the generator's loss in the generated rows' scores."""


class Pair(NamedTuple):
    generator: Weights
    discriminator: Weights


@dataclass(frozen=True, eq=False)
class Pool:
    """The rows that count as real in a duel, each with the noise from which its rival is generated.

    A replayed row came from that same noise. So where the generator has not changed, the two are equal and
    teach nothing, and replay adds far less sampling error to what is remembered.
    """

    labels: Indices
    noise: Floats
    cells: Indices
    """The real rows, then any others that the judge wants; rows; columns."""

    @classmethod
    def of(
        cls,
        generator: Generator,
        records: Records,
        past: Weights,
        new: Counts,
        old: Counts,
        rows: int,
        rng: np.random.Generator,
    ) -> Self:
        """A class's rows come from `records` and from the generator `past` as `new` stands to `old`."""
        labels = rng.choice(len(new), min(rows, _MOST_POOLED), p=class_shares(new + old))
        noise = generator.noise(len(labels), rng)
        fresh = rng.random(len(labels)) * (new + old)[labels] < new[labels]
        cells = np.empty((len(labels), len(generator.encoding.sizes)), np.intp)
        cells[~fresh] = generator.cells(past, labels[~fresh], noise[~fresh])
        for label in np.flatnonzero(new):
            its = fresh & (labels == label)
            chosen = np.resize(rng.permutation(np.flatnonzero(records.labels == label)), its.sum())
            cells[its] = generator.encoding.cells(records.values[chosen])
        return cls(labels, noise, cells[None])


def class_shares(counts: Counts) -> Counts:
    """Halfway from the true shares to even ones, so that a rare class is in every step."""
    shares: Counts = np.sqrt(counts) / np.sqrt(counts).sum()
    return shares


def real_or_fake(scores: Floats, classes: Floats) -> tuple[Floats, Floats]:
    """The non-saturating loss of Goodfellow et al., on the one output that belongs to a row's class."""
    chances = (0.5 + 0.5 * np.tanh(scores / 2)) * classes
    chances[1] -= classes
    chances[2:] = 0
    return chances, chances[0] - classes


class Duel:
    def __init__(self, encoding: Encoding, outputs: int) -> None:
        self.encoding = encoding
        self.generator = Generator(encoding)
        self.discriminator = Layers(encoding.width, UNITS, outputs)
        self._view = View(encoding)

    def initial(self, rng: np.random.Generator) -> Pair:
        return Pair(self.generator.layers.initial(rng), self.discriminator.initial(rng))

    def train(
        self,
        start: Pair,
        pool: Pool,
        steps: int,
        rng: np.random.Generator,
        judge: Judge = real_or_fake,
        pace: float = 1.0,
        dpace: float = 1.0,
    ) -> Pair:
        forger, critic = start.generator.copy(), start.discriminator.copy()
        smoothed = Pair(forger.copy(), critic.copy())
        optimisers = [VectorAdam(len(weights), _BETAS) for weights in start]
        classes = np.eye(len(self.encoding.schema.classes), dtype=np.float32)
        for step in range(steps):
            rows = rng.integers(len(pool.labels), size=ROWS)
            draw = self.generator.draw(forger, pool.labels[rows], pool.noise[rows])
            features = self._view.features(np.concatenate([draw.cells, *pool.cells[:, rows]]))
            trace = self.discriminator.forward(critic, features)
            its, theirs = judge(trace[-1].reshape(-1, ROWS, trace[-1].shape[1]), classes[pool.labels[rows]])
            pulled = self.discriminator.input_gradient(critic, [part[:ROWS] for part in trace], theirs / ROWS)
            gradients = (
                self.generator.gradient(forger, draw, self._view.pull(pulled)),
                self.discriminator.gradient(critic, trace, its.reshape(trace[-1].shape) / ROWS)
                + K["wd"] * critic,
            )
            rates = (pace * K["lg"] * min((step + 1) / 10, 1 - 0.9 * step / steps), dpace * K["ld"])
            for weights, mean, optimiser, gradient, rate in zip(
                (forger, critic), smoothed, optimisers, gradients, rates, strict=True
            ):
                weights -= rate * optimiser.direction(gradient)
                mean += max(_SMOOTHING, 4 / (steps + 4)) * (weights - mean)
        return smoothed

    def carry(self, pair: Pair, before: Encoding) -> Pair:
        """The same networks for a schema that has grown."""
        sources = places(self.encoding.feature_keys, before.feature_keys)
        layers = Layers(before.width, *self.discriminator.sizes[1:])
        return Pair(
            self.generator.carry(pair.generator, before.cell_keys),
            layers.carry_inputs(pair.discriminator, sources),
        )
