"""Says better why a column was held, where its cells or the mapping show the cause."""

import re

from wardmesh.streams.parsing import columns
from wardmesh.streams.parsing.cells import Blanks, spelling
from wardmesh.streams.parsing.compiled import CompiledSchema, Places
from wardmesh.streams.parsing.plausibility import Held
from wardmesh.streams.parsing.tables import RawTable

PAIR = re.compile(r"\d[\d.,]* ?/ ?\d[\d.,]*\D*")


def with_cause(held: Held, rules: CompiledSchema, places: Places, table: RawTable) -> Held:
    schema, name = rules.schema, held.column
    if (source := schema.list_of(name)) and source in places:
        return Held(
            f"{table.source}: column {source!r}: most of its cells have no ICD-9 or ICD-10 code; export the "
            'codes and not their names, or list a spelling of "missing" under `missing`',
            source,
        )
    if name not in places:
        return held
    entry, theirs = schema.mapping_of(name), table.names[places[name][0]].strip()
    if (
        schema.columns[name].type == "number"
        and not entry.part
        and holds_pairs(table, places[name][0], rules.blanks)
    ):
        return Held(
            f"{table.source}: column {theirs!r} holds two numbers in a cell, as 120/80 does; split it in a "
            f'mapping, with {name} = {{ from = "{theirs}", part = 1 }} under [columns], or part = 2',
            name,
        )
    if name in rules.mapped:
        return Held(f"{held}. The mapping reads it from {theirs!r}, so check that entry first", name)
    return Held(f"{held}. A mapping can do that as the file is read: see `wardmesh mapping draft`", name)


def holds_pairs(table: RawTable, place: int, blanks: Blanks) -> bool:
    """Whether most of the distinct cells are two numbers."""
    for block in table.blocks([place]):
        if texts := {
            text for text in map(spelling, columns.distinct(block.cells[place])) if text not in blanks
        }:
            return 2 * sum(bool(PAIR.fullmatch(text)) for text in texts) > len(texts)
    return False
