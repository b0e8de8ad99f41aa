"""One submission's rows against the records that the node knows.

A record is known by its id and its patient. The first to come under an id has the id's hash as its key, and
another patient's record with that id gets a key of its own, so neither keeps the other out.

All rows are first written to `records` and `labels`. SQL settles the common cases in bulk, and merging.py
settles the rest one by one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, repeat

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.privacy.ledger import releasable
from wardmesh.node.store import aliases, forgotten
from wardmesh.node.store.database import Database
from wardmesh.node.store.intake.imports import next_seq
from wardmesh.node.store.intake.merging import REFUSALS, TWO_LABELS, Merger, Row
from wardmesh.node.store.pseudonyms import Pseudonyms
from wardmesh.streams.checked import Refusal
from wardmesh.streams.records import Records
from wardmesh.streams.schema import Schema

Times = float | NDArray[np.float64]

_NEW = "records WHERE seq >= :first"
_REPEATED = f"{_NEW} AND seq IS NOT (SELECT seq FROM seen WHERE key = records.key)"


@dataclass(frozen=True)
class Conflicts:
    """Rows that were refused over their ids."""

    rows: Records
    late: bool
    places: list[int]
    """Among the submission's late labels, or among its records."""
    reasons: list[str]

    def refusals(self, schema: Schema) -> list[Refusal]:
        """With the cells as they were read, respelt. Their ids name them, so they have no row number."""
        from wardmesh.streams.export import as_exported

        rows = as_exported(self.rows, schema, values=not self.late)
        return [Refusal(0, reason, row) for reason, row in zip(self.reasons, rows, strict=True)]


class Matching:
    """Use it inside one transaction: `add` each chunk, and then `finish`."""

    def __init__(
        self, database: Database, schema: Schema, schema_id: int, pseudonyms: Pseudonyms, number: int
    ) -> None:
        self._database, self._schema, self._pseudonyms = database, schema, pseudonyms
        self.number = number
        self.first = next_seq(database)
        """The `seq` of the first row. Each further row has the next, whether or not it is stored."""
        self._params = {"first": self.first, "import": number, "schema": schema_id}
        self._merger = Merger(database, schema, pseudonyms, self._params)
        self._refused_labels: dict[tuple[int, int | None], str] = {}
        self._refused_rows: dict[int, str] = {}
        self._late = 0
        self.rows = 0
        self.tally: Counter[str] = Counter()
        self.corrects = False
        """Whether a row that differs from its record corrects it, as in a database. Else it is refused."""

    def add(self, records: Records, late: Records, source: bytes, now: float, due: Times) -> None:
        """`source` gives keys to the rows that have no id."""
        if len(records):
            self._add_records(records, source, now, due)
        if len(late := late[late.named & (late.labels >= 0)]):
            self._late += len(late)
            self._database.connection.executemany(
                "INSERT INTO labels VALUES (?1, ?2, ?3, coalesce(?4, 0), ?5, 1) ON CONFLICT (key, patient)"
                " DO UPDATE SET label = CASE WHEN fresh AND label != ?2 THEN -1 ELSE ?2 END,"
                " arrived = ?3, import = ?5, fresh = fresh + 1",
                (
                    (key, label, now, patient, self._params["import"])
                    for (key, patient), label in zip(self._names(late), late.labels.tolist(), strict=True)
                ),
            )

    def rekey(self, places: NDArray[np.int64], keys: NDArray[np.int64]) -> None:
        """The rows without ids at these places have come before, under these keys."""
        patient = "patient" if self._schema.patient else "?1"
        statement = f"UPDATE records SET key = ?1, patient = {patient} WHERE seq = ?2"
        rows = zip(map(int, keys), map(int, self.first + places), strict=True)
        self._database.connection.executemany(statement, rows)

    def finish(self, *, guaranteed: bool) -> None:
        """Only a release that is not `guaranteed` takes records with a blank id or patient."""
        aliases.rename(self._database, "records", f"seq >= {self.first}")
        aliases.rename(self._database, "labels", "fresh")
        kept_out = self._settle_records()
        self._settle_labels()
        [(stored, local)] = self._database.rows(
            f"SELECT count(*), total(closed OR {guaranteed:d} AND NOT releasable) FROM {_NEW}", self._params
        )
        self.tally.update(stored=stored, never_released=int(local), kept_out=kept_out)

    def conflicts(self, chunks: Iterable[tuple[Records, Records]]) -> Iterator[Conflicts]:
        """The refused ones among the records and late labels that were added."""
        if not (self._refused_rows or self._refused_labels):
            return
        starts = [0, 0]
        for records, late in chunks:
            seqs = range(self.first + starts[0], self.first + starts[0] + len(records))
            reasons = (
                [*map(self._refused_rows.get, seqs)],
                [*map(self._refused_labels.get, self._names(late))],
            )
            for is_late, (rows, why) in enumerate(zip((records, late), reasons, strict=True)):
                if len(places := np.flatnonzero([each is not None for each in why])):
                    found = (places + starts[is_late]).tolist()
                    yield Conflicts(rows[places], bool(is_late), found, list(filter(None, why)))
                starts[is_late] += len(rows)

    def _add_records(self, records: Records, source: bytes, now: float, due: Times) -> None:
        count, schema = len(records), self._schema
        keys = self._pseudonyms.of_records(records, source, self.rows)
        cells = np.ascontiguousarray(records.values, "<f4")
        columns = (
            self.first + self.rows + np.arange(count),
            keys,
            self._patients(records) if schema.patient or records.patients is not None else keys,
            releasable(records, schema),
            seconds_of(records, now),
            np.broadcast_to(due, count),
            records.labels,
            self._pseudonyms.digests(cells),
            cells.view(f"V{cells[0].nbytes}")[:, 0],
        )
        usable = learnable(records)
        self._database.connection.executemany(
            "INSERT INTO records"
            " (seq, key, patient, releasable, happened, due, label, digest, cells, arrived, schema, import)"
            f" VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {self._params['schema']}, {self._params['import']})",
            zip(*(column[usable].tolist() for column in columns), repeat(now), strict=False),
        )
        self.rows += count
        self.tally["never_labelled"] += count - int(usable.sum())

    def _patients(self, records: Records) -> NDArray[np.object_]:
        patients = np.full(len(records), None, object)
        if records.patients is not None:
            known = records.patients != ""
            patients[known] = self._pseudonyms.of("patient", records.patients[known])
        return patients

    def _names(self, late: Records) -> list[tuple[int, int | None]]:
        keys = self._pseudonyms.of("id", () if late.ids is None else late.ids)
        return list(zip(keys, self._patients(late).tolist(), strict=True))

    def _execute(self, statement: str) -> int:
        return self._database.execute(statement, self._params).rowcount

    def _settle_records(self) -> int:
        """Returns how many rows were of forgotten patients."""
        database = self._database
        # In key order, so that millions of random keys cost one pass over the index.
        new = self._execute(
            "INSERT OR IGNORE INTO seen (key, seq, patient, label, digest, schema, import, lesson)"
            f" SELECT key, seq, patient, label, digest, schema, import, import FROM {_NEW} ORDER BY key, seq"
        )
        # An id's first record may have expired, while another patient's lives on under a key of its own.
        new -= self._execute(
            "DELETE FROM seen WHERE key IN (SELECT id FROM seen WHERE id IS NOT NULL) AND seq >= :first"
        )
        kept_out = self._drop_forgotten() if forgotten.anyone(database) else 0
        if new == self.rows - self.tally["never_labelled"]:
            return kept_out
        self.tally["duplicates"] += self._execute(
            f"DELETE FROM {_NEW} AND EXISTS (SELECT 1 FROM seen WHERE key = records.key AND NOT undone"
            " AND seq != records.seq AND patient IS records.patient AND schema = records.schema"
            " AND digest = records.digest AND records.label IN (-1, label))"
        )
        seqs = database.rows(f"SELECT key, seq FROM {_REPEATED} ORDER BY key, seq", self._params)
        for _, same in groupby(seqs, lambda pair: pair[0]):
            query = "SELECT key, patient, label, seq, digest, cells FROM records WHERE seq = ?"
            rows = {seq: Row(*database.rows(query, (seq,))[0]) for _, seq in same}
            self._merger.dispute_clashes([*rows.values()])
            patients = Counter(row.patient for row in rows.values())
            for seq, row in rows.items():
                corrects = self.corrects and patients[row.patient] == 1
                if (outcome := self._merger.place_row(row, corrects=corrects)) in REFUSALS:
                    self._refused_rows[seq] = outcome
                elif outcome:
                    self.tally[outcome] += 1
        return kept_out

    def _drop_forgotten(self) -> int:
        """Delete the rows of forgotten patients, and return how many there were."""
        of_forgotten = "AND +patient IN forgotten"
        query = f"SELECT key, patient, -1, seq FROM {_REPEATED} {of_forgotten}"
        for row in self._database.rows(query, self._params):
            self._merger.place_forgotten(Row(*row))
        self._execute(
            "UPDATE seen SET label = NULL, digest = NULL"
            f" WHERE key IN (SELECT key FROM {_NEW} {of_forgotten}) AND seq >= :first {of_forgotten}"
        )
        return self._execute(f"DELETE FROM {_NEW} {of_forgotten}")

    def _settle_labels(self) -> None:
        database = self._database
        fresh = self._late and database.value("SELECT count(*) FROM labels WHERE fresh AND label >= 0")
        for key, patient, times in database.rows(
            "SELECT key, nullif(patient, 0), fresh FROM labels WHERE fresh AND label < 0"
        ):
            self._refused_labels[key, patient] = TWO_LABELS
            self._late -= times
        self._execute("DELETE FROM labels WHERE fresh AND label < 0")
        self.tally["duplicates"] += self._late - fresh
        self.tally["kept_out"] += self._execute(
            "DELETE FROM labels WHERE fresh AND (+patient IN forgotten OR +key IN forgotten)"
        )
        self._join_plain_labels()
        for key, patient, label, number, times in database.rows(
            "SELECT key, patient, label, import, fresh FROM labels"
            " WHERE EXISTS (SELECT 1 FROM seen WHERE key = labels.key AND NOT undone)"
            " OR EXISTS (SELECT 1 FROM seen WHERE id = labels.key AND NOT undone) ORDER BY patient = 0"
        ):
            row = Row(key, patient or None, label, number=number)
            outcome = self._merger.place_label(row, early=not times)
            if outcome is not None:
                database.execute("DELETE FROM labels WHERE key = ? AND patient = ?", (key, patient))
                if outcome not in REFUSALS:
                    self.tally[outcome] += 1
                elif times:
                    self._refused_labels[key, row.patient] = outcome
                    self.tally["duplicates"] -= times - 1
                else:
                    database.count(labels_expired=1)
        self.tally["labels_waiting"] += self._execute("UPDATE labels SET fresh = 0 WHERE fresh")

    def _join_plain_labels(self) -> None:
        """Those whose id has one record, and nothing against it."""
        plain = (
            "seen.key = labels.key AND NOT undone AND NOT disputed AND labels.patient IN (0, seen.patient)"
            " AND NOT EXISTS (SELECT 1 FROM seen AS other WHERE other.id = labels.key) AND NOT EXISTS"
            " (SELECT 1 FROM labels AS other WHERE other.key = labels.key AND patient != labels.patient)"
        )
        repeated = (
            f"DELETE FROM labels WHERE EXISTS (SELECT 1 FROM seen WHERE {plain} AND label = labels.label)"
        )
        self.tally["duplicates"] += self._execute(f"{repeated} AND fresh")
        joining = f"labels CROSS JOIN seen WHERE {plain} AND seen.label < 0"
        # As UPDATE FROM, SQLite would go through every label for every waiting record.
        joined = self._execute(
            "UPDATE OR FAIL records SET import = :import, former_label = -1, (label, labelled_by) ="
            f" (SELECT label, import FROM labels WHERE key = records.key)"
            f" WHERE seq IN (SELECT seq FROM {joining})"
        )
        if joined:
            self._execute(
                "UPDATE OR FAIL seen SET lesson = :import, (label, labelled_by) ="
                " (SELECT label, import FROM labels WHERE key = seen.key)"
                f" WHERE key IN (SELECT seen.key FROM {joining})"
            )
        self._execute(repeated)
        self.tally["labels_joined"] += joined


def learnable(records: Records) -> NDArray[np.bool_]:
    """Which have a label, or an id by which one could join."""
    return records.named | (records.labels >= 0)


def seconds_of(records: Records, otherwise: float) -> NDArray[np.float64]:
    if records.times is None:
        return np.full(len(records), otherwise)
    seconds = records.times.astype("datetime64[s]")
    return np.where(np.isnat(seconds), otherwise, seconds.astype(np.float64))
