"""What one cell means, whichever format it came in.

A feature's cell becomes a float: its value, NaN where it is missing, or one of the two marks below.
"""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from wardmesh.streams.schema import Category, Column, Number, fold

UNKNOWN = math.inf
AMBIGUOUS = -math.inf
LARGEST = 3e38
"""Numbers are clipped to this, so that none overflows float32 into a mark."""

BLANKS = ("", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "<na>", "#n/a", "\\n", "-", "–", "—", ".")
FLAGS = dict.fromkeys(("1", "yes", "y", "true", "t"), 1) | dict.fromkeys(("0", "no", "n", "false", "f"), 0)

_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060]")
_WRAPPED = re.compile(r"""=?"(.*)"|'(.*?)'?""")
_PLAIN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,3})?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([., '’])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_WHOLE = re.compile(r"0*(\d+)(?:[.,]0+)?")
_EXPONENT = re.compile(r"\d[.,](\d+)e\+(\d\d)")
_LONGEST_NUMBER = 64


def spelling(cell: object) -> str:
    """A cell as folded text, without the quotes that keep a spreadsheet from reading it."""
    if cell is None:
        return ""
    text = str(cell)
    text = fold(text if text.isascii() else _INVISIBLE.sub("", text).replace("−", "-"))
    wrapped = _WRAPPED.fullmatch(text) if text.startswith(("'", '"', "=")) else None
    return (wrapped[1] or wrapped[2] or "").strip() if wrapped else text


def parse_number(text: str, decimal: str | None) -> float:
    """Read folded text. `decimal` is the decimal mark, which only the likes of 1,234 need."""
    if len(text) > _LONGEST_NUMBER:
        return UNKNOWN
    either = _EITHER.fullmatch(text)
    if either and decimal is None:
        return AMBIGUOUS
    grouped = _GROUPED.fullmatch(text)
    if grouped and not (either and either[1] == decimal):
        text = text.replace(grouped[1], "")
    if not _PLAIN.fullmatch(text):
        return UNKNOWN
    return max(-LARGEST, min(float(text.replace(",", ".")), LARGEST))


def canonical(text: str) -> str:
    """One spelling for 1, 01, 1.0, 1,0 and true, all of which some format makes of a 1."""
    if len(text) <= _LONGEST_NUMBER and _PLAIN.fullmatch(text):
        return format((Decimal(text.replace(",", ".")) + 0).normalize(), "f")
    return {"true": "1", "false": "0"}.get(text, text)


class Blanks:
    """The spellings of "missing"."""

    def __init__(self, more: Iterable[str]) -> None:
        self.texts = frozenset((*BLANKS, *map(spelling, more)))
        self.numbers = frozenset(filter(math.isfinite, (parse_number(text, ".") for text in self.texts)))

    def __contains__(self, text: str) -> bool:
        return text in self.texts or (bool(self.numbers) and parse_number(text, ".") in self.numbers)


class Choice:
    """Reads a category, a flag or a label."""

    def __init__(self, codes: Mapping[str, int], blanks: Blanks) -> None:
        exact = {spelling(text): float(code) for text, code in codes.items()}
        self._loose = {canonical(text): code for text, code in reversed(exact.items())}
        # A listed value wins over a spelling of "missing": "none" and "-" are common categories.
        self._exact = exact
        self._blanks = blanks

    def __call__(self, cell: object) -> float:
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return math.nan
        text = spelling(cell)
        if text in self._exact:
            return self._exact[text]
        return math.nan if text in self._blanks else self._loose.get(canonical(text), UNKNOWN)


class Measurement:
    """Reads a number."""

    def __init__(self, column: Number, blanks: Blanks) -> None:
        self.blanks = blanks
        self._unit = fold(column.unit or "")
        self._low, self._high = column.range

    def __call__(self, cell: object, decimal: str | None = None, points_group: bool = False) -> float:
        """`points_group` says that the cell comes from a kind of file in which 1.234 may be 1234."""
        if isinstance(cell, int | float):
            if cell != cell or cell in self.blanks.numbers:
                return math.nan
            return float(max(-LARGEST, min(cell, LARGEST)))
        text = spelling(cell)
        if text in self.blanks:
            return math.nan
        text = self._bare(text)
        if not points_group and "," not in text:
            decimal = "."
        value = parse_number(text, decimal)
        if value == AMBIGUOUS and not self._low <= int(re.sub("[.,]", "", text)) <= self._high:
            return parse_number(text, ".") if "." in text else value
        return value

    def decimal_shown(self, cell: object) -> str | None:
        """The decimal mark that this cell proves its column to have."""
        text = self._bare(spelling(cell))
        marks = re.findall("[.,]", text)
        if not (isinstance(cell, str) and marks and math.isfinite(parse_number(text, None))):
            return None
        return str(marks[-1]) if marks.count(marks[-1]) == 1 else ",."[marks[-1] == ","]

    def _bare(self, text: str) -> str:
        return text.removesuffix(self._unit).rstrip()


def reader_for(column: Column, blanks: Blanks) -> Choice | Measurement:
    if isinstance(column, Number):
        return Measurement(column, blanks)
    if isinstance(column, Category):
        return Choice({value: code for code, value in enumerate(column.values)}, blanks)
    return Choice(FLAGS, blanks)


def identifier(cell: object) -> str | None:
    """The one spelling of an id or a patient: 123, "0123" and 123.0 are the same, as are "p7" and "P7".

    Blank is the empty string. None means that the cell names nobody for certain, as when a spreadsheet has
    rounded a long number.
    """
    if isinstance(cell, list | dict | bool) or (isinstance(cell, float) and abs(cell) >= 2**53):
        return None
    text = spelling(cell)
    if text in BLANKS:
        return ""
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    if short := _EXPONENT.fullmatch(text):
        return canonical(text) if len(short[1]) >= int(short[2]) else None
    return text if text.isprintable() else None
