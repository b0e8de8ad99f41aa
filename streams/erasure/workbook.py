"""Excel workbooks (xlsx), edited as XML so that formats, formulas and the other sheets stay as they are.

The rows are found with the reader that the node learned them through.
"""

import re
from collections.abc import Iterator
from html import unescape
from itertools import count
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

from wardmesh.streams.erasure.search import Search, Writer
from wardmesh.streams.errors import InputError
from wardmesh.streams.formats.workbook import Sheet, Workbook, sheet_header, unescaped
from wardmesh.streams.parsing.cells import as_written


def _element(name: str) -> re.Pattern[str]:
    """Its groups are the attributes and the content. None of those that we look for nests in itself."""
    return re.compile(rf"(?s)<(?:\w+:)?{name}(\s[^>]*?)?(?:/>|>(.*?)</(?:\w+:)?{name}>)")


_ROW, _CELL, _VALUE, _STRING = map(_element, ("row", "c", "v", "si"))
_NUMBER = re.compile(r"""\sr=["'](\d+)""")
_SHARED = re.compile(r"""\st=["']s["']""")
_CONTENT = re.compile(r"(?<=>)[^<]+(?=<)")
_COPIES = re.compile(
    r"(?i).*(pivotCacheRecords|pivotCacheDefinition|comment|externalLink|worksheets/)[^/]*\.xml"
)
"""Parts that may repeat a row's cells, such as a sheet that the workbook does not list."""


def search_file(path: Path, search: Search) -> Writer:
    theirs, merged = {}, []
    with ZipFile(path) as archive:
        book = Workbook(path, archive)
        for title, part in book.sheets.items():
            sheet = book.sheet(title)
            rows = theirs[book.members[part]] = _their_rows(sheet, search)
            spans = (range(top + 1, bottom + 2) for _, top, bottom in sheet.merged)
            merged += [span[0] for span in spans if span[0] in rows and not rows.issuperset(span)]
        for name in filter(_COPIES.fullmatch, set(archive.namelist()) - theirs.keys()):
            values = re.findall(r"""\sv=["']([^"']*)|>([^<]+)<""", archive.read(name).decode())
            search.doubt(0, unescaped(unescape("\t".join(map("".join, values)))))

    def write(out: IO[bytes]) -> None:
        if merged:
            raise InputError(f"row {merged[0]} has a cell that is merged with other patients' rows")
        with ZipFile(path) as archive, ZipFile(out, "w", ZIP_DEFLATED) as new:
            edited = {name: _without(archive.read(name).decode(), rows) for name, rows in theirs.items()}
            if shared := book.members.get(book.strings_part):
                edited[shared] = _only_used(archive.read(shared).decode(), edited)
            for name in archive.namelist():
                new.writestr(name, edited[name] if name in edited else archive.read(name))

    return write


def _their_rows(sheet: Sheet, search: Search) -> set[int]:
    """Their numbers, from 1."""
    layout = search.layout(tuple(sheet_header(sheet, search.schema)[0] if sheet.rows else ()))
    theirs = set()
    for number, row in enumerate(sheet.rows, 1):
        if not (layout.patient or layout.id):
            search.doubt(number, "\t".join(map(as_written, row)))
        elif row and search.holds(number, layout, row):
            theirs.add(number)
    return theirs


def _numbered(sheet: str) -> Iterator[tuple[int, re.Match[str]]]:
    number = 0
    for row in _ROW.finditer(sheet):
        given = _NUMBER.search(row[1] or "")
        number = int(given[1]) if given else number + 1
        yield number, row


def _without(sheet: str, theirs: set[int]) -> str:
    """Their rows are left empty, so that no other row, formula or merged range moves."""
    parts, end = [], 0
    for number, row in _numbered(sheet):
        if number in theirs and row[2]:
            parts.append(sheet[end : row.start(2)])
            end = row.end(2)
    return "".join([*parts, sheet[end:]])


def _only_used(listed: str, sheets: dict[str, str]) -> str:
    """The list of shared strings, with those emptied that no cell has any more."""
    cells = (cell for sheet in sheets.values() for cell in _CELL.finditer(sheet))
    values = (_VALUE.search(cell[2] or "") for cell in cells if _SHARED.search(cell[1] or ""))
    used, places = {int(value[2]) for value in values if value and value[2]}, count()
    return _STRING.sub(lambda found: found[0] if next(places) in used else _CONTENT.sub("", found[0]), listed)
