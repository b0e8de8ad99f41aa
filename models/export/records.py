"""From the graph's inputs to `Values`, as `streams.parsing` and `streams.schema.rules` do it."""

from collections.abc import Mapping
from functools import reduce
from operator import add, and_, or_

import numpy as np

from wardmesh.models.export import codes, terms
from wardmesh.models.export.graph import FLOAT, STRING, Graph, Tensor
from wardmesh.models.export.strings import SPACE, cell_pattern, matches
from wardmesh.streams.parsing.cells import LARGEST, OTHER_NAME, UNKNOWN, Blanks, reader_for
from wardmesh.streams.schema import Category, Codes, Column, Flag, Number, Points, Rule, Schema, Text, Written


def read(graph: Graph, schema: Schema, absent: frozenset[str]) -> Tensor:
    """Of the hospital's mapping, only the revision of its ICD codes applies."""
    blanks, recorded, absent = Blanks(schema.missing), schema.recorded, schema.with_flags(absent)
    inputs = {
        name: graph.input(
            name, FLOAT if isinstance(c, Number | Flag) else STRING, _describe(c, name in absent)
        )
        for name, c in recorded.items()
    }
    missing, cells = next(iter(inputs.values())).filled(np.nan), dict[str, Tensor]()
    for name, column in recorded.items():
        if name in absent:
            continue
        if isinstance(column, Codes | Text):
            found = (
                codes.read(inputs[name], column, blanks, schema.mapping_of(name).icd)
                if isinstance(column, Codes)
                else terms.read(inputs[name], column, blanks)
            )
            flags = enumerate(f"{name}.{group}" for group in column.flags)
            cells |= {flag: found.take(place, 1) for place, flag in flags if flag not in absent}
        elif isinstance(column, Category):
            cells[name] = _category(inputs[name], column, blanks)
        elif isinstance(column, Flag):
            cells[name] = (inputs[name].equals(0.0) | inputs[name].equals(1.0)).where(inputs[name], np.nan)
        else:
            cells[name] = _in_range(inputs[name], column)
            for code in sorted(blanks.numbers):
                cells[name] = cells[name].equals(code).where(np.nan, cells[name])
    cells = dict.fromkeys(schema.columns, missing) | cells
    for name, rule in schema.derived.items():
        if not rule.match:
            cells[name] = _in_range(_derived(rule, schema.columns, cells), schema.columns[name])
    return graph.stack(list(cells.values()))


def _describe(column: Written, absent: bool) -> str:
    if absent:
        return "Not read, as this hospital does not record it."
    if isinstance(column, Number):
        return (
            f"From {column.range[0]:g} to {column.range[1]:g} {column.unit or ''}".strip()
            + "; NaN if missing."
        )
    if isinstance(column, Flag):
        return "1 or 0; NaN if missing."
    if isinstance(column, Category):
        return f"One of: {', '.join(column.values)}; empty if missing."
    return (
        f"{'Codes, parted by spaces or commas' if isinstance(column, Codes) else 'Text'}; empty if missing."
    )


def _in_range(cells: Tensor, column: Column) -> Tensor:
    if not isinstance(column, Number):
        return cells
    low, high = map(float, np.clip(column.range, -LARGEST, LARGEST))
    return ((cells >= low) & (cells <= high)).where(cells, np.nan)


def _category(texts: Tensor, column: Category, blanks: Blanks) -> Tensor:
    """A listed spelling is looked up. For any other, a pattern gives each bit of its place in `results`."""
    reader, (texts, places) = reader_for(column, blanks), texts.distinct()
    read = {text: reader(text) for text in (*column.values, OTHER_NAME, "0", "1", "false", "true")}
    by_pattern: dict[str, float] = {}
    for text, code in (read | {text: reader(text) for text in sorted(blanks.texts)}).items():
        if code != UNKNOWN:
            by_pattern.setdefault(cell_pattern(text), code)
    results, choices = np.unique(list(by_pattern.values()), return_inverse=True)
    choice = texts.filled(0)
    for bit in (1 << shift for shift in range(len(results).bit_length())):
        having = [pattern for pattern, at in zip(by_pattern, choices + 1, strict=True) if at & bit]
        choice = choice + matches(texts, having, f"{SPACE}*").where(bit, 0)
    loosely = texts.graph.constant([read[OTHER_NAME], *results]).take(choice)
    exactly = texts.op("LabelEncoder", keys_strings=column.values, values_int64s=range(len(column.values)))
    return (exactly < 0).where(loosely, exactly.cast(FLOAT)).take(places)


def _derived(rule: Rule, columns: Mapping[str, Column], cells: Mapping[str, Tensor]) -> Tensor:
    if rule.band:
        source = cells[rule.band]
        band = (source.column() >= rule.edges).cast(FLOAT).op("ReduceSum", [1], keepdims=0)
        return source.isnan().where(np.nan, band)
    parts = [cells[name] for name in rule.sum]
    parts += [_earned(term, columns[term.column], cells[term.column]) for term in rule.score]
    gaps = [part.isnan() for part in parts]
    # Added one by one and in order, since a sum that differs in its last bit may fall in another band.
    total = reduce(add, (gap.where(0.0, part) for gap, part in zip(gaps, parts, strict=True)))
    unknown: Tensor = reduce(and_ if rule.skip_missing else or_, gaps)
    return unknown.where(np.nan, total)


def _earned(term: Points, source: Column, cells: Tensor) -> Tensor:
    if isinstance(source, Category):
        met = reduce(or_, (cells.equals(float(source.values.index(value))) for value in term.among))
    elif isinstance(source, Flag):
        met = cells.equals(1.0)
    else:
        low = -np.inf if term.at_least is None else term.at_least
        met = (cells >= low) & (cells < (np.inf if term.below is None else term.below))
    return cells.isnan().where(np.nan, met.where(float(term.points), 0.0))
