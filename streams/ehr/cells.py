"""A value in a message to a cell of the schema. Codes and free text become flags here, and go no further."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import numpy as np

from wardmesh.streams.ehr.events import Cell
from wardmesh.streams.mapping.document import ColumnMapping
from wardmesh.streams.mapping.events import EventColumn
from wardmesh.streams.mapping.units import Conversion, conversion
from wardmesh.streams.parsing.cells import OTHER_NAME, Blanks, NumberReader, reader_for, spelling
from wardmesh.streams.parsing.codes import CodeReader
from wardmesh.streams.parsing.columns import from_texts
from wardmesh.streams.parsing.mapped import Recoding, as_recorded
from wardmesh.streams.parsing.terms import Terms
from wardmesh.streams.records import OTHER
from wardmesh.streams.schema import Category, Codes, Column, Number, Schema, Text, Written

UNREADABLE = "unreadable"
"""Stands for a value that the schema will count as unknown."""
LONGEST_TEXT = 10_000

Coding = tuple[str, str]
"""A system and a code."""

_SNOMED = re.compile(r"snomed|^s[cn][tm]|2\.16\.840\.1\.113883\.6\.96", re.IGNORECASE)
_ICD = re.compile(r"(?:^i|icd-?)(9|10)", re.IGNORECASE)


class CellReader:
    """`shown` is the text that goes with a coded `value`. It is read if the code says nothing."""

    def __init__(self, column: Written, entry: EventColumn, schema: Schema) -> None:
        self._column, self._entry, self._decimal = column, entry, schema.decimal
        self._blanks = Blanks([*schema.missing, *entry.missing])
        values: dict[str, object] = {raw: value or None for raw, value in entry.values.items()}
        self._recode = Recoding(values | dict.fromkeys(entry.missing)) if values or entry.missing else None
        self._in_unit = lru_cache(64)(self._number_reader)
        if isinstance(column, Text):
            self._terms = Terms(column.terms.values())
        elif isinstance(column, Codes):
            self.groups = CodeGroups(column)
        else:
            self._choice = reader_for(column, self._blanks)
        self.read = lru_cache(1 << 12)(self._read)

    def _read(self, value: object, unit: str = "", shown: str = "") -> Cell:
        column = self._column
        if isinstance(column, Text):
            text = (shown or str(value))[:LONGEST_TEXT]
            if spelling(text) in self._blanks:
                return None
            found = self._terms(text)
            return [name for place, name in enumerate(column.terms) if found >> place & 1]
        if isinstance(column, Codes):
            return self.groups([("", str(value))])
        cell = self._plain(column, value, unit)
        if shown and (cell == UNREADABLE or value == ""):
            return self._plain(column, shown, unit)
        return cell

    def _plain(self, column: Column, value: object, unit: str) -> Cell:
        if part := self._entry.part:
            value = [*str(value).split("/"), *[None] * part][part - 1]
        value = self._recode(value) if self._recode else value
        if isinstance(column, Number):
            return self._number(value, unit)
        place = self._choice(value)
        if not math.isfinite(place):
            return None if math.isnan(place) else UNREADABLE
        if isinstance(column, Category):
            return OTHER_NAME if place == OTHER else column.values[int(place)]
        return bool(place)

    def _number(self, value: object, unit: str) -> Cell:
        reader, converting = self._in_unit(unit)
        number = reader(value, self._decimal)
        if math.isnan(number):
            return None
        if math.isinf(number) or converting is None:
            return UNREADABLE
        if converting == Conversion():
            return number
        return float(f"{number * converting.factor + converting.offset:.6g}")

    def _number_reader(self, unit: str) -> tuple[NumberReader, Conversion | None]:
        """The conversion is None for a unit that cannot become the schema's."""
        column, entry = self._column, self._entry
        assert isinstance(column, Number)
        if unit and column.unit and conversion(unit, column.unit):
            own = ColumnMapping(unit=unit)
        elif unit and entry.unit and (step := conversion(unit, entry.unit)):
            own = ColumnMapping(factor=step.factor * (entry.factor or 1))
        elif unit and (entry.unit or (column.unit and not entry.factor)):
            return NumberReader(column, self._blanks), None
        else:
            own = ColumnMapping(unit=entry.unit if column.unit else None, factor=entry.factor)
        with suppress(ValueError):
            return NumberReader(as_recorded(column, own), self._blanks), own.conversion_to(column.unit)
        return NumberReader(column, self._blanks), None


class CodeGroups:
    """Which groups some codes are in."""

    def __init__(self, column: Codes) -> None:
        self._column, self._readers = column, dict[int | None, CodeReader]()
        self._of = lru_cache(1 << 16)(self._look_up)

    def __call__(self, codings: Iterable[Coding]) -> list[str]:
        return sorted({name for system, code in codings for name in self._of(system, code[:100])})

    def _look_up(self, system: str, code: str) -> list[str]:
        groups = self._column.flags
        # SNOMED's numbers have no hierarchy in their digits, and many start as an ICD-9 code does.
        if _SNOMED.search(system):
            return [name for name, patterns in groups.items() if code in patterns]
        version = int(icd[1]) if (icd := _ICD.search(system)) else None
        if version not in self._readers:
            self._readers[version] = CodeReader(self._column, Blanks(()), version)
        flags = np.empty((1, len(groups)), np.float32)
        self._readers[version](from_texts([code]), flags)
        return [name for name, flag in zip(groups, flags[0], strict=True) if flag == 1]
