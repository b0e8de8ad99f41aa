"""CSV, with any of the usual separators."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from wardmesh.streams.checked import Refusal
from wardmesh.streams.errors import InputError
from wardmesh.streams.formats.text import PIECE, Text
from wardmesh.streams.parsing.columns import holds
from wardmesh.streams.parsing.tables import HEADER_SEARCH_ROWS, Block, RawTable, find_header, lacks_header
from wardmesh.streams.schema import Schema

SEPARATORS = ",;\t| "
_HEAD = 1 << 18
_FEWEST_PADDED = 3
"""Fewer rows that end in a separator may as well have a stray one earlier, and an empty last cell."""
_UNDERLINE = re.compile(r"(?=.*--)[-,;\t |+]+\n?")
_ROW_COUNT = re.compile(r"\(\d+ rows?( affected)?\)|\d+ (rows?|record\(s\)) selected\.")
"""SQL clients write these under the header, and under the last row."""


class _Layout(NamedTuple):
    separator: str
    names: Sequence[str]
    lines_above: int
    """The header and whatever stands over it."""


def delimited_table(text: Text, schema: Schema | None) -> RawTable:
    layout = _find_layout(text, schema)
    # Each column of a piece has a fixed cost, so a wide file gets longer pieces.
    size = min(max(PIECE, len(layout.names) << 14), 16 * PIECE)

    def blocks(places: Sequence[int]) -> Iterator[Block]:
        skip, row = layout.lines_above, layout.lines_above + 1
        padded = unpadded = 0
        for piece, progress in text.pieces(size, quote='"'):
            body, skip = "".join(piece.split("\n", skip)[skip:]) if skip else piece, 0
            if not body or body.isspace():
                row += body.count("\n")
                continue
            parser = _Parser(text, layout, row)
            yield parser.block(_normalized(body, layout.separator), places, progress)
            row += parser.rows_read
            padded, unpadded = padded + parser.padded, unpadded + parser.unpadded
        # Whether such rows are read depends on the other rows (`_fitted_names`), so the file is held.
        if max(padded * (padded >= _FEWEST_PADDED), unpadded) > (row - layout.lines_above - 1) / 10:
            raise InputError(
                f"{text.path}: some rows end in a separator and others do not; give every row as many cells "
                "as the header"
            )

    return RawTable(
        str(text.path), layout.names, blocks, layout.separator, localized=True, encoding=text.encoding
    )


def _normalized(lines: str, separator: str) -> str:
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
        if schema or _is_rectangular(rows)
    }
    separator = max(headers, key=lambda one: headers[one][0] * (one != " " or bool(schema)), default=",")
    matches, place = headers.get(separator, (0, 0))
    if schema and schema.header and lacks_header(matches, schema):
        names = list(schema.header)
        separator = max(splits, key=lambda one: sum(len(row) >= len(names) for row, _ in splits[one]))
        return _Layout(separator, _fitted_names(names, splits[separator]), 0)
    rows = splits[separator]
    names, lines_above = rows[place] if rows else ([], 0)
    if lines[lines_above:] and _UNDERLINE.fullmatch(lines[lines_above]):
        place, lines_above = place + 1, lines_above + 1
    return _Layout(separator, _fitted_names(names, rows[place + 1 :]), lines_above)


def _split(lines: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Rows, each with the line on which it ends."""
    rows, reader = [], csv.reader((_normalized(line, separator) for line in lines), delimiter=separator)
    with suppress(csv.Error):  # A cell too long for the csv module; the header is above it.
        for row in reader:
            rows.append((row, reader.line_num))
    return rows


def _is_rectangular(rows: list[tuple[list[str], int]]) -> bool:
    """Whether most rows split into the same number of cells, and into more than one."""
    widths = Counter(len(row) for row, _ in rows if "".join(row).strip())
    return any(width > 1 and count >= widths.total() / 2 for width, count in widths.items())


def _fitted_names(names: list[str], body: list[tuple[list[str], int]]) -> list[str]:
    """Allow for a separator that ends the header but no row, or every row but not the header."""
    rows = [row for row, _ in body if "".join(row).strip()]
    padded = all(len(row) == len(names) + 1 and not row[-1].strip() for row in rows)
    if padded and len(rows) >= _FEWEST_PADDED:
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
        self._open_quote = 0
        self.rows_read = self.padded = self.unpadded = 0
        """The last two count rows that have one empty last cell more, or one less, than the header."""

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
        if self._open_quote:
            raise self._takes_in_rows(self._open_quote)
        self.rows_read = table.num_rows + len(self._skipped)
        rows = np.delete(np.arange(self.rows_read), self._skipped) + self._first_row
        columns = {int(name): table[name] for name in table.column_names}
        cells = {
            n: one.chunk(0) if one.num_chunks == 1 else one.combine_chunks() for n, one in columns.items()
        }
        if quoted:
            for column in cells.values():
                self._require_closed_quotes(column, rows)
        return Block(cells, rows, self._broken, progress=progress)

    def _refuse(self, row: Any) -> str:
        self._skipped.append(row.number - 1)
        number = self._first_row + row.number - 1
        separator, spare = self._layout.separator, row.actual_columns - row.expected_columns
        if any(line.count(separator) >= row.expected_columns - 1 for line in row.text.split("\n")[1:]):
            self._open_quote = self._open_quote or number
        if row.text.replace(separator, "").strip() and not _ROW_COUNT.fullmatch(row.text.strip()):
            self.padded += spare == 1 and row.text.rstrip(' "').endswith(separator)
            self.unpadded += spare == -1 and not self._layout.names[-1].strip()
            reason = f"the header has {row.expected_columns} cells and this row has {row.actual_columns}"
            self._broken.append(Refusal(number, reason, {"text": row.text}))
        return "skip"

    def _require_closed_quotes(self, column: Any, rows: Any) -> None:
        """A stray quote takes whole rows into one cell, and may leave a row of the right length."""
        if not holds(column, b"\n"):
            return
        per_row = len(self._layout.names) - 1
        for row, cell in zip(rows, column.to_pylist(), strict=True):
            counts = [line.count(self._layout.separator) for line in (cell or "").split("\n") if line.strip()]
            breaks, whole_rows = len(counts) - 1, counts[1:].count(per_row)
            in_step = breaks * per_row > 2 and sum(counts) == breaks * per_row
            if in_step or (per_row and whole_rows > max(2, breaks / 2)):
                raise self._takes_in_rows(row)

    def _takes_in_rows(self, row: int) -> InputError:
        return InputError(f"{self._path}: row {row}: a quote takes in the rows below; close or remove it")
