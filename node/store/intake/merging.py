"""Settles, one at a time, the rows whose id the node already knows.

A row for a known record repeats it, labels it or fills its gaps. Any other is a conflict: it is refused, and
the id is then disputed, which means that a label is no longer taken on the strength of the id alone. Only a
source that holds one row for each record, as a database does, may correct a record's values.

A row's outcome is the name of the receipt's count that it goes under, or else one of the `REFUSALS`.
"""

from typing import NamedTuple

import numpy as np

from wardmesh.node.store import facts
from wardmesh.node.store.database import Database
from wardmesh.node.store.pseudonyms import Pseudonyms
from wardmesh.streams.records import Values, translate
from wardmesh.streams.schema import Schema

WINDOW_AHEAD, WINDOW_PAST = 1, 2
"""What `seen.undone` says of a record that an undo took back."""

_OWN_ID = "give it an id of its own, or undo the import that brought the other"
DIFFERS = f"another row has the same id and different values; {_OWN_ID}"
OTHER_LABEL = f"another row has the same id and a different label; {_OWN_ID}"
BOTH_DIFFER = f"another row has the same id, different values and a different label; {_OWN_ID}"
LEARNED = "it adds values to a record that has been learned; send a record's rows together"
DISPUTED = "rows that differ share its id, so it is unclear whose it is; send the whole record in one row"
SHARED = "several patients' records have its id; send it with its patient"
TWO_LABELS = "its id came with two different labels; send the right one alone"
REFUSALS = {DIFFERS, OTHER_LABEL, BOTH_DIFFER, LEARNED, DISPUTED, SHARED, TWO_LABELS}


class Row(NamedTuple):
    """A late label is one without `seq` or values."""

    key: int
    patient: int | None
    label: int
    seq: int | None = None
    digest: int = 0
    cells: bytes = b""
    number: int | None = None
    """The import that brought a late label, which may have waited since."""


class _Known(NamedTuple):
    """A row of `seen`, with its record."""

    key: int
    seq: int
    patient: int | None
    label: int | None
    digest: int | None
    parts: bytes | None
    schema: int | None
    disputed: int
    undone: int
    learned: int | None
    cells_schema: int | None
    cells: bytes | None
    """None once the record has been deleted."""


class Merger:
    """`params` has the submission's `import` and `schema` numbers, and the seq of its `first` row."""

    def __init__(
        self, database: Database, schema: Schema, pseudonyms: Pseudonyms, params: dict[str, int]
    ) -> None:
        self._database, self._schema, self._pseudonyms, self._params = database, schema, pseudonyms, params
        self._being_learned = frozenset(facts.LEARNING.get(database))
        self._labelled: set[int] = set()

    def place_forgotten(self, row: Row) -> None:
        """Keep a forgotten patient's id known, so that its label can never join another's record."""
        if all(known.patient not in (row.patient, None) for known in self._with_id(row.key)):
            self._enter_apart(row)

    def place_label(self, row: Row, *, early: bool) -> str | None:
        """Its outcome, or None while its record has not come."""
        candidates = self._with_id(row.key)
        if row.patient is not None:
            own = [known for known in candidates if known.patient == row.patient]
            candidates = own or [known for known in candidates if known.patient is None]
        if len(candidates) > 1:
            return SHARED
        if not candidates or candidates[0].undone:
            return None
        if early and candidates[0].label != -1:  # the label that came with the record is the later word
            return OTHER_LABEL
        return self._merge(candidates[0], row)

    def _with_id(self, key: int) -> list[_Known]:
        rows = self._database.rows(
            "SELECT seen.key, seq, seen.patient, seen.label, seen.digest, parts, seen.schema, disputed,"
            " undone, learned, records.schema, cells FROM seen LEFT JOIN records USING (seq)"
            " WHERE seen.key = ?1 OR id = ?1",
            (key,),
        )
        return [_Known(*row) for row in rows]

    def dispute_clashes(self, rows: list[Row]) -> None:
        """With no patient to vouch for them, none of an id's rows are joined if any two clash."""
        if len(rows) > 1 and not self._schema.patient:
            known = [self._values(each) for each in self._with_id(rows[0].key) if each.cells is not None]
            if _clash(*known, *(np.frombuffer(row.cells, "<f4") for row in rows)):
                self._database.execute("UPDATE seen SET disputed = 1 WHERE key = ?", (rows[0].key,))

    def place_row(self, row: Row, *, corrects: bool) -> str | None:
        """Its outcome, or None if it has become a record of its own."""
        database, candidates = self._database, self._with_id(row.key)
        own = [known for known in candidates if known.patient == row.patient]
        if not own and row.patient is None:
            own = (
                candidates
                if len(candidates) == 1
                else [known for known in candidates if self._repeats(known, row)][:1]
            )
        elif not own:
            own = [known for known in candidates if known.undone or known.patient is None]
        if own and own[0].undone:
            self._enter(row, own[0].key, closed=own[0].undone == WINDOW_PAST)
            return None
        if own and corrects and self._is_correction(own[0], row):
            outcome = self._correct(own[0], row)
        else:
            outcome = self._merge(own[0], row) if own else SHARED
        if outcome in REFUSALS:
            if row.patient is not None and not (own and own[0].patient == row.patient):
                self._enter_apart(row)
                return None
            if own and outcome != LEARNED:
                database.execute("UPDATE seen SET disputed = 1 WHERE key = ?", (own[0].key,))
        database.execute("DELETE FROM records WHERE seq = ?", (row.seq,))
        return outcome

    def _enter_apart(self, row: Row) -> None:
        """Make the row a record under a key of its own, since another patient's has its id."""
        [key] = self._pseudonyms.of("pair", [f"{row.key} {row.patient}"])
        while self._database.value("SELECT 1 FROM seen WHERE key = ?", (key,)):
            key += 1
        self._enter(row, key)

    def _enter(self, row: Row, key: int, *, closed: bool = False) -> None:
        """Make the row the record of this key."""
        self._database.execute(
            "UPDATE records SET key = ?, closed = closed OR ? WHERE seq = ?", (key, closed, row.seq)
        )
        self._database.execute(
            "INSERT OR REPLACE INTO seen (key, id, seq, patient, label, digest, schema, import, lesson)"
            " SELECT key, nullif(?, key), seq, patient, ?, nullif(?, 0), schema, import, import"
            " FROM records WHERE seq = ?",
            (row.key, row.label if row.cells else None, row.digest, row.seq),
        )

    def _values(self, known: _Known) -> Values:
        assert known.cells is not None and known.cells_schema is not None
        stored = np.frombuffer(known.cells, "<f4")[None]
        return np.asarray(translate(stored, self._database.schema(known.cells_schema), self._schema)[0])

    def _repeats(self, known: _Known, row: Row) -> bool:
        """Whether the row has the record's values, or those of one of the rows that it was joined from."""
        digests = {known.digest, *np.frombuffer(known.parts or b"", "<i4").tolist()}
        values = np.frombuffer(row.cells, "<f4")
        if row.digest in digests:
            return True
        if known.cells is not None:
            return np.array_equal(self._values(known), values, equal_nan=True)
        if known.schema is None:  # stored in format 1, which kept no digest to compare with
            return True
        as_then = translate(values[None], self._schema, self._database.schema(known.schema))
        return not np.isnan(as_then).all() and self._pseudonyms.digests(as_then)[0] in digests

    def _is_correction(self, known: _Known, row: Row) -> bool:
        earlier = known.seq < self._params["first"] and known.digest is not None
        # The label of a disputed id may be another row's, so it must not meet this row's values.
        certain = (
            earlier and known.patient in (row.patient, None) and (known.label == -1 or not known.disputed)
        )
        return certain and not (np.isnan(np.frombuffer(row.cells, "<f4")).all() or self._repeats(known, row))

    def _correct(self, known: _Known, row: Row) -> str:
        """Give the record the row's values unless it has been learned, and in any case its label."""
        if unlearned := self._unlearned(known):
            given = {**self._params, **row._asdict(), "key": known.key, "seq": known.seq}
            changes = "digest = :digest, schema = :schema, import = :import"
            self._database.execute(f"UPDATE records SET cells = :cells, {changes} WHERE seq = :seq", given)
            self._database.execute(
                f"UPDATE seen SET parts = NULL, lesson = :import, {changes} WHERE key = :key", given
            )
        else:
            self._complete(known, row, None)
        if (outcome := self._merge(known._replace(disputed=0), row._replace(cells=b""))) != "duplicates":
            return outcome
        return "values_corrected" if unlearned else "values_too_late"

    def _unlearned(self, known: _Known) -> bool:
        return known.learned == 0 and known.seq not in self._being_learned

    def _merge(self, known: _Known, row: Row) -> str:
        if self._database.value("SELECT 1 FROM forgotten WHERE patient = ?", (known.patient,)):
            return "kept_out" if row.patient in (None, known.patient) else DIFFERS
        values = np.frombuffer(row.cells, "<f4")
        bare = bool(np.isnan(values).all())
        same = not bare and self._repeats(known, row)
        # Nothing is known of the label of a record that was deleted in format 1.
        relabels = row.label >= 0 and row.label != known.label and not (known.label is None and same)
        corrects = relabels and known.label != -1
        unlearned, adds = self._unlearned(known), False
        if not (bare or same):
            if known.cells is None or _clash(ours := self._values(known), values):
                return BOTH_DIFFER if corrects else DIFFERS
            adds = bool((np.isnan(ours) & ~np.isnan(values)).any())
        if corrects and (
            known.seq >= self._params["first"] or known.seq in self._labelled or not (bare or same)
        ):
            return OTHER_LABEL
        named = bool(self._schema.patient) and row.patient is not None
        if known.disputed and ((corrects and same) or (relabels and not same) or (adds and not named)):
            return OTHER_LABEL if same else DISPUTED
        if adds and not unlearned:
            return LEARNED
        if not (bare or same):
            self._complete(known, row, values if adds else None)
        if unlearned and known.patient is None and row.patient is not None and row.seq is not None:
            self._database.execute(
                "UPDATE records SET patient = ?, releasable = 1 WHERE seq = ?", (row.patient, known.seq)
            )
            self._database.execute("UPDATE seen SET patient = ? WHERE key = ?", (row.patient, known.key))
        if relabels and known.cells is not None:
            self._relabel(known, row, unlearned=unlearned)
        if adds:
            return "rows_joined"
        if corrects:
            return "labels_corrected" if unlearned else "labels_too_late"
        return "labels_joined" if relabels else "duplicates"

    def _complete(self, known: _Known, row: Row, values: Values | None) -> None:
        """Remember the row as a part of the record, and fill the record's gaps from `values`."""
        parts, given = [row.digest], {**self._params, "key": known.key, "seq": known.seq}
        if values is not None:
            whole = np.fmax(self._values(known), values).astype("<f4")
            parts += self._pseudonyms.digests(whole[None]).tolist()
            self._database.execute(
                "UPDATE records SET cells = :cells, schema = :schema, import = :import WHERE seq = :seq",
                {**given, "cells": whole.tobytes()},
            )
            self._database.execute(
                "UPDATE seen SET import = :import, lesson = :import WHERE key = :key", given
            )
        digests = (known.parts or b"") + np.array(parts, "<i4").tobytes()
        self._database.execute("UPDATE seen SET parts = ? WHERE key = ?", (digests, known.key))

    def _relabel(self, known: _Known, row: Row, *, unlearned: bool) -> None:
        """A record is learned with the import that last changed it before it was."""
        given = {**self._params, "key": known.key, "seq": known.seq, "label": row.label, "moves": unlearned}
        given["by"] = row.number or given["import"]
        self._labelled.add(known.seq)
        self._database.execute(
            "UPDATE records SET former_label = CASE WHEN labelled_by = :by THEN former_label ELSE label END,"
            " label = :label, labelled_by = :by, import = CASE WHEN :moves THEN :import ELSE import END"
            " WHERE seq = :seq",
            given,
        )
        self._database.execute(
            "UPDATE seen SET label = :label, labelled_by = :by,"
            " lesson = CASE WHEN :moves THEN :import ELSE lesson END WHERE key = :key",
            given,
        )


def _clash(*rows: Values) -> bool:
    """Whether two of the rows give one column different values."""
    return bool((np.fmin.reduce(rows) < np.fmax.reduce(rows)).any())
