"""Excel workbooks (xlsx)."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from wardmesh.streams.errors import InputError
from wardmesh.streams.schema import Schema
from wardmesh.streams.tables import HEADER_SEARCH_ROWS, Block, Table, block_rows, find_header, lacks_header

MAX_UNPACKED_BYTES = 256 << 20
MAX_CELLS = 5_000_000
"""A sheet is held whole, as a grid from its first cell to its last, at 32 bytes a cell."""

_FILLED_CELL = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]{1,9})(\d{1,12})["'][^>]{0,200}(?<!/)>""")


def workbook_table(path: Path, schema: Schema | None) -> Table:
    try:
        _require_modest(path)
        sheet, likeness, place = _choose_sheet(path, schema)
    except (CalamineError, RuntimeError, ValueError):  # The last two are zipfile's, for a damaged index.
        raise InputError(f"{path}: not a workbook that can be read; save it again as xlsx or CSV") from None
    if schema and schema.header and lacks_header(likeness, schema):
        names, above = list(schema.header), 0
        if sheet.width != len(names):
            raise InputError(f"{path}: {sheet.width} columns, but the schema's `header` lists {len(names)}")
    else:
        names, above = [str(cell) for cell in next(islice(sheet.iter_rows(), place, None))], place + 1

    def blocks(places: Sequence[int]) -> Iterator[Block]:
        rows, done = islice(sheet.iter_rows(), above, None), above
        while batch := list(islice(rows, block_rows(len(names) * 8))):
            numbers = np.arange(done, done + len(batch)) + 1
            done += len(batch)
            cells = {place: [row[place] for row in batch] for place in places}
            yield Block(cells, numbers, progress=min(done / (sheet.total_height + 1), 1.0))

    return Table(str(path), names, blocks, points_group=True)


def _choose_sheet(path: Path, schema: Schema | None) -> tuple[CalamineSheet, int, int]:
    """The sheet whose header fits best, how well it fits, and that header's place."""
    best: tuple[CalamineSheet, int, int] | None = None
    rival = None
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
        for about in book.sheets_metadata:
            if about.typ != SheetTypeEnum.WorkSheet:
                continue
            if not (sheet := book.get_sheet_by_name(about.name, load_merged_cells=False)).height:
                continue
            likeness, place = find_header(islice(sheet.iter_rows(), HEADER_SEARCH_ROWS), schema)
            if best is None or likeness > best[1]:
                best, rival = (sheet, likeness, place), None
            elif schema and likeness == best[1] and (likeness or schema.header):
                rival = about.name
    if best is None:
        raise InputError(f"{path}: the workbook is empty; export it again")
    if rival:
        raise InputError(
            f"{path}: sheets {best[0].name!r} and {rival!r} both hold records; save each on its own"
        )
    return best


def _require_modest(path: Path) -> None:
    with ZipFile(path) as archive:
        members = archive.infolist()
        if not any(member.filename.endswith("workbook.xml") for member in members):
            raise InputError(
                f"{path}: a zip archive but no xlsx workbook; unpack it, or save it as xlsx or CSV"
            )
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path}: over {MAX_UNPACKED_BYTES >> 20} MiB unpacked; save it as CSV")
        if any(_extent(archive, member) > MAX_CELLS for member in members):
            raise InputError(f"{path}: a sheet spans over {MAX_CELLS:,} cells; save it as CSV")


def _extent(archive: ZipFile, member: ZipInfo) -> int:
    """Rows times columns. One stray cell in the far corner would have the reader ask for 500 GB."""
    height, letters, tail = 0, {b""}, b""
    with archive.open(member) as stream:
        while piece := stream.read(1 << 20):
            if found := _FILLED_CELL.findall(tail + piece):
                columns, rows = zip(*found, strict=True)
                height = max(height, *map(int, set(rows)))
                letters.update(columns)
            tail = piece[-256:]
    return height * max(sum(26**n * (code % 32) for n, code in enumerate(name[::-1])) for name in letters)
