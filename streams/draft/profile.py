"""What each column of a file holds, in bounded memory."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa

from wardmesh.streams.mapping.units import unit_named
from wardmesh.streams.parsing import columns
from wardmesh.streams.parsing.cells import (
    LARGEST,
    Blanks,
    Labelled,
    NumberReader,
    ValueLabels,
    as_written,
    canonical,
    parse_number,
    spelling,
)
from wardmesh.streams.parsing.columns import Cells
from wardmesh.streams.parsing.compiled import suggest_decimal
from wardmesh.streams.parsing.tables import RawTable
from wardmesh.streams.parsing.times import NO_TIME, UNKNOWN_TIME, read_time
from wardmesh.streams.schema import Number

MISSING = ("?", "??")
BLANKS = Blanks(MISSING)
MISSING_CODES = (-9999, -999, -99, -9, -8, -7, -1, 99, 888, 998, 999, 9999, 99999)
"""Numbers that often stand for "not measured"."""

_MOST_COUNTED = 1_000
"""Of a column with more values than this, only the first rows are counted."""
_FIRST_TEXTS, _FIRST_NUMBERS = 5_000, 200
_GLANCE = 50
_WITH_UNIT = re.compile(r"[<>=≤≥ ]*-?[\d.,]*\d ?([^\d\s.,+-].{0,15})")


@dataclass(eq=False)
class Profile:
    name: str
    title: str | None = None
    """What a statistics package's file calls the column."""
    counts: Counter[str] = field(default_factory=Counter)
    blanks: Counter[str] = field(default_factory=Counter)
    """The spellings of "missing", other than an empty cell."""
    many: bool = False
    """Whether `counts` has only the first rows."""
    unique: bool = True
    labels: ValueLabels | None = None
    unit: str | None = None
    """What follows the numbers, or stands in a row of units."""
    marks: set[str] = field(default_factory=set)
    """The decimal marks that its cells show."""
    given: int = 0
    numeric: int = 0
    codes: Counter[int] = field(default_factory=Counter)
    """How often each of `MISSING_CODES` occurs. The rest describes the other numbers."""
    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    medians: list[float] = field(default_factory=list)
    """Of each block's numbers other than zero."""
    names_patients: bool = False

    @property
    def reader(self) -> NumberReader:
        return NumberReader(Number(range=(-LARGEST, LARGEST), unit=self.unit or "%"), BLANKS)

    def count(self, cells: Cells) -> None:
        plain = _plain_numbers(cells)
        if not self.many or self.unique:
            self._count(cells, plain)
        if not plain and self.unit is None:
            self.unit = self._trailing_unit()
        if not plain or columns.matching(cells, r"\.\d{3}$").any():
            self.marks.update(filter(None, map(self.reader.decimal_shown, columns.marked(cells))))
        elif columns.holds(cells, b"."):
            self.marks.add(".")

    def _count(self, cells: Cells, plain: bool) -> None:
        if isinstance(cells, list):
            self.labels = self.labels or next(
                (c.labels for c in cells[:_FIRST_TEXTS] if type(c) is Labelled), None
            )
            seen: Iterable[tuple[object, int]] = Counter(map(as_written, cells)).items()
        else:
            values, places = columns.factorize(cells)
            if len(values) > _MOST_COUNTED:
                self.unique &= len(values) >= len(cells) - cells.null_count
                values, places = columns.factorize(cells[: _FIRST_NUMBERS if plain else _FIRST_TEXTS])
                self.many = True
            seen = zip(
                values.to_pylist(),
                np.bincount(places + 1, minlength=len(values) + 1)[1:].tolist(),
                strict=True,
            )
        for cell, count in seen if len(self.counts) <= _MOST_COUNTED else ():
            if text := as_written(cell):
                (self.blanks if _is_blank(text) else self.counts)[text] += count
        self.many |= len(self.counts) > _MOST_COUNTED
        self.unique &= len(self.counts) == self.counts.total()

    def _trailing_unit(self) -> str | None:
        first = list(islice(self.counts, _GLANCE))
        units = Counter(found[1] for text in first if (found := _WITH_UNIT.fullmatch(text)))
        # 3A and 2F are wards or stages.
        named = (
            unit for unit, _ in units.most_common(1) if unit_named(unit) and not re.fullmatch("[A-Z]", unit)
        )
        return next(named, None)

    def measure(self, cells: Cells, decimal: str, point_may_group: bool) -> None:
        values = columns.numbers(cells, self.reader, decimal, point_may_group)
        finite = values[np.abs(values) < 1e30]
        self.given += int(np.count_nonzero(~np.isnan(values)))
        self.numeric += len(finite)
        coded = np.isin(finite, MISSING_CODES)
        self.codes.update(finite[coded].astype(int).tolist())
        rest = finite[~coded]
        self.low = min(self.low, float(rest.min(initial=np.inf)))
        self.high = max(self.high, float(rest.max(initial=-np.inf)))
        self.whole &= bool((rest == np.round(rest)).all())
        if rest.any():
            self.medians.append(float(np.median(rest[rest != 0])))

    @cached_property
    def values(self) -> Counter[str]:
        """The counts, under one spelling of each value."""
        spellings: dict[str, str] = {}
        totals: Counter[str] = Counter()
        for text, count in self.counts.most_common():
            key = spelling(text) if self.padded else canonical(spelling(text))
            totals[spellings.setdefault(key, key if is_number(text) else text)] += count
        return totals

    @cached_property
    def padded(self) -> bool:
        """Whether whole numbers have leading zeros, which no count or measurement has."""
        return any(text[0] == "0" and text[1:].isdecimal() for text in self.counts)

    @property
    def variety(self) -> float:
        return len(self.counts) / self.counts.total() if self.counts else math.inf

    @cached_property
    def dated(self) -> bool:
        sample = [text for text in islice(self.counts, _GLANCE) if not is_number(text)]
        dates = sum(read_time(text, BLANKS) not in (NO_TIME, UNKNOWN_TIME) for text in sample)
        return dates > min(len(self.counts), _GLANCE) / 2

    def mostly(self, pattern: str) -> bool:
        matched = sum(count for text, count in self.counts.items() if re.fullmatch(pattern, text))
        return matched > self.counts.total() / 2


def profile_table(table: RawTable, names: list[str]) -> tuple[dict[int, Profile], str | None]:
    """Each named column by its place, and the decimal mark that the file shows."""
    profiles = {
        place: Profile(name) for place, name in enumerate(names) if name and place not in table.nested
    }
    places, skip = list(profiles), 0
    for number, block in enumerate(table.blocks(places)):
        if number == 0 and len(block.rows):
            skip = _take_units(
                profiles, {place: columns.distinct(block.cells[place][:1]) for place in places}
            )
        for place, profile in profiles.items():
            profile.count(block.cells[place][skip * (number == 0) :])
    decimal = suggest_decimal({place: profile.marks for place, profile in profiles.items()}, table)
    for number, block in enumerate(table.blocks(places)):
        for place, profile in profiles.items():
            profile.measure(block.cells[place][skip * (number == 0) :], decimal or ".", table.localized)
    return profiles, decimal


def _take_units(profiles: dict[int, Profile], first_row: dict[int, list[object]]) -> bool:
    """Whether the first row is one of units. It has no number, and a unit that is no mere letter."""
    texts = {place: text for place, cells in first_row.items() for text in map(as_written, cells) if text}
    if any(map(is_number, texts.values())):
        return False
    units = {place: unit for place, text in texts.items() if (unit := unit_named(text))}
    if len(units) < len(texts) / 2 or not any(len(unit) > 1 or unit == "%" for unit in units.values()):
        return False
    for place, unit in units.items():
        profiles[place].unit = unit.strip("()[]")
    return True


def _plain_numbers(cells: Cells) -> bool:
    """Whether these are texts that Arrow reads as numbers, which spares looking at each."""
    with suppress(pa.ArrowInvalid):
        if not isinstance(cells, list) and columns.is_text(cells):
            cells[:_GLANCE].cast(pa.float64())  # Arrow is slow to fail on many cells.
            cells.cast(pa.float64())
            return True
    return False


def _is_blank(text: str) -> bool:
    return not text[-1:].isdigit() and spelling(text) in BLANKS


def is_number(text: str) -> bool:
    return text.replace(".", "", 1).isdecimal() or math.isfinite(parse_number(spelling(text), "."))
