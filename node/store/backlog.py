"""The stored records on their way out: to a batch, to a window, and then deleted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from wardmesh.models.privacy.ledger import Budget
from wardmesh.node.store.database import Database
from wardmesh.node.store.tables import SPENT_BY_PATIENT
from wardmesh.streams.records import Records, translate
from wardmesh.streams.schema import Schema

BATCH = 1_000
LARGEST_BATCH = 10_000
CELLS_AT_ONCE = 2_000_000
FEWEST_TO_REINDEX = 100_000
"""The index of fewer records fits in SQLite's cache."""

_TO_LEARN = "records WHERE learned = 0 AND label >= 0"
_DUE = "closed = 0 AND due <= :time AND seq <= :last"


@dataclass(frozen=True)
class Batch:
    records: Records
    seqs: list[int]


def count_to_learn(database: Database) -> int:
    """It reads the whole backlog's index, so it is not for every batch."""
    return int(database.value(f"SELECT count(*) FROM {_TO_LEARN}"))


class Backlog:
    def __init__(self, database: Database, schema: Schema) -> None:
        self._database = database
        self._schema = schema
        self._chunk = min(LARGEST_BATCH, CELLS_AT_ONCE // len(schema.columns))
        self._window: dict[str, float] = {}
        # `rho` is what the record's patient has spent so far.
        database.execute(
            "CREATE TEMP TABLE IF NOT EXISTS admitted (seq INTEGER PRIMARY KEY, key, patient, rho)"
        )

    def next_batch(self, *, whole: bool = False) -> Batch | None:
        """The oldest labelled records not yet learned. A long backlog is taken in larger batches."""
        waiting = self._database.value(f"SELECT count(*) FROM (SELECT 1 FROM {_TO_LEARN} LIMIT 200000)")
        if not waiting:
            return None
        size = -1 if whole else min(max(BATCH, waiting // 10), self._chunk)
        rows = self._database.rows(
            f"SELECT seq, label, schema, cells FROM {_TO_LEARN} ORDER BY happened, seq LIMIT ?", (size,)
        )
        return Batch(self._records(rows), [row[0] for row in rows]) if rows else None

    def mark_learned(self, batch: Batch) -> int:
        """Returns how many records that deleted, their window being past."""
        seqs = [(seq,) for seq in batch.seqs]
        many = self._database.connection.executemany
        deleted = many("DELETE FROM records WHERE seq = ? AND closed = 1", seqs).rowcount
        many("UPDATE records SET learned = 1 WHERE seq = ?", seqs)
        self._database.count(learned=len(seqs), batches=1)
        return deleted

    def admit(self, time: float, budget: Budget | None) -> None:
        """Choose the records of the window that closes at `time`. Iterating this object then reads them."""
        database = self._database
        self._window = {"time": time, "last": database.value("SELECT coalesce(max(seq), 0) FROM records")}
        database.execute("DELETE FROM admitted")
        labelled = f"records WHERE {_DUE} AND label >= 0"
        if budget is None:
            database.execute(
                f"INSERT INTO admitted SELECT seq, key, patient, 0 FROM {labelled}", self._window
            )
            return
        # Each patient's first record. One is in `spent` and still waiting only after a restore. Sorting takes
        # a fraction of the time of inserting at random places.
        database.execute(
            "INSERT INTO admitted SELECT seq, key, patient,"
            " (SELECT total(cost) FROM spent JOIN ledger USING (entry) WHERE patient = firsts.patient)"
            f" FROM (SELECT min(seq) AS seq, key, patient FROM {labelled} AND releasable"
            "  AND NOT EXISTS (SELECT 1 FROM spent WHERE key = records.key) GROUP BY patient) AS firsts"
            " ORDER BY seq",
            self._window,
        )
        # The budget treats all who have spent the same alike, so it is asked once for each amount.
        amounts = np.array([rho for (rho,) in database.rows("SELECT DISTINCT rho FROM admitted")])
        for rho in amounts[~budget.admit(np.arange(len(amounts)), amounts)].tolist():
            database.execute("DELETE FROM admitted WHERE rho = ?", (rho,))

    def __iter__(self) -> Iterator[Records]:
        after = 0
        while rows := self._database.rows(
            "SELECT seq, label, schema, cells FROM admitted CROSS JOIN records USING (seq)"
            " WHERE admitted.seq > ? ORDER BY admitted.seq LIMIT ?",
            (after, self._chunk),
        ):
            after = rows[-1][0]
            yield self._records(rows)

    def close(self, entry: int | None) -> None:
        """The window is past for all its records, and the admitted ones are spent on ledger `entry`."""
        database = self._database
        released = database.value("SELECT count(*) FROM admitted")
        if entry is not None:
            self._spend(entry, released)
        closed = database.execute(f"DELETE FROM records WHERE {_DUE} AND learned = 1", self._window).rowcount
        # Without OR FAIL, SQLite would copy the records' pages to a temporary file outside the node's folder.
        closing = f"UPDATE OR FAIL records SET closed = 1 WHERE {_DUE}"
        closed += database.execute(closing, self._window).rowcount
        database.count(released=released, local_only=max(0, closed - released))
        database.execute("DELETE FROM admitted")

    def _spend(self, entry: int, count: int) -> None:
        """No order suits both indexes, and a random insert costs ten sorted ones. So many rebuild one."""
        database = self._database
        anew = count > max(FEWEST_TO_REINDEX, database.counts().get("released", 0) / 10)
        if anew:
            database.execute("DROP INDEX spent_by_patient")
        database.execute(
            "INSERT OR FAIL INTO spent SELECT ?, key, patient FROM admitted ORDER BY key", (entry,)
        )
        if anew:
            database.execute(SPENT_BY_PATIENT)

    def _records(self, rows: Sequence[Any]) -> Records:
        parts = []
        for schema_id, same in groupby(rows, lambda row: row[2]):
            stored = self._database.schema(schema_id)
            cells = np.frombuffer(bytearray().join([row[3] for row in same]), "<f4")
            parts.append(translate(cells.reshape(-1, len(stored.columns)), stored, self._schema))
        return Records(np.concatenate(parts), np.array([row[1] for row in rows], np.int64))
