"""Notices a column that is in another unit or coding than the schema's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams.errors import InputError
from wardmesh.streams.schema import Category, Column, Number, Schema

_FEWEST = 5
_FEWEST_IF_ALL = 3
_FEWEST_OTHERS = 50
_LEAST_SHARE_OF_ROWS = 0.05


class Held(InputError):
    """A file that a person must look at: one column is mostly out of range or unreadable."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


class UnitWatch:
    """Counts over a whole table, so that the verdict does not depend on how it is cut into chunks."""

    def __init__(self, schema: Schema) -> None:
        self._columns = schema.columns
        self._rows = 0
        self._counts = np.zeros((3, len(schema.columns)), np.int64)

    def add(self, rows: int, blank: NDArray[Any], outside: NDArray[Any], unknown: NDArray[Any]) -> None:
        """A zero out of range counts as blank: it stands for "not measured", and no unit explains it."""
        self._rows += rows
        self._counts += (blank, outside, unknown)

    def conclude(self, source: str) -> None:
        for (name, column), (blank, outside, unknown) in zip(
            self._columns.items(), self._counts.T.tolist(), strict=True
        ):
            given, bad = self._rows - blank, outside + unknown
            if self._suspect(column, given, bad):
                fault = _fault(column, outside >= unknown)
                raise Held(f"{source}: column {name!r}: {bad:,} of {given:,} values are {fault}", name)

    def _suspect(self, column: Column, given: int, bad: int) -> bool:
        if bad < _LEAST_SHARE_OF_ROWS * self._rows:  # A few slips in a column that is seldom filled.
            return False
        if isinstance(column, Category):  # "Other" is a fair value, and may well be the commonest.
            return bad == given >= _FEWEST_OTHERS
        return (bad >= _FEWEST and bad > given / 2) or bad == self._rows >= _FEWEST_IF_ALL


def _fault(column: Column, out_of_range: bool) -> str:
    if isinstance(column, Category):
        return "not among the schema's values; recode the column, or add its values to the schema"
    if not isinstance(column, Number):
        return "not 1/0, yes/no or true/false; recode the column"
    if not out_of_range:
        return (
            "not numbers; correct them, or give the schema the `unit` that follows them, "
            'or list a spelling of "missing" under `missing`'
        )
    unit = f" {column.unit}" if column.unit else ""
    return (
        f"outside the range {column.range[0]:g} to {column.range[1]:g}{unit}; convert the column if it is in "
        'another unit, or list a code for "not measured" under `missing` in the schema'
    )
