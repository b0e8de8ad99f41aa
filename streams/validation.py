"""The one way from raw cells to records, whether they came in a file, a message or a DataFrame."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams import columns
from wardmesh.streams.cells import AMBIGUOUS, UNKNOWN, Measurement
from wardmesh.streams.checked import Checked, Purpose, Quality, Refusal
from wardmesh.streams.columns import Cells
from wardmesh.streams.errors import InputError
from wardmesh.streams.moments import AMBIGUOUS_TIME, NO_TIME, UNKNOWN_TIME, dates_shown
from wardmesh.streams.records import UNLABELLED, Records
from wardmesh.streams.rules import Rules, rules_for
from wardmesh.streams.schema import Schema
from wardmesh.streams.tables import Block, Table, locate
from wardmesh.streams.units import Held, UnitWatch

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["Checked", "Held", "Purpose", "Quality", "Refusal", "check_frame", "check_rows", "check_table"]

_Mask = NDArray[np.bool_]
_DECIMAL_REMEDY = 'a number that reads two ways, as 1,234 does; set decimal = "," or "." in the schema'
_DATES_REMEDY = (
    'a date that reads two ways, as 01/02/2024 does; set dates = "day-first" or "month-first" in the schema, '
    'or "spreadsheet" or "seconds" if it is a plain number'
)


def check_rows(
    rows: Sequence[Mapping[str, object]],
    schema: Schema,
    *,
    absent: frozenset[str] = frozenset(),
    purpose: Purpose,
) -> Checked:
    """Check rows as JSON gives them. Each is read on its own, and a field left out is missing."""
    rules = rules_for(schema)
    places = {name: place for name, place in rules.places.items() if name not in absent}
    return _Reading(rules, places, purpose, "records").check(rules.keyed.block(enumerate(rows, 1)))


def check_frame(
    frame: "DataFrame",
    schema: Schema,
    *,
    absent: frozenset[str] = frozenset(),
    purpose: Purpose,
    extra: Sequence[str] = (),
) -> Checked:
    """Check a DataFrame as one would a file."""
    from wardmesh.streams.formats.frames import frame_table

    return Checked.concat(list(check_table(frame_table(frame), schema, absent, purpose, extra)))


def check_table(
    table: Table, schema: Schema, absent: frozenset[str], purpose: Purpose, extra: Sequence[str]
) -> Iterator[Checked]:
    """At least one chunk. A fault of the whole table is raised before the last chunk is given."""
    rules = rules_for(schema)
    places = rules.bind(table, absent, purpose)
    extra_places = locate(extra, table)
    if lacking := [name for name in extra if name not in extra_places]:
        raise InputError(f"{table.source}: there is no column {lacking[0]!r}; check its spelling")
    reading = _Reading(rules, places, purpose, table.source, table, extra_places)
    wanted = sorted({*places.values(), *extra_places.values()})
    waiting = None
    for block in table.blocks(wanted):
        checked = reading.check(block)
        if waiting is not None:
            yield waiting
        waiting = checked
    reading.watch.conclude(table.source)
    waiting = waiting or reading.check(Block({place: [] for place in wanted}, np.empty(0, np.int64)))
    yield replace(waiting, progress=1.0)


class _Reading:
    """One pass over one source. Without a `table`, no row has a say in how another is read."""

    def __init__(
        self,
        rules: Rules,
        places: Mapping[str, int],
        purpose: Purpose,
        source: str,
        table: Table | None = None,
        extra: Mapping[str, int] | None = None,
    ) -> None:
        self._rules, self._schema, self._places, self._learning = (
            rules,
            rules.schema,
            places,
            purpose == "learn",
        )
        self._source, self._table, self._extra = source, table, extra or {}
        self._points_group = table is not None and table.separator not in ("", ",")
        self._featureless = not any(name in places for name in self._schema.columns)

    @cached_property
    def watch(self) -> UnitWatch:
        return UnitWatch(self._schema)

    def check(self, block: Block) -> Checked:
        if block.broken and not self._learning:
            first = block.broken[0]
            raise InputError(f"{self._source}: row {first.row}: {first.reason}; mend or remove that row")
        cells = {name: block.cells[place] for name, place in self._places.items()}
        faults: dict[str, _Mask] = {}
        raw = self._features(cells, block, faults)
        records = self._records(raw, cells, faults)
        extra = {
            name: columns.each(block.cells[place], _trimmed, object) for name, place in self._extra.items()
        }
        late, refused = Records.empty(self._schema), block.broken
        if self._learning:
            kept, late_rows, bad = self._sort(records, block, faults)
            if late_rows.any():
                late = records[late_rows]
            if bad.any():
                refused = sorted([*refused, *_refusals(block, cells, faults, bad)], key=lambda one: one.row)
            if not kept.all():
                records, extra = records[kept], {name: column[kept] for name, column in extra.items()}
        quality, doubtful = self._rules.clean(records.values, self.watch if self._table else None)
        return Checked(records, late, refused, quality, doubtful, extra, block.progress)

    def _features(
        self, cells: Mapping[str, Cells], block: Block, faults: dict[str, _Mask]
    ) -> NDArray[np.float32]:
        """The values, still with their marks and not yet held to their ranges."""
        readers, decimal = self._rules.readers, self._schema.decimal
        if self._table is None and len(block.rows) == 1:  # A live prediction has no time for numpy calls.
            row = [self._rules.read(name, cells[name][0]) if name in cells else np.nan for name in readers]
            if AMBIGUOUS not in row:
                return np.array([row], np.float32)
        raw = np.full((len(readers), len(block.rows)), np.nan, np.float32)
        for place, (name, reader) in enumerate(readers.items()):
            if name not in cells:
                continue
            if not isinstance(reader, Measurement):
                raw[place] = columns.each(cells[name], reader, np.float32)
                continue
            raw[place] = columns.numbers(cells[name], reader, decimal, self._points_group)
            if (unsettled := raw[place] == AMBIGUOUS).any():
                if self._table:
                    shown = self._decimal(name, block.rows[unsettled][0], cells[name])
                    raw[place] = columns.numbers(cells[name], reader, shown, self._points_group)
                else:
                    faults[f"{name!r} holds {_DECIMAL_REMEDY}"] = unsettled
        return np.ascontiguousarray(raw.T)

    def _records(
        self, raw: NDArray[np.float32], cells: Mapping[str, Cells], faults: dict[str, _Mask]
    ) -> Records:
        schema = self._schema
        labels = np.full(len(raw), UNLABELLED, np.int64)
        if schema.label in cells:
            codes = columns.each(cells[schema.label], self._rules.label, np.float32)
            np.copyto(labels, codes, "unsafe", np.isfinite(codes))
            faults[self._rules.unknown_label] = codes == UNKNOWN
        ids, patients = (self._identifiers(name, cells, faults) for name in (schema.id, schema.patient))
        times, label_times = (self._moments(name, cells, faults) for name in (schema.time, schema.label_time))
        return Records(raw, labels, ids, patients, times, label_times)

    def _identifiers(self, name: str | None, cells: Mapping[str, Cells], faults: dict[str, _Mask]) -> Any:
        if name not in cells:
            return None
        texts = columns.identifiers(cells[name])
        reason = f"{name!r} is no identifier, or is a long number that has lost digits; export it as text"
        faults[reason] = lost = np.equal(texts, np.array(None))
        texts[lost] = ""
        return texts

    def _moments(self, name: str | None, cells: Mapping[str, Cells], faults: dict[str, _Mask]) -> Any:
        if name not in cells:
            return None
        micros = columns.moments(cells[name], self._rules.blanks, self._schema.dates)
        if self._table and (micros == AMBIGUOUS_TIME).any():
            shown = self._shown[name]
            # Numbers of which some cannot be a spreadsheet's days all count seconds.
            shown = shown - {"spreadsheet"} if len(shown) > 1 else shown
            if len(shown) == 1:
                micros = columns.moments(cells[name], self._rules.blanks, min(shown))
            if self._learning and (micros == AMBIGUOUS_TIME).any():
                raise InputError(f"{self._source}: column {name!r} holds {_DATES_REMEDY}")
        faults[f"{name!r} holds {_DATES_REMEDY}"] = micros == AMBIGUOUS_TIME
        faults[f"{name!r} is not a date; write it as 2024-01-31 14:30"] = micros == UNKNOWN_TIME
        return np.where(micros <= AMBIGUOUS_TIME, NO_TIME, micros).view("datetime64[us]")

    def _decimal(self, name: str, row: int, cells: Cells) -> str:
        shown = self._shown[name]
        if len(shown) == 1:
            return min(shown)
        # Semicolons stand where commas are decimal marks. Elsewhere only a comma raises a doubt.
        assert self._table
        commas = any("," in str(cell) for cell in columns.distinct(cells))
        if not shown and not commas and self._table.separator != ";":
            return "."
        raise InputError(f"{self._source}: row {row}: column {name!r} holds {_DECIMAL_REMEDY}")

    @cached_property
    def _shown(self) -> dict[str, set[str]]:
        """What each column's unambiguous cells say of its spelling. It takes a pass over the whole table."""
        assert self._table
        witnesses: dict[str | None, Callable[[object], str | None]] = {
            name: reader.decimal_shown
            for name, reader in self._rules.readers.items()
            if isinstance(reader, Measurement)
        } | dict.fromkeys((self._schema.time, self._schema.label_time), dates_shown)
        shown: dict[str, set[str]] = {name: set() for name in self._places if name in witnesses}
        for block in self._table.blocks([self._places[name] for name in shown]):
            for name, seen in shown.items():
                cells = columns.distinct(block.cells[self._places[name]])
                seen.update(filter(None, map(witnesses[name], cells)))
        return shown

    def _sort(self, records: Records, block: Block, faults: dict[str, _Mask]) -> tuple[_Mask, _Mask, _Mask]:
        """Which rows are records, which are late labels, and which are refused. Empty rows are none."""
        count, labelled = len(records), records.labels != UNLABELLED
        named = np.zeros(count, bool) if records.ids is None else records.ids != ""
        bare = np.full(count, self._featureless) if block.featureless is None else block.featureless
        # In a table of late labels, a row with no label says only that the outcome is still unknown.
        idle = np.zeros(count, bool) if block.featureless is not None else ~labelled
        faults["it has none of the schema's columns, and is not an id with a label"] = bare & ~named & ~idle
        bad = np.logical_or.reduce(list(faults.values()))
        empty = ~labelled & ~named
        empty[empty] = np.isnan(records.values[empty]).all(axis=1)
        return ~(bad | bare | empty), bare & labelled & ~bad, bad


def _refusals(
    block: Block, cells: Mapping[str, Cells], faults: Mapping[str, _Mask], bad: _Mask
) -> list[Refusal]:
    reasons = list(faults)
    firsts = np.argmax([rows[bad] for rows in faults.values()], axis=0)
    raw = zip(*(columns.pick(column, bad) for column in cells.values()), strict=True)
    return [
        Refusal(int(row), reasons[first], dict(zip(cells, values, strict=True)))
        for row, first, values in zip(block.rows[bad], firsts, raw, strict=True)
    ]


def _trimmed(cell: object) -> str:
    whole = isinstance(cell, float) and cell.is_integer()
    return "" if cell is None or cell != cell else str(cell).strip().removesuffix(".0" if whole else "")
