"""How many records got each pair of risks from two models, by outcome. It is all that scoring keeps.

Tallies add up, so records that come one at a time are measured as well as a large batch.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.classifier import Probabilities
from wardmesh.node.scoring.paired import Comparison, Pairs, compare, judged_classes

LEVELS = 256
EDGES = np.append(0, 1 / (1 + np.exp(-np.linspace(-9.6, 9.6, LEVELS + 1)[1:-1])))
"""The lowest risk of each level. Even in log odds, so that a rare outcome is resolved as well as any."""
MIDDLES = (EDGES + np.append(EDGES[1:], 1)) / 2

Keys = NDArray[np.int32]
"""Four bytes: the class, whether the record had it, and the level of its risk under each model."""


def keys_of(labels: NDArray[np.int64], model: Probabilities, other: Probabilities) -> Keys:
    """A row for each record, and a column for each class that is judged."""
    classes = np.array(judged_classes(model.shape[1]))
    first, second = (np.searchsorted(EDGES[1:], risks[:, classes], "right") for risks in (model, other))
    keys: Keys = (classes << 24 | (labels[:, None] == classes) << 16 | first << 8 | second).astype(np.int32)
    return keys


@dataclass(frozen=True, eq=False)
class Tally:
    keys: Keys
    """Distinct and rising."""
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, keys: Keys) -> Self:
        return cls(*np.unique(keys, return_counts=True))

    @classmethod
    def sum(cls, several: Iterable[Self]) -> Self:
        parts = [cls.of(np.empty(0, np.int32)), *several]
        keys, places = np.unique(np.concatenate([part.keys for part in parts]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([part.counts for part in parts]))
        return cls(keys, counts.astype(np.int64))

    def state(self) -> list[NDArray[Any]]:
        return [self.keys, self.counts]

    @property
    def records(self) -> int:
        return int(self.counts[self.keys >> 24 == self.keys[:1] >> 24].sum())

    def classes(self) -> list[Pairs]:
        starts = np.flatnonzero(np.diff(self.keys >> 24)) + 1
        return [
            Pairs(keys >> 16 & 1 == 1, keys >> 8 & 255, keys & 255, counts)
            for keys, counts in zip(np.split(self.keys, starts), np.split(self.counts, starts), strict=True)
        ]

    def compare(self) -> Comparison | None:
        return compare(self.classes())
