"""JSON Lines, with one object to a line, and a small file that is one JSON list."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pydantic_core import from_json

from wardmesh.streams.checked import Refusal
from wardmesh.streams.errors import InputError
from wardmesh.streams.formats.text import MAX_LINE, Text
from wardmesh.streams.parsing.cells import spelling
from wardmesh.streams.parsing.tables import MAX_WIDTH, Block, KeyedRows, RawTable, field_names, header_key
from wardmesh.streams.schema import Schema

MAX_LIST_BYTES = 32 << 20
MAX_LIST_OBJECTS = 1_000_000
"""Lists among them. An empty one takes 3 bytes in the file and over 60 in memory."""


def json_lines_table(text: Text, schema: Schema | None) -> RawTable:
    _require_records(text)
    names = _names(text, schema)

    def blocks(places: Sequence[int]) -> Iterator[Block]:
        keyed = KeyedRows(schema, [names[place] for place in places])
        for numbered, progress in _objects(text):
            for block in keyed.blocks(numbered, progress):
                cells = dict(zip(places, block.cells.values(), strict=True))
                yield replace(block, cells=cells, broken=list(map(_with_cause, block.broken)))

    return RawTable(str(text.path), names, blocks, encoding=text.encoding)


def _require_records(text: Text) -> None:
    """A whole table in one object, as pandas writes it, would pass for one record of unknown values."""
    line = text.start(MAX_LINE).lstrip().partition("\n")[0].rstrip()
    first = _decode(line) if line.startswith("{") else None
    nested = isinstance(first, dict) and first and all(isinstance(v, list | dict) for v in first.values())
    if nested or (isinstance(first, str) and line.endswith(("{", "["))):
        raise InputError(
            f"{text.path}: it is one large JSON object; write a list of records, or one record to a line "
            '(in pandas, orient="records")'
        )


def _names(text: Text, schema: Schema | None) -> list[str]:
    """Writers leave out empty fields, so a column may first show far down."""
    lacking = set(map(header_key, field_names(schema))) if schema else {" "}  # Never found: read it all.
    names: dict[str, str] = {}
    for numbered, _ in _objects(text):
        for key in {key: None for _, row in numbered if isinstance(row, dict) for key in row}:
            names.setdefault(spelling(key), key)
        if lacking <= set(map(header_key, names)) or len(names) > MAX_WIDTH:
            break
    return list(names.values())


def _objects(text: Text) -> Iterator[tuple[Iterable[tuple[int, object]], float]]:
    if text.start(100).lstrip().startswith("["):
        yield enumerate(_whole_list(text), 1), 1.0
        return
    first = 1
    for piece, progress in text.pieces():
        lines = enumerate(piece.split("\n"), first)
        yield [(number, _decode(line)) for number, line in lines if line.strip()], progress
        first += piece.count("\n")


def _whole_list(text: Text) -> list[object]:
    whole = text.start(MAX_LIST_BYTES)
    content = _decode(whole) if whole.count("{") + whole.count("[") <= MAX_LIST_OBJECTS else None
    if not isinstance(content, list):
        raise InputError(
            f"{text.path}: not a valid JSON list of at most {MAX_LIST_BYTES >> 20} MiB and "
            f"{MAX_LIST_OBJECTS:,} objects; write one object to a line"
        )
    return content


def _with_cause(refusal: Refusal) -> Refusal:
    """For a line that is not JSON, the parser's reason, which quotes nothing."""
    try:
        if isinstance(line := refusal.cells.get("text"), str):
            from_json(line)
    except ValueError as error:
        cause = re.sub(r"line \d+ column", "character", str(error)).replace("EOF", "it ends")
        return replace(refusal, reason=f"it is not valid JSON: {cause}")
    return refusal


def _decode(line: str) -> object:
    try:
        return from_json(line)
    except ValueError:
        return line
