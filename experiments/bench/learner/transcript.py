"""Every noised sum of some releases, and what other records would have added to each.

A strategy chooses each measurement from the earlier ones. Handed the same noised sums again, it makes the
same choices on any records, which shows exactly how far a patient moves each sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self
from unittest.mock import patch

import numpy as np

from wardmesh.models.classifier import State
from wardmesh.models.driver import between_windows, close_window
from wardmesh.models.privacy import mechanism
from wardmesh.models.privacy.mechanism import Doubles
from wardmesh.models.privacy.noise import Integers, Noise
from wardmesh.models.strategy import Send, Strategy
from wardmesh.protocol.messages.codec import pack
from wardmesh.streams.records import Records

Windows = Sequence[Sequence[Records]]


@dataclass(frozen=True, eq=False)
class Measurement:
    window: int
    exact: Integers
    noised: Integers
    scale: float
    rows: Doubles | None
    """What each record added. None unless the mechanism bounded and summed them."""


def replayed(measurements: Sequence[Measurement]) -> Noise:
    """Noise that happens to give these noised sums again."""
    noised = (each.noised for each in measurements)
    return lambda *_: next(noised)


def rho_between(some: Sequence[Measurement], others: Sequence[Measurement]) -> float:
    """What the Gaussian mechanism spends on the difference between two sets of records."""
    pairs = zip(some, others, strict=True)
    return float(sum(np.square((a.exact - b.exact) / a.scale).sum() / 2 for a, b in pairs))


@dataclass(frozen=True, eq=False)
class Transcript:
    make: Callable[[], Strategy]
    """Gives the strategy as it is before the first window."""
    measurements: list[Measurement]
    releases: list[list[State]]
    """The messages of each window."""

    @classmethod
    def of(
        cls, make: Callable[[], Strategy], windows: Windows, noise: Noise, *, taught: bool = False
    ) -> Self:
        made, bound = cls(make, [], []), mechanism.bounded
        pieces: list[Doubles] = []

        def watched_bound(rows: Doubles) -> Doubles:
            pieces.append(bound(rows))
            return pieces[-1]

        def watched_noise(sums: Integers, scale: float) -> Integers:
            noised, rows = noise(sums, scale), np.vstack(pieces) if pieces else None
            made.measurements.append(Measurement(len(made.releases), sums, noised, scale, rows))
            pieces.clear()
            return noised

        strategy = make()
        if taught:  # nothing that it learns without noise may show in a release
            between_windows(strategy, strategy.learn(Records.concat(windows[0])))
            strategy.settle()
        with patch.object(mechanism, "bounded", watched_bound):
            for index, chunks in enumerate(windows, 1):
                effects, _ = close_window(strategy, index, chunks, watched_noise)
                made.releases.append([effect.body for effect in effects if isinstance(effect, Send)])
        return made

    def on(self, windows: Windows, *, taught: bool = False) -> Self:
        """The strategy's run on other records, had the noise happened to give the same sums."""
        return self.of(self.make, windows, replayed(self.measurements), taught=taught)

    def distance(self, other: Self) -> float:
        return rho_between(self.measurements, other.measurements)

    def same_bytes(self, other: Self) -> bool:
        return pack(self.releases) == pack(other.releases)
