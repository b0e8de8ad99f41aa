"""CSV, with any of the usual separators."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from wardmesh.streams.checked import Refusal
from wardmesh.streams.errors import InputError
from wardmesh.streams.formats.text import PIECE, Text
from wardmesh.streams.schema import Schema
from wardmesh.streams.tables import HEADER_SEARCH_ROWS, Block, Table, find_header, lacks_header

SEPARATORS = ",;\t| "
_HEAD = 1 << 18
_QUOTED_DECIMAL_COMMA = re.compile(r'"-?\d+,\d\d?"')


@dataclass(frozen=True)
class _Layout:
    separator: str
    names: Sequence[str]
    lines_above: int
    """The header and whatever stands over it."""


def delimited_table(text: Text, schema: Schema | None) -> Table:
    layout = _find_layout(text, schema)
    # Each column of a piece has a fixed cost, so a wide file gets longer pieces.
    size = min(max(PIECE, len(layout.names) << 14), 16 * PIECE)

    def blocks(places: Sequence[int]) -> Iterator[Block]:
        skip, row = layout.lines_above, layout.lines_above + 1
        for piece, progress in text.pieces(size, quote='"'):
            body, skip = "".join(piece.split("\n", skip)[skip:]) if skip else piece, 0
            if not body or body.isspace():
                row += body.count("\n")
                continue
            parser = _Parser(text, layout, row)
            yield parser.block(_tidied(body, layout.separator), places, progress)
            row += parser.rows_read

    points_group = layout.separator != "," or bool(_QUOTED_DECIMAL_COMMA.search(text.start(_HEAD)))
    return Table(str(text.path), layout.names, blocks, layout.separator, points_group)


def _tidied(lines: str, separator: str) -> str:
    if separator == " ":  # Such files line their columns up, so a run of spaces is one separator.
        lines = re.sub(r"(?m)^ +| +$|(?<= ) +", "", lines)
    # Python's own search for two line ends takes a fifth as long as Arrow's whole parse.
    ends = np.frombuffer(lines.encode(), np.uint8) == ord("\n")
    # Arrow would leave a blank line out of its count of rows. This way it reports one, and we skip it.
    return re.sub(r"(?m)^\n", "\f\n", lines) if ends[:1].any() or (ends[1:] & ends[:-1]).any() else lines


def _find_layout(text: Text, schema: Schema | None) -> _Layout:
    head, _ = next(text.pieces(_HEAD))
    lines = list(islice(io.StringIO(head), HEADER_SEARCH_ROWS))
    splits = {separator: _split(lines, separator) for separator in SEPARATORS}
    headers = {
        separator: find_header((row for row, _ in rows), schema)
        for separator, rows in splits.items()
        if schema or _agree(rows)
    }
    separator = max(headers, key=lambda one: headers[one][0] * (one != " " or bool(schema)), default=",")
    likeness, place = headers.get(separator, (0, 0))
    if schema and schema.header and lacks_header(likeness, schema):
        names = list(schema.header)
        separator = max(splits, key=lambda one: sum(len(row) >= len(names) for row, _ in splits[one]))
        return _Layout(separator, _fit(names, splits[separator]), 0)
    rows = splits[separator]
    names, lines_above = rows[place] if rows else ([], 0)
    return _Layout(separator, _fit(names, rows[place + 1 :]), lines_above)


def _split(lines: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Rows, each with the line on which it ends."""
    rows, reader = [], csv.reader((_tidied(line, separator) for line in lines), delimiter=separator)
    try:
        for row in reader:
            rows.append((row, reader.line_num))
    except csv.Error:  # A cell too long for the csv module; the header is above it.
        pass
    return rows


def _filled(row: list[str]) -> bool:
    return any(map(str.strip, row))


def _agree(rows: list[tuple[list[str], int]]) -> bool:
    """Whether most rows split into the same number of cells, and into more than one."""
    widths = Counter(len(row) for row, _ in rows if _filled(row))
    return any(width > 1 and count >= widths.total() / 2 for width, count in widths.items())


def _fit(names: list[str], body: list[tuple[list[str], int]]) -> list[str]:
    """Allow for a separator that ends the header but no row, or every row but not the header."""
    rows = [row for row, _ in body if _filled(row)]
    # One or two such rows may as well have a stray separator earlier, and an empty last cell.
    if len(rows) > 2 and all(len(row) == len(names) + 1 and not row[-1].strip() for row in rows):
        return [*names, ""]
    if rows and not names[-1].strip() and all(len(row) == len(names) - 1 for row in rows):
        return names[:-1]
    return names


class _Parser:
    """Splits one piece of the file into cells."""

    def __init__(self, text: Text, layout: _Layout, first_row: int) -> None:
        self._path, self._layout, self._first_row = text.path, layout, first_row
        self._skipped: list[int] = []
        self._broken: list[Refusal] = []
        self.rows_read = 0

    def block(self, piece: str, places: Sequence[int], progress: float) -> Block:
        names = [str(place) for place in range(len(self._layout.names))]
        quoted, content = '"' in piece, piece.encode()
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self._layout.separator,
                newlines_in_values=quoted,
                invalid_row_handler=self._refuse,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                null_values=[""],
                strings_can_be_null=True,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=names if quoted else [names[place] for place in places],
            ),
        )
        self.rows_read = table.num_rows + len(self._skipped)
        rows = np.delete(np.arange(self.rows_read), self._skipped) + self._first_row
        cells = {
            int(name): _whole(column) for name, column in zip(table.column_names, table.columns, strict=True)
        }
        if quoted:
            for column in cells.values():
                self._require_closed_quotes(column, rows)
        return Block(cells, rows, self._broken, progress=progress)

    def _refuse(self, row: Any) -> str:
        self._skipped.append(row.number - 1)
        number = self._first_row + row.number - 1
        if row.text.count("\n") > 1 and row.text.count(self._layout.separator) > 2 * row.expected_columns:
            reason = "a quote in it is never closed, and takes in the rows below"
        else:
            reason = f"the header has {row.expected_columns} cells and this row has {row.actual_columns}"
        if row.text.replace(self._layout.separator, "").strip():
            self._broken.append(Refusal(number, reason, {"text": row.text}))
        return "skip"

    def _require_closed_quotes(self, column: Any, rows: Any) -> None:
        """A stray quote takes whole rows into one cell, and may leave a row of the right length."""
        content, per_row = column.buffers()[2], len(self._layout.names) - 1
        if content is None or b"\n" not in content.to_pybytes():
            return
        for row, cell in zip(rows, column.to_pylist(), strict=True):
            breaks = sum(bool(line.strip()) for line in (cell or "").split("\n")[1:])
            if breaks * per_row > 2 and cell.count(self._layout.separator) == breaks * per_row:
                raise InputError(
                    f"{self._path}: row {row}: a quote takes in the rows below; close or remove it"
                )


def _whole(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
