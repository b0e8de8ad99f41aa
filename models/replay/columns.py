"""The columns that a generator or a memory covers, and how they travel with it."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache

from wardmesh.models.encoding import Encoding
from wardmesh.streams.records import Records, translate
from wardmesh.streams.schema import Schema

_CHUNK_VALUES = 1 << 21


def recorded(schema: Schema, absent: frozenset[str]) -> Schema:
    """The schema without the columns that a hospital lacks, which is then just another revision."""
    columns = {name: column for name, column in schema.columns.items() if name not in absent}
    return schema.model_copy(update={"columns": columns or schema.columns})


def describe(schema: Schema) -> str:
    return schema.model_dump_json(include={"name", "label", "classes", "columns"}, exclude_none=True)


@lru_cache(maxsize=8)
def encoding_of(description: str) -> Encoding:
    return Encoding(Schema.model_validate(json.loads(description)))


def pieces(chunks: Iterable[Records], source: Schema, encoding: Encoding) -> Iterator[Records]:
    """The same records under `encoding`'s schema, in pieces whose features take a few megabytes."""
    rows = max(512, _CHUNK_VALUES // (encoding.width * len(source.classes)))
    for chunk in chunks:
        for start in range(0, len(chunk), rows):
            piece = chunk[start : start + rows]
            yield Records(translate(piece.values, source, encoding.schema), piece.labels)
