"""Moving the outcome head by a few noised, full-batch Newton steps on a window's records.

The curvature comes from the generator's own samples, which costs no budget. Only gradients are measured.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from wardmesh.models.encoding import Floats
from wardmesh.models.privacy.mechanism import Doubles, Mechanism, on_grid
from wardmesh.models.replay.generator import Generator
from wardmesh.models.replay.knobs import K
from wardmesh.models.replay.linear import *
from wardmesh.models.replay.surprise import credence
from wardmesh.streams.records import Records


def probe(generator: Generator, rng: np.random.Generator) -> Floats:
    """The features of enough generated rows to estimate a curvature."""
    rows = int(np.clip((K.probe << 10) // (generator.encoding.width * len(generator.head)), 1024, 8192))
    return generator.encoding.features(generator.rows.sample(rows, rng))


def axes_of(features: Floats, head: Floats) -> Axes:
    """Of the curvature that an average record gives."""
    return Axes.of(
        Curvature.of(features, (spread(chances(scores_of(head, features))) + 1e-4) / len(features))
    )


def firmness(axes: Axes, worth: Floats) -> Floats:
    """The precision of a head along each axis. Noise drowns an axis that few records vary along."""
    plain = worth[:, None] * axes.values
    return np.hstack([(worth * axes.curvature.mass)[:, None], plain**2 / (plain + K.drown)])


@dataclass(frozen=True, eq=False)
class Whitening:
    """Turns a record into its row of the gradient. It is made from noised state alone."""

    axes: Axes
    scales: Floats
    """(outputs, 1 + axes): these even out the coordinates, so that each gets its part of a row's norm."""
    ceiling: float = np.inf
    """The most that a row is scaled up to fill its norm."""

    @classmethod
    def of(cls, axes: Axes, records: float) -> Self:
        mass = axes.curvature.mass[:, None]
        slopes = np.sqrt(mass / (axes.values + K.white / records))
        return cls(axes, np.hstack([np.full_like(mass, K.lev), slopes]))

    def whiten(self, features: Floats) -> Doubles:
        """(outputs, rows, 1 + axes)"""
        size = self.axes.curvature.size
        matrices = on_grid(self.axes.vectors * to_blocks(self.scales[:, 1:], size)[:, :, None], 16)
        centred = to_blocks(on_grid(features, 8) - on_grid(self.axes.curvature.mean, 8)[:, None], size)
        whitened = np.empty((len(matrices), len(features), self.scales.shape[1]))
        whitened[:, :, 0] = self.scales[:, :1]
        whitened[:, :, 1:] = (
            (centred.swapaxes(1, 2) @ matrices).swapaxes(1, 2).reshape(*centred.shape[:2], -1)
        )
        return whitened

    def gains(self, whitened: Doubles, probabilities: Doubles) -> Doubles:
        """For each row, the factor that gives its gradient a norm of 1 if its label is the least expected.

        It does not depend on the label, so unlike clipping it leaves the head's estimate unbiased.
        """
        squares = np.einsum("kij,kij->ik", whitened, whitened)
        swap = (squares * (1 - 2 * probabilities)).max(axis=1)
        worst = (squares * probabilities**2).sum(axis=1) + (swap.clip(0) if len(whitened) == 1 else swap)
        return np.asarray(np.minimum(0.999 / np.sqrt(worst), self.ceiling))

    def rows(self, features: Floats, labels: Indices, head: Floats) -> Doubles:
        probabilities = chances(scores_of(on_grid(head, 16), on_grid(features, 8)))
        whitened = self.whiten(features)
        residuals = (indicators(labels, len(head)) - probabilities) * self.gains(whitened, probabilities)[
            :, None
        ]
        whitened *= residuals.T[:, :, None]
        return whitened.swapaxes(0, 1).reshape(len(features), -1)


def move_head(
    generator: Generator,
    chunks: Iterable[Records],
    mechanism: Mechanism,
    *,
    share: float,
    count: float,
    history: float,
    rng: np.random.Generator,
) -> Generator:
    encoding, before = generator.encoding, generator.head
    samples = probe(generator, rng)
    fresh = count > 0.6 * history
    steps = K.steps1 if fresh else K.steps2
    parts = (K.grow1 if fresh else K.grow2) ** np.arange(steps)
    parts = (parts / parts.sum()).tolist()
    head, point, pull, used = before, np.zeros_like(before), np.zeros_like(before), 0.0
    for step, part in enumerate(parts):
        if step == 0 or (fresh and step in K.rewhite):
            axes = axes_of(samples, head)
            whitening = Whitening.of(axes, history)
            mass = axes.curvature.mass
            p = chances(scores_of(head, samples[:1024]))
            gains = whitening.gains(whitening.whiten(samples[:1024]), p)[:, None]
            h = count * (spread(p) + 1e-4) / len(p)
            ceiling = gains.max()
            for _ in range(4):
                g = np.minimum(gains, ceiling)
                ceiling = (
                    (g * g * h).sum() + mechanism.variance(share) * (h.sum(0) / count / mass).sum()
                ) / (g * h).sum()
            whitening = Whitening(axes, whitening.scales, ceiling)
            g = np.minimum(gains, ceiling)
            gain = ((g * h).sum(0) / h.sum(0))[:, None]
            uneven = ((g * g * h).sum(0) / h.sum(0))[:, None] / gain**2
            bend = np.hstack([mass[:, None], axes.values])
            ridge = np.full_like(bend, K.hridge)
            ridge[:, 0] = 0.5
        rows = (whitening.rows(encoding.features(c.values), c.labels, head) for c in chunks)
        noised = mechanism.total(rows, bend.size, share * part)
        measured = noised.sums.reshape(bend.shape) / (gain * whitening.scales) / K.slope
        slopes = times(axes.vectors, measured[:, 1:])[:, : encoding.width]
        pull = pull + part * np.hstack([measured[:, :1], slopes + axes.curvature.mean * measured[:, :1]])
        point = point + part * head
        used += part
        at, old = axes.coordinates(point / used), axes.coordinates(before)
        centred = np.hstack([pull[:, :1], pull[:, 1:] - axes.curvature.mean * pull[:, :1]]) / used
        along = axes.coordinates(centred)
        along[:, 0] = centred[:, 0]
        noise = mechanism.variance(share * used) / gain**2
        eff = count / (count * bend * uneven + noise / whitening.scales**2 + 1e-3) * bend
        precision = count * bend * eff
        held = firmness(axes, generator.worth)
        news = precision * (at - old) + eff * along
        keep = credence(
            float((news**2 / (precision + ridge) / (1 + precision / (held + ridge))).sum()),
            float((precision / (precision + ridge)).sum()),
        )
        if K.verbose and step == steps - 1:
            print("head keep", keep)
        target = old + news / (keep * held + ridge + precision)
        length = np.sqrt((bend * (target - at) ** 2).sum() / mass.sum())
        head = axes.weights(at + (target - at) * min(1, K.trust / (length + 1e-9))).astype(np.float32)
    worth = keep * generator.worth + (count**2 / (count * uneven + noise / mass[:, None] * 1.0))[:, 0]
    return Generator(generator.rows, head, worth.astype(np.float32))
