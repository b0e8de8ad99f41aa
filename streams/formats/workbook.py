"""The cells of an xlsx workbook (ECMA-376), as a person sees them, within fixed limits.

The XML is read here, not by a spreadsheet library. The quick ones hide number formats, so that 98% arrives as
0.98, and end the process when a small file asks for much memory.
"""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path
from xml.parsers import expat
from xml.parsers.expat import ExpatError
from zipfile import ZipFile

import numpy as np

from wardmesh.streams.errors import InputError
from wardmesh.streams.parsing.cells import as_written
from wardmesh.streams.parsing.tables import (
    HEADER_SEARCH_ROWS,
    MAX_WIDTH,
    Block,
    RawTable,
    block_rows,
    find_header,
    header_key,
    lacks_header,
)
from wardmesh.streams.schema import Schema

MAX_UNPACKED_BYTES = 256 << 20
"""Of the XML, and of a sheet's text once each shared string and merged cell is written out."""
MAX_CELLS = 5_000_000
"""From A1 to the last row and column that hold anything."""

_MOST_ELEMENTS = 6 * MAX_CELLS
_FREE_ELEMENTS, _ELEMENTS_A_BYTE = 2_000_000, 20
"""A real workbook has about one XML element for each byte on disk."""
_MOST_LISTED = 100_000
"""Sheets or styles. Excel allows 65,490 styles."""
_DEEPEST = 64
_LONGEST_TAG = 1 << 20
_PIECE = 1 << 16

_BUILT_IN_FORMATS = {9: "%", 10: "%", 46: "[h]"} | dict.fromkeys(
    [*range(14, 23), *range(27, 37), 45, 47, *range(50, 59)], "d"
)
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|general')
_ESCAPE = re.compile(r"_x(00[0-9A-Fa-f]{2})_")
_DIGITS = "0123456789"

_Attributes = dict[str, str]
_Shown = Callable[[float], object]


@dataclass
class Sheet:
    rows: list[list[object]] = field(default_factory=list)
    """From row 1. Each ends at its last cell."""
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    """The column, first row and last row of each cell that is merged over several rows, from 0."""
    width: int = 0


class Workbook:
    """A damaged one raises `ValueError`, `LookupError` or `expat.ExpatError`."""

    def __init__(self, path: Path, archive: ZipFile) -> None:
        self._path, self._archive = path, archive
        self.members = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        """The archive's own name for each part."""
        main = next((name for name in self.members if name.endswith("workbook.xml")), None)
        if main is None:
            raise InputError(
                f"{path}: a zip archive but no xlsx workbook; unpack it, or save it as xlsx or CSV"
            )
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise self._too_large()
        self._bytes_left = 2 * MAX_UNPACKED_BYTES  # The top of a sheet is read twice.
        self._elements_left = min(_MOST_ELEMENTS, _FREE_ELEMENTS + _ELEMENTS_A_BYTE * path.stat().st_size)
        folder, name = posixpath.split(main)
        rels = posixpath.join(folder, "_rels", f"{name}.rels")
        links = [link for _, _, link in self._listed(rels, "Relationship")]
        parts = {
            link["Id"]: posixpath.normpath(posixpath.join("/", folder, link["Target"])).lstrip("/").lower()
            for link in links
        }
        kinds = {link["Id"]: link["Type"].rpartition("/")[2] for link in links}
        self.sheets: dict[str, str] = {}
        """The part that holds each worksheet."""
        self._epoch = datetime(1899, 12, 30)
        for _, tag, about in self._listed(main, "sheet", "workbookPr"):
            if about.get("date1904") in ("1", "true"):
                self._epoch = datetime(1904, 1, 1)
            link_id = next((value for key, value in about.items() if key.endswith(":id")), "")
            if tag == "sheet" and kinds.get(link_id) == "worksheet":
                self.sheets[about["name"]] = parts[link_id]
        by_kind = {kind: parts[link_id] for link_id, kind in kinds.items()}
        self._styles = self._read_styles(by_kind.get("styles", posixpath.join(folder, "styles.xml")))
        self.strings_part = by_kind.get("sharedStrings", posixpath.join(folder, "sharedstrings.xml"))
        self._strings = self._read_strings(self.strings_part)

    def sheet(self, name: str, enough_rows: int | None = None) -> Sheet:
        """A merged cell is copied into each of its rows. Merges are listed only at the end of a sheet."""
        sheet, text = Sheet(), _Text()
        rows, row, column, written = sheet.rows, -1, -1, 0
        cell: _Attributes = {}

        def put(value: object) -> None:
            nonlocal written
            if row >= len(rows) or column >= sheet.width:
                sheet.width = max(sheet.width, column + 1)
                if max(row + 1, len(rows)) * sheet.width > MAX_CELLS:
                    raise InputError(f"{self._path}: a sheet spans over {MAX_CELLS:,} cells; save it as CSV")
                rows.extend([] for _ in range(row + 1 - len(rows)))
            cells = rows[row]
            if column == len(cells):
                cells.append(value)
            else:
                cells.extend([""] * (column + 1 - len(cells)))
                cells[column] = value
            written += len(value) if isinstance(value, str) else 8
            if written > MAX_UNPACKED_BYTES:
                raise self._too_large()

        def start(tag: str, attributes: _Attributes) -> None:
            nonlocal row, column, cell
            if tag == "c":
                cell = attributes
                row, column = _place(cell["r"]) if "r" in cell else (max(row, 0), column + 1)
            elif tag == "row":
                row, column = int(attributes.get("r", row + 2)) - 1, -1
            elif tag == "mergeCell":
                first, _, last = attributes["ref"].partition(":")
                (top, left), (bottom, _) = _place(first), _place(last or first)
                if top < min(bottom, len(rows)) and left < len(rows[top]):
                    sheet.merged.append((left, top, min(bottom, len(rows) - 1)))
            else:
                text.start(tag)

        def end(tag: str) -> None:
            if tag != "c":
                text.end(tag)
            elif (content := text.take()) and (value := self._value(content, cell)) != "":
                put(value)

        for _ in self._parse(self.sheets[name], start, end, text.add):
            if enough_rows and len(rows) > enough_rows:
                break
        if sum(bottom - top for _, top, bottom in sheet.merged) > len(rows) * sheet.width:
            raise ValueError("merged cells overlap")
        for column, top, bottom in sheet.merged:
            for row in range(top + 1, bottom + 1):  # noqa: B007 (`put` reads it)
                put(rows[top][column])
        return sheet

    def _value(self, content: str, cell: _Attributes) -> object:
        kind = cell.get("t", "n")
        if kind == "s":
            return self._strings[int(content)]
        if kind == "n":
            with suppress(ValueError, OverflowError):
                return self._styles.get(cell.get("s", "0"), float)(float(content))
        return content in ("1", "true") if kind == "b" else "" if kind == "e" else content

    def _read_styles(self, member: str) -> dict[str, _Shown]:
        """How each style that changes a number's meaning shows it."""
        listed = self._listed(member, "numFmt", "xf") if member in self.members else []
        codes = _BUILT_IN_FORMATS | {
            int(one["numFmtId"]): _LITERAL.sub("", one.get("formatCode", "")[:255].lower())
            for parent, _, one in listed
            if parent == "numFmts"
        }
        styles: dict[str, _Shown] = {}
        for place, style in enumerate(one for parent, _, one in listed if parent == "cellXfs"):
            code = codes.get(int(style.get("numFmtId", 0)), "")
            if "%" in code:
                styles[str(place)] = _percentage
            elif re.search("[ymdhs]", code):
                styles[str(place)] = timedelta if "[" in code else self._datetime
        return styles

    def _datetime(self, days: float) -> object:
        moment = self._epoch + timedelta(milliseconds=round(days * 86_400_000))
        return moment.time() if days < 1 else moment.date() if days.is_integer() else moment

    def _read_strings(self, member: str) -> list[str]:
        strings: list[str] = []
        text = _Text()

        def end(tag: str) -> None:
            if tag == "si":
                strings.append(text.take())
            text.end(tag)

        if member in self.members:
            for _ in self._parse(member, lambda tag, _: text.start(tag), end, text.add):
                if len(strings) > MAX_CELLS:
                    raise self._too_large()
        return strings

    def _listed(self, member: str, *tags: str) -> list[tuple[str, str, _Attributes]]:
        """Each element with one of these tags: its parent's tag, its own, and its attributes."""
        found, above = [], [""]

        def start(tag: str, attributes: _Attributes) -> None:
            if tag in tags:
                found.append((above[-1], tag, attributes))
            above.append(tag)

        size = 0
        for _ in self._parse(member, start, lambda _: above.pop(), None):
            size += _PIECE
            if len(found) > _MOST_LISTED or size > MAX_UNPACKED_BYTES // 8:
                raise self._too_large()
        return found

    def _parse(
        self,
        member: str,
        start: Callable[[str, _Attributes], object],
        end: Callable[[str], object],
        characters: Callable[[str], object] | None,
    ) -> Iterator[None]:
        """Call back with tags that have lost their prefixes, and pause after each piece."""
        opened = closed = fed = 0

        def on_start(tag: str, attributes: _Attributes) -> None:
            nonlocal opened
            opened += 1
            start(tag.rpartition(":")[2] if ":" in tag else tag, attributes)

        def on_end(tag: str) -> None:
            nonlocal closed
            closed += 1
            end(tag.rpartition(":")[2] if ":" in tag else tag)

        def on_doctype(*_: object) -> None:
            raise ValueError("the format allows no entities, which can multiply without end")

        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = on_start, on_end
        parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = characters, on_doctype
        with self._archive.open(self.members[member]) as stream:
            while piece := stream.read(_PIECE):
                before = opened
                parser.Parse(piece)
                fed += len(piece)
                self._bytes_left -= len(piece)
                self._elements_left -= opened - before
                unparsed = fed - parser.CurrentByteIndex if parser.CurrentByteIndex >= 0 else 0
                if opened - closed > _DEEPEST or unparsed > _LONGEST_TAG:
                    raise ValueError("no spreadsheet writes such XML")
                if min(self._bytes_left, self._elements_left) < 0:
                    raise self._too_large()
                yield
            parser.Parse(b"", True)

    def _too_large(self) -> InputError:
        return InputError(
            f"{self._path}: it unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB, or to far more than its size "
            "suggests; save the schema's columns as CSV"
        )


class _Text:
    """Gathers a cell's or a shared string's text, without formulas and hints on pronunciation."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._inside = self._phonetic = False

    def start(self, tag: str) -> None:
        self._phonetic |= tag == "rPh"
        self._inside = tag in ("v", "t") and not self._phonetic

    def end(self, tag: str) -> None:
        self._phonetic &= tag != "rPh"
        self._inside = False

    def add(self, characters: str) -> None:
        if self._inside:
            self._parts.append(characters)

    def take(self) -> str:
        text = "".join(self._parts)
        self._parts.clear()
        return unescaped(text)


def unescaped(text: str) -> str:
    """A workbook may write any character as its code: _x002D_ is a hyphen."""
    return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), text) if "_x" in text else text


def sheet_header(sheet: Sheet, schema: Schema | None) -> tuple[list[str], int]:
    """The columns' names, and how many rows stand above the records."""
    matches, place = find_header(sheet.rows[:HEADER_SEARCH_ROWS], schema)
    if schema and schema.header and lacks_header(matches, schema):
        starts = (next((n for n, cell in enumerate(row) if cell != ""), sheet.width) for row in sheet.rows)
        return [""] * min(starts) + list(schema.header), 0
    names = list(map(as_written, sheet.rows[place]))
    return names + [""] * (sheet.width - len(names)), place + 1


def workbook_table(path: Path, schema: Schema | None, column: str | None = None) -> RawTable:
    """Without a schema, the sheet is the widest of those that have this `column`, or else of all."""
    try:
        with ZipFile(path) as archive:
            book = Workbook(path, archive)
            sheet = book.sheet(title := _choose_sheet(path, book, schema, column))
    except (ExpatError, LookupError, RuntimeError, ValueError):  # zipfile raises the last two as well.
        raise InputError(f"{path}: not a workbook that can be read; save it again as xlsx or CSV") from None
    rows = sheet.rows
    names, above = sheet_header(sheet, schema)
    if sheet.width != len(names):
        found, listed = sheet.width - names.count(""), len(names) - names.count("")
        raise InputError(f"{path}: {found} columns, but the schema's `header` lists {listed}")
    for place, top, bottom in sheet.merged:
        if top < above:  # A name that is merged over a row of units is no value in it.
            for row in rows[above : bottom + 1]:
                row[place] = ""

    def blocks(places: Sequence[int]) -> Iterator[Block]:
        step = block_rows(len(places) * 8)
        for start in range(above, len(rows), step):
            batch = rows[start : start + step]
            cells = {place: [row[place] if place < len(row) else "" for row in batch] for place in places}
            yield Block(cells, np.arange(len(batch)) + start + 1, progress=(start + len(batch)) / len(rows))

    source = f"{path}, sheet {title!r}" if schema is None and len(book.sheets) > 1 else str(path)
    return RawTable(source, names, blocks, localized=True)


def _choose_sheet(path: Path, book: Workbook, schema: Schema | None, column: str | None) -> str:
    """The sheet whose header fits best."""
    best, most, tied = None, -1, None
    for name in book.sheets:
        if not (top := book.sheet(name, HEADER_SEARCH_ROWS).rows[:HEADER_SEARCH_ROWS]):
            continue
        matches, header = find_header(top, schema)
        if column and header_key(column) in map(header_key, map(as_written, top[header])):
            matches += MAX_WIDTH
        if matches > most:
            best, most, tied = name, matches, None
        elif schema and matches == most and (matches or schema.header):
            tied = name
    if best is None:
        raise InputError(f"{path}: the workbook is empty; export it again")
    if tied:
        raise InputError(f"{path}: sheets {best!r} and {tied!r} both hold records; save each on its own")
    return best


def _percentage(share: float) -> str:
    """With four decimals where it has three, since 1.234 reads two ways."""
    return re.sub(r"(\.\d{3})$", r"\g<1>0", f"{100 * share:.12g}") + "%"


def _place(reference: str) -> tuple[int, int]:
    """The row and column of a reference such as "B7", from 0."""
    letters = reference.rstrip(_DIGITS)
    return int(reference[len(letters) :]) - 1, _column_index(letters)


@lru_cache(maxsize=1 << 14)
def _column_index(letters: str) -> int:
    if not re.fullmatch("[A-Za-z]{1,3}", letters):
        raise ValueError("no such column")
    return sum(26**power * (ord(letter) % 32) for power, letter in enumerate(reversed(letters))) - 1
