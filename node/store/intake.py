"""Checked records into the store: once each, joined to their labels, and without the forgotten."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wardmesh.node.folder import Setup
from wardmesh.node.scoring.quality import add_quality
from wardmesh.node.store.cases import Cases
from wardmesh.node.store.database import Database
from wardmesh.node.store.pseudonyms import Pseudonyms, digest_of
from wardmesh.streams.checked import Checked
from wardmesh.streams.inbox import Inbox
from wardmesh.streams.records import Records

HISTORY = -1.0
"""The due time of backfilled records, whose outcomes are long known."""

Times = float | NDArray[np.float64]


@dataclass(frozen=True)
class Arrival:
    """Some records and late labels, and when each record is due for a window."""

    records: Records
    late_labels: Records
    due: Times


@dataclass(frozen=True)
class Receipt:
    """What became of one file or submission."""

    stored: int = 0
    duplicates: int = 0
    labels_joined: int = 0
    refused: int = 0
    kept_out: int = 0
    """Records of patients who asked to be forgotten."""
    never_labelled: int = 0
    """Records with neither a label nor an id by which one could join."""

    def __str__(self) -> str:
        told = {name: count for name, count in vars(self).items() if count or name == "stored"}
        return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in told.items())


class Intake:
    def __init__(self, database: Database, setup: Setup) -> None:
        self._database = database
        self._setup = setup
        self._schema_id = database.schema_id(setup.schema)
        self._pseudonyms = Pseudonyms(setup.folder.secret())
        self._cases = Cases(database, setup)
        self._unscrubbed = False
        self.inbox = Inbox(setup.folder.path)

    def store_file(
        self, path: Path, now: float, progress: Callable[[float], None], *, history: bool = False
    ) -> Receipt:
        """Store all of a file or, if it raises, none."""
        # Arrow takes 35 MiB, which a node that gets no files can do without.
        from wardmesh.streams.files import read_chunks

        def chunks() -> Iterator[Checked]:
            absent = self._setup.config.intake.absent
            for chunk in read_chunks(path, self._setup.schema, absent=absent, purpose="learn"):
                yield chunk
                progress(chunk.progress)

        return self.store_checked(chunks(), path.name, digest_of(path), now, history=history)

    def store_checked(
        self, chunks: Iterable[Checked], name: str, source: bytes, now: float, *, history: bool = False
    ) -> Receipt:
        """Store what passed the schema, and put the refused rows in quarantine under `name`."""
        refused = 0

        def arrivals() -> Iterator[Arrival]:
            nonlocal refused
            for chunk in chunks:
                if chunk.refused:
                    self.inbox.quarantine_rows(name, chunk.refused)
                    refused += len(chunk.refused)
                add_quality(self._database, chunk.quality)
                yield Arrival(chunk.records, chunk.late_labels, self._due(chunk.records, now, history))

        with self._database.transaction():
            receipt = self.store(arrivals(), source, now)
            self._database.count(refused=refused)
        return replace(receipt, refused=refused)

    def store(self, arrivals: Iterable[Arrival], source: bytes, now: float) -> Receipt:
        """`source` identifies the bytes that the rows came in, which stands in for ids that they lack."""
        database = self._database
        with database.transaction():
            last = database.value("SELECT coalesce(max(seq), 0) FROM records")
            tally: Counter[str] = Counter()
            rows = 0
            for arrival in arrivals:
                tally["never_labelled"] += self._insert(arrival, source, rows, now)
                self._hold_labels(arrival.late_labels, now)
                self._cases.take(arrival.records, _seconds(arrival.records, now), now)
                rows += len(arrival.records)
            tally["kept_out"] = self._drop_forgotten(last)
            offered = rows - tally.total()
            tally["stored"] = self._drop_duplicates(last, offered)
            tally["duplicates"] = offered - tally["stored"]
            tally["labels_joined"] = self._join_labels()
            database.count(**tally)
            if tally["stored"]:
                database.note(last_arrival=now)
        return Receipt(**tally)

    def _due(self, records: Records, now: float, history: bool) -> Times:
        delay = self._setup.schema.label_delay
        if not history:
            return now + delay
        # The last visits in a history have only their early outcomes yet, so they wait like new ones.
        age = now - _seconds(records, -np.inf)
        return np.where((age >= 0) & (age < delay), now + delay, HISTORY)

    def _insert(self, arrival: Arrival, source: bytes, start: int, now: float) -> int:
        """Returns how many records were left out because no label could ever join them."""
        records, count = arrival.records, len(arrival.records)
        if not count:
            return 0
        keys, named = self._pseudonyms.of_records(records, source, start), records.named
        releasable = named.copy() if self._setup.schema.id else np.ones(count, np.bool_)
        patients = keys.astype(object)
        if records.patients is not None:
            known = records.patients != ""
            patients[:] = None
            patients[known] = self._pseudonyms.of("patient", records.patients[known])
            releasable &= known
        elif self._setup.schema.patient:
            releasable[:] = False
        cells = np.ascontiguousarray(records.values, "<f4")
        columns = (
            keys,
            patients,
            releasable,
            _seconds(records, now),
            np.broadcast_to(arrival.due, count),
            records.labels,
            cells.view(f"V{cells[0].nbytes}")[:, 0],
        )
        usable = named | (records.labels >= 0)
        self._database.connection.executemany(
            "INSERT INTO records (key, patient, releasable, happened, due, label, cells, arrived, schema)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            zip(*(c[usable].tolist() for c in columns), repeat(now), repeat(self._schema_id), strict=False),
        )
        return count - int(usable.sum())

    def _hold_labels(self, late: Records, now: float) -> None:
        late = late[late.named & (late.labels >= 0)]
        if late.ids is not None:
            rows = zip(self._pseudonyms.of("id", late.ids), late.labels.tolist(), repeat(now))
            self._database.connection.executemany("INSERT OR REPLACE INTO labels VALUES (?, ?, ?)", rows)

    def _drop_forgotten(self, last: int) -> int:
        if self._database.value("SELECT 1 FROM forgotten LIMIT 1") is None:
            return 0
        return self._database.execute(
            "DELETE FROM records WHERE seq > ? AND +patient IN forgotten", (last,)
        ).rowcount

    def _drop_duplicates(self, last: int, offered: int) -> int:
        """Returns how many of the records after `last` are new. A duplicate may still bring the label."""
        # In key order, so that millions of random keys cost one pass over the index.
        new = self._database.execute(
            "INSERT OR IGNORE INTO seen SELECT key, seq FROM records WHERE seq > ? ORDER BY key, seq", (last,)
        ).rowcount
        if new < offered:
            again = "records WHERE seq > ? AND seq != (SELECT seq FROM seen WHERE key = records.key)"
            self._database.execute(
                f"INSERT OR REPLACE INTO labels SELECT key, label, arrived FROM {again} AND label >= 0",
                (last,),
            )
            self._database.execute(f"DELETE FROM {again}", (last,))
        return new

    def _join_labels(self) -> int:
        """A corrected label counts for whatever is still ahead of its record; nothing is done twice."""
        # As UPDATE FROM, SQLite would go through every label for every waiting record.
        late = "(SELECT label FROM labels WHERE key = records.key)"
        joined = self._database.execute(
            f"UPDATE OR FAIL records SET label = {late}"
            f" WHERE seq IN (SELECT seq FROM labels CROSS JOIN seen USING (key)) AND label != {late}"
        ).rowcount
        self._database.execute("DELETE FROM labels WHERE EXISTS (SELECT 1 FROM seen WHERE key = labels.key)")
        return joined

    def expire(self, now: float) -> int:
        """Give up on records and labels that waited too long for each other. They may be sent again."""
        database = self._database
        oldest = (now - self._setup.schema.label_delay - self._setup.config.intake.wait_for_label,)
        stale = "records WHERE label < 0 AND arrived < ?"
        with database.transaction():
            database.execute(f"DELETE FROM seen WHERE key IN (SELECT key FROM {stale})", oldest)
            records = database.execute(f"DELETE FROM {stale}", oldest).rowcount
            labels = database.execute("DELETE FROM labels WHERE arrived < ?", oldest).rowcount
            database.count(expired=records, labels_expired=labels)
        if self._cases.expire(now) or records or self._unscrubbed:
            self._unscrubbed = not database.try_scrub()
        return records


def _seconds(records: Records, otherwise: float) -> NDArray[np.float64]:
    if records.times is None:
        return np.full(len(records), otherwise)
    seconds = records.times.astype("datetime64[s]")
    return np.where(np.isnat(seconds), otherwise, seconds.astype(np.float64))
