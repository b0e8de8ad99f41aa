"""A query's result, read as a file is."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wardmesh.streams.checked import Checked
from wardmesh.streams.parsing.columns import Cells, from_texts
from wardmesh.streams.parsing.patients import require_distinct
from wardmesh.streams.parsing.tables import Block, RawTable
from wardmesh.streams.parsing.validation import check_table
from wardmesh.streams.schema import Schema
from wardmesh.streams.sources.sql import Result


def table_of(result: Result) -> RawTable:
    def blocks(places: Sequence[int]) -> Iterator[Block]:
        done = 0
        for number, cells in enumerate(result.blocks(places), 1):
            rows = done + 1 + np.arange(max(map(len, cells.values()), default=0))
            done += len(rows)
            yield Block(
                {at: _compact(column) for at, column in cells.items()},
                rows,
                progress=number / len(result.sizes),
            )

    return RawTable("the query", result.names, blocks)


def _compact(cells: list[Any]) -> Cells:
    """Arrow reads a column of times or of ids several times as fast as Python does."""
    return from_texts(cells) if isinstance(cells[0], str) and set(map(type, cells)) == {str} else cells


def read_result(
    result: Result, schema: Schema, absent: frozenset[str], distinct_patients: bool
) -> Iterator[Checked]:
    table = table_of(result)
    if distinct_patients:
        require_distinct(table, schema)
    return check_table(table, schema, absent, "learn", ())
