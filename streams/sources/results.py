"""A query's result, read as a file is."""

from collections.abc import Iterator, Sequence

import numpy as np

from wardmesh.streams.checked import Checked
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
            yield Block(cells, rows, progress=number / len(result.sizes))

    return RawTable("the query", result.names, blocks)


def read_result(
    result: Result, schema: Schema, absent: frozenset[str], distinct_patients: bool
) -> Iterator[Checked]:
    table = table_of(result)
    if distinct_patients:
        require_distinct(table, schema)
    return check_table(table, schema, absent, "learn", ())
