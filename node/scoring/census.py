"""Exact counts of all the records that a node has learned. Unlike the monitor's others, they never decay."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.case_mix import keys_of
from wardmesh.models.encoding import Encoding, Key, places
from wardmesh.models.revisions import superseded
from wardmesh.node.store import census
from wardmesh.node.store.database import Database
from wardmesh.streams.records import Records

_CELLS_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Census:
    encoding: Encoding
    counts: NDArray[np.int64]
    """By `keys_of`."""
    sums: NDArray[np.float64]
    """For each column, of its values and of their squares."""

    @classmethod
    def load(cls, database: Database, encoding: Encoding) -> Self:
        """A new or redefined column starts with no counts."""
        schema, keys = encoding.schema, keys_of(encoding)
        if (stored := census.load(database)) is None:
            return cls(encoding, np.zeros(len(keys), np.int64), np.zeros((len(schema.columns), 2)))
        schema_id, counts, sums = stored
        before = database.schema(schema_id)
        if list(before.columns.items()) == list(schema.columns.items()) and before.derived == schema.derived:
            return cls(encoding, counts, sums)
        before = superseded(before, schema)
        sources = places(keys, keys_of(Encoding(before)))
        columns = places(*([(name, "") for name in each.columns] for each in (schema, before)))
        return cls(encoding, counts[sources] * (sources >= 0), sums[columns] * (columns >= 0)[:, None])

    def save(self, database: Database, schema_id: int, learned_before: int) -> None:
        census.save(database, [schema_id, self.counts, self.sums], learned_before)

    def plus(self, batch: Records) -> Self:
        counts, sums = self.counts.copy(), self.sums.copy()
        step = max(1, _CELLS_AT_ONCE // len(sums))
        for start in range(0, len(batch), step):
            piece = batch[start : start + step]
            cells = np.append(self.encoding.cells(piece.values), len(self.encoding.cell_keys) + piece.labels)
            counts += np.bincount(cells, minlength=len(counts))
            values = np.nan_to_num(piece.values.astype(np.float64))
            sums += np.column_stack([values.sum(axis=0), np.square(values).sum(axis=0)])
        return type(self)(self.encoding, counts, sums)

    @property
    def records(self) -> int:
        return int(self.counts[len(self.encoding.cell_keys) :].sum())

    def by_column(self) -> dict[str, dict[Key, int]]:
        """The outcome comes last."""
        found: dict[str, dict[Key, int]] = {}
        for key, count in zip(keys_of(self.encoding), self.counts.tolist(), strict=True):
            found.setdefault(key[0], {})[key] = count
        return found

    def mean_and_deviation(self, column: str, given: int) -> tuple[float, float]:
        """Of a number that `given` records have."""
        total, squares = self.sums[list(self.encoding.schema.columns).index(column)].tolist()
        return total / given, (max(0.0, squares - total**2 / given) / max(1, given - 1)) ** 0.5
