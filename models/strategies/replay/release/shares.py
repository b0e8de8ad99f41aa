"""Each cell's share of its column, and each class's share of the records, as estimated from noised counts.

Estimates are combined by their precision. A small hospital's are mostly noise, so they can be shrunk towards
those of others, column by column and as far as the noise could explain the difference (James and Stein 1961).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from wardmesh.models.classifier import State
from wardmesh.models.encoding import Encoding, Floats, Indices, carry, places
from wardmesh.models.privacy.mechanism import Doubles, Noised
from wardmesh.models.strategies.replay.release.moments import Cells, Moments
from wardmesh.models.strategy import Rejected
from wardmesh.models.tensors import checked
from wardmesh.streams.records import Values

_SHARPNESS = 3  # so a clear difference leaves next to nothing of the usual shares
_DEVIATIONS = 2  # of a statistic, that noise is taken to explain
_FLOOR_DEVIATIONS = 0.4  # so much of a share's error is spread over its column, since noise can hide a cell
_LARGEST_SHARE, _LARGEST_PRECISION = 1e4, 1e12  # limits on what a peer may send


@dataclass(frozen=True, eq=False)
class Shares:
    """The label counts as one more column, after the encoding's."""

    encoding: Encoding
    estimates: Floats  # they add up to 1 in a column, and noise can take one below 0
    precisions: Floats  # of a share in each column; 0 where nothing is known

    @classmethod
    def unknown(cls, encoding: Encoding) -> Self:
        sizes = _sizes(encoding)
        return cls(encoding, np.repeat(1 / sizes, sizes).astype(np.float32), np.zeros(len(sizes), np.float32))

    @classmethod
    def of_counts(cls, cells: Cells, noised: Noised) -> tuple[Self, float]:
        """From `Cells.counts`. Also returns the estimate of the records' number, which may be negative."""
        classes = len(cells.encoding.schema.classes)
        (whole,), by_class, (weight,), counted = np.split(noised.sums, [1, 1 + classes, 2 + classes])
        records = float(classes * whole + by_class.sum()) / (classes + 1) / cells.emphasis
        # The rows' weights add up to their number, unless many have more cells than usual.
        reach = _DEVIATIONS * noised.variance**0.5
        found = counted.astype(np.float32)
        moments = Moments(np.clip(records, weight - reach, weight + reach), found, found, noised.variance)
        by_class = by_class / cells.emphasis + (records - by_class.sum() / cells.emphasis) / classes
        return cls.of_moments(cells, moments, by_class, noised.variance / cells.emphasis**2), records

    @classmethod
    def of_moments(cls, cells: Cells, moments: Moments, by_class: Floats, class_noise: float = 0.0) -> Self:
        encoding, sizes = cells.encoding, _sizes(cells.encoding)
        if min(moments.rows, by_class.sum()) < 1:
            return cls.unknown(encoding)
        counts: Doubles = np.concatenate([np.zeros(len(encoding.cell_keys)), by_class], dtype=np.float64)
        counts[cells.counted] = moments.cells
        totals = np.append(np.full(len(encoding.sizes), moments.rows), by_class.sum())
        # What a column lacks of its total is a flag's "no", which is not counted, or else it is noise.
        uncounted = np.where(np.isin(np.arange(len(counts)), cells.counted), 0.0, 1.0)
        takers: Doubles = np.where(np.repeat(_by_column(encoding, uncounted) == 0, sizes), 1.0, uncounted)
        counts += takers * np.repeat(
            (totals - _by_column(encoding, counts)) / _by_column(encoding, takers), sizes
        )
        noise = np.append(np.full(len(encoding.sizes), moments.cell_noise), class_noise)
        precisions = totals**2 / (noise + totals / sizes)
        return cls(
            encoding, (counts / np.repeat(totals, sizes)).astype(np.float32), precisions.astype(np.float32)
        )

    def __add__(self, other: Self) -> Self:
        precisions = self.precisions + other.precisions
        return replace(self._towards(other, other.precisions / precisions.clip(1e-20)), precisions=precisions)

    def __mul__(self, weight: float | Floats) -> Self:
        return replace(self, precisions=self.precisions * weight)

    def mixed(self, other: Self, share: float) -> Self:
        """Of a population in which `other`'s records have that share."""
        return self._towards(other, np.full_like(self.precisions, share))

    def shrunk(self, towards: Self) -> Self:
        """`towards` should include these records."""
        weights = self._likeness(towards)
        precisions = self.precisions + weights * (towards.precisions - self.precisions)
        return replace(self._towards(towards, weights), precisions=precisions)

    def sharpened(self, usual: Self) -> Floats:
        """The cells' shares. A column unlike the `usual` keeps only those that stand out of the noise.

        Noise and shrinkage put some patients in every cell. A children's hospital would seem to have seen
        all ages, and to have found that age does not matter.
        """
        sizes, precisions = _sizes(self.encoding), self.precisions
        kept = self.estimates * (self.estimates * np.repeat(precisions, sizes) ** 0.5 > _DEVIATIONS)
        totals = np.repeat(_by_column(self.encoding, kept), sizes)
        kept = np.where(totals > 0, kept / totals.clip(1e-9), self.probabilities)
        weights = np.repeat(self._likeness(usual) ** _SHARPNESS, sizes)
        return np.asarray(kept + weights * (usual.probabilities - kept), np.float32)[: sizes[:-1].sum()]

    def _likeness(self, other: Self) -> Floats:
        """For each column, the part of the squared difference that noise could explain."""
        freedom = _sizes(self.encoding) - 1
        statistic = self.precisions * _by_column(self.encoding, np.square(self.estimates - other.estimates))
        explained = (freedom + _DEVIATIONS * np.sqrt(2 * freedom)) / statistic.clip(1e-20)
        return np.asarray(np.minimum(explained, 1), np.float32)

    @property
    def cells(self) -> Floats:
        return self.probabilities[: len(self.encoding.cell_keys)]

    @property
    def classes(self) -> Floats:
        return self.probabilities[len(self.encoding.cell_keys) :]

    @cached_property
    def probabilities(self) -> Floats:
        """The nearest shares that are possible (Michelot 1986), and none of them 0."""
        encoding, sizes = self.encoding, _sizes(self.encoding)
        estimates, above, count = self.estimates.astype(np.float64), np.ones(len(self.estimates), np.bool_), 0
        while count != (count := above.sum()):
            excess = (_by_column(encoding, estimates * above) - 1) / _by_column(encoding, above * 1.0)
            shares = estimates - np.repeat(excess, sizes)
            above &= shares > 0
        floors = _FLOOR_DEVIATIONS / np.sqrt(1 + self.precisions)
        spread = (shares.clip(0) + np.repeat(floors / sizes, sizes)) / np.repeat(1 + floors, sizes)
        return np.asarray(spread, np.float32)

    def under(self, encoding: Encoding) -> Self:
        """For another revision of the schema. A new column is unknown, and a new category is empty."""
        if encoding.cell_keys == self.encoding.cell_keys:
            return replace(self, encoding=encoding)
        before, unknown = self.encoding, self.unknown(encoding)
        columns = places(*([(name, "") for name in each.schema.columns] for each in (encoding, before)))
        cells = carry(self.estimates, places(encoding.cell_keys, before.cell_keys))
        estimates = np.append(cells, self.estimates[len(before.cell_keys) :])
        precisions = carry(self.precisions, np.append(columns, len(before.sizes)))
        # A category that `encoding` lacks reads there as "other", which is its column's first cell.
        estimates[encoding.starts] += 1 - _by_column(encoding, estimates)[:-1]
        return unknown + type(self)(encoding, estimates, precisions)

    def state(self) -> State:
        estimates = self.estimates.clip(-_LARGEST_SHARE, _LARGEST_SHARE)
        return {"estimates": estimates, "precisions": self.precisions.clip(0, _LARGEST_PRECISION / 2)}

    @classmethod
    def from_state(cls, state: State, encoding: Encoding) -> Self:
        """It may be a peer's."""
        unknown = cls.unknown(encoding).state()
        found = checked(state, {name: array.shape for name, array in unknown.items()}, _LARGEST_PRECISION)
        if abs(found["estimates"]).max() > _LARGEST_SHARE or found["precisions"].min() < 0:
            raise Rejected("the release's shares are impossible")
        return cls(encoding, **found)

    def _towards(self, other: Self, weights: Floats) -> Self:
        moved = np.repeat(weights, _sizes(self.encoding)) * (other.estimates - self.estimates)
        return replace(self, estimates=self.estimates + moved)


def independent_rows(encoding: Encoding, shares: Floats, rows: int, rng: np.random.Generator) -> Values:
    """Rows whose columns are independent, and in which each cell has its share to within one row."""
    width = len(encoding.sizes)
    draws = rng.permuted(np.tile((np.arange(rows)[:, None] + 0.5) / rows, width), axis=0)
    # A column's shares add up to 1, so column c spans c to c + 1 in the running sum.
    cells = np.searchsorted(shares.cumsum(dtype=np.float64), draws + np.arange(width))
    return encoding.values(cells.clip(encoding.starts, encoding.starts + encoding.sizes - 1), rng)


def _sizes(encoding: Encoding) -> Indices:
    return np.append(encoding.sizes, len(encoding.schema.classes))


def _by_column(encoding: Encoding, values: Floats | Doubles) -> Doubles:
    return np.add.reduceat(values, np.append(encoding.starts, len(encoding.cell_keys)), dtype=np.float64)
