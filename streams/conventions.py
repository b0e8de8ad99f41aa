"""Settles cells that read two ways: by the schema's keys, or else by the rest of their column."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams import columns
from wardmesh.streams.cells import AMBIGUOUS, EITHER_MARK, Measurement, spelling
from wardmesh.streams.columns import Cells
from wardmesh.streams.moments import AMBIGUOUS_TIME, dates_shown
from wardmesh.streams.rules import Rules
from wardmesh.streams.tables import Table

DECIMAL_REMEDY = 'a number that reads two ways, as 1,234 does; set decimal = "," or "." in the schema'
DATES_REMEDY = (
    'a date that reads two ways, as 01/02/2024 does; set dates = "day-first" or "month-first" in the schema, '
    'or "spreadsheet" or "seconds" if it is a plain number'
)

_Witness = Callable[[object], str | None]


class Conventions:
    """The first doubtful cell costs a pass over the whole table, so that all chunks are read alike.

    Without a table, as on a feed, no row has a say in how another is read.
    """

    def __init__(self, rules: Rules, places: Mapping[str, int], table: Table | None) -> None:
        self._rules, self._places, self._table = rules, places, table
        self._decimals: dict[str, str | None] = {}
        self._dates: dict[str, str | None] = {}

    def numbers(self, name: str, reader: Measurement, cells: Cells) -> NDArray[np.float32]:
        """What stays in doubt is marked `AMBIGUOUS`."""
        points_group = bool(self._table and self._table.points_group and reader.reaches_thousands)
        values = columns.numbers(
            cells, reader, self._decimals.get(name, self._rules.schema.decimal), points_group
        )
        if not self._table or name in self._decimals or AMBIGUOUS not in values:
            return values
        # Semicolons stand where commas are decimal marks.
        commas = self._table.separator == ";" or any("," in shown for shown in self._marks_shown.values())
        self._decimals[name] = _decimal(self._marks_shown[name], commas, reader)
        return self.numbers(name, reader, cells)

    def moments(self, name: str, cells: Cells) -> NDArray[np.int64]:
        """What stays in doubt is marked `AMBIGUOUS_TIME`."""
        schema = self._rules.schema
        micros = columns.moments(cells, self._rules.blanks, self._dates.get(name, schema.dates))
        if not self._table or schema.dates or name in self._dates or AMBIGUOUS_TIME not in micros:
            return micros
        witness = {name: lambda cell: None if spelling(cell) in self._rules.blanks else dates_shown(cell)}
        shown = self._survey(witness, columns.distinct)[name]
        # Numbers of which some cannot be a spreadsheet's days all count seconds.
        shown = shown - {"spreadsheet"} if len(shown) > 1 else shown
        self._dates[name] = shown.pop() if len(shown) == 1 else None
        return self.moments(name, cells)

    @cached_property
    def _marks_shown(self) -> dict[str, set[str]]:
        witnesses = {
            name: reader.decimal_shown
            for name, reader in self._rules.readers.items()
            if isinstance(reader, Measurement) and name in self._places
        }
        return self._survey(witnesses, columns.marked)

    def _survey(
        self, witnesses: Mapping[str, _Witness], telling: Callable[[Cells], list[object]]
    ) -> dict[str, set[str]]:
        assert self._table
        shown: dict[str, set[str]] = {name: set() for name in witnesses}
        for block in self._table.blocks([self._places[name] for name in witnesses]):
            for name, witness in witnesses.items():
                shown[name].update(filter(None, map(witness, telling(block.cells[self._places[name]]))))
        return shown


def _decimal(shown: set[str], commas: bool, reader: Measurement) -> str | None:
    """`commas` says that the table has decimal commas, if perhaps not in this column."""
    if proven := shown - {EITHER_MARK}:
        return min(proven) if len(proven) == 1 else None
    if commas:
        return None if reader.reaches_thousands else ","
    return None if shown else "."
