"""Parquet.

Its encodings store a repeated value once, so a tiny file can stand for gigabytes. What the cells unpack to is
counted as they are read, and so few rows are read at a time that no single read can exhaust memory.
"""

import io
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from wardmesh.streams.errors import InputError
from wardmesh.streams.formats.text import MAX_EXPANSION, require_plausible_size
from wardmesh.streams.parsing.tables import Block, RawTable, block_rows

_CELL_BYTES = 4
_BLOCK_BYTES = 16 << 20

# Field numbers, and one type, of parquet.thrift.
_ROW_GROUPS, _CHUNKS, _METADATA = 4, 1, 3
_TYPE, _PATH, _CELLS, _PACKED_CHUNK, _DATA_START, _DICTIONARY_START = 1, 3, 5, 7, 9, 11
_UNPACKED_PAGE, _PACKED_PAGE, _DICTIONARY, _VALUES = 2, 3, 7, 1
_BYTE_ARRAY = 6

_Struct = dict[int, Any]


def parquet_table(path: Path) -> RawTable:
    with pq.ParquetFile(path) as file:
        fields, total, size = file.schema_arrow, file.metadata.num_rows, path.stat().st_size
        leaves = [file.schema.column(n).path for n in range(len(file.schema))]
    lists = {place for place, field in enumerate(fields) if _is_flat_list(field.type)}
    nested = {place for place, field in enumerate(fields) if pa.types.is_nested(field.type)}

    def blocks(places: Sequence[int]) -> Iterator[Block]:
        if unreadable := (nested - lists).intersection(places):
            name = fields[min(unreadable)].name
            raise InputError(f"{path}: column {name!r} is nested; give it one value or list a row")
        names, done = [fields[place].name for place in places], 0
        paged, largest = _page_sizes(path, names)
        require_plausible_size(path, max(paged, _CELL_BYTES * total * len(names)), size)
        longest_row = sum(_longest(fields[place], largest) for place in places)
        at_once = max(_BLOCK_BYTES, size * MAX_EXPANSION // 4)
        step = min(block_rows(len(names)), at_once // max(longest_row, 1) or 1)
        # One row's list may repeat a long text without end, so its texts stay packed until they are counted.
        listed = tuple(f"{fields[place].name}." for place in lists.intersection(places))
        with open_parquet(path, [leaf for leaf in leaves if leaf.startswith(listed)]) as file:
            batches = file.iter_batches(step, columns=list(dict.fromkeys(names)), use_threads=False)
            for group in _grouped(batches, block_rows(len(names)), path, size):
                batch = group[0] if len(group) == 1 else pa.concat_batches(group)
                rows = np.arange(done, done + len(batch)) + 1
                done += len(batch)
                cells = {place: _column(batch, fields.names, place) for place in places}
                yield Block(cells, rows, progress=done / max(total, done, 1))

    return RawTable(str(path), fields.names, blocks, nested=nested)


def open_parquet(path: Path, packed: Sequence[str] = ()) -> Any:
    """Without these two settings a whole row group is held in memory, and a file may be a single one."""
    return pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False, read_dictionary=packed or None)


def _column(batch: Any, names: list[str], place: int) -> Any:
    """Columns that the schema does not name may share a name."""
    alike = batch.schema.get_all_field_indices(names[place])
    column = batch.column(alike[names[:place].count(names[place]) if len(alike) > 1 else 0])
    return column.to_pylist() if _is_flat_list(column.type) else column


def _is_flat_list(kind: Any) -> bool:
    """As a column of codes may be."""
    return (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and not pa.types.is_nested(
        kind.value_type
    )


def _longest(field: Any, largest_pages: Counter[str]) -> int:
    """A bound on the bytes of one cell. Arrow leaves a dictionary packed if the file was written from one."""
    kind = getattr(field.type, "storage_type", field.type)
    if pa.types.is_fixed_size_binary(kind):
        return int(kind.byte_width)
    return 0 if pa.types.is_dictionary(kind) else largest_pages[field.name]


def _grouped(batches: Iterator[Any], rows: int, path: Path, size: int) -> Iterator[list[Any]]:
    """Group small batches into blocks, and refuse a file that unpacks to too much."""
    waiting: list[Any] = []
    unpacked = given = count = 0
    for batch in batches:
        unpacked += _unpacked(batch)
        require_plausible_size(path, unpacked, size)
        waiting.append(batch)
        count += len(batch)
        if count >= rows or unpacked - given >= _BLOCK_BYTES:
            yield waiting
            waiting, given, count = [], unpacked, 0
    if waiting:
        yield waiting


def _unpacked(batch: Any) -> int:
    """Its bytes, with each dictionary's values written out."""
    total: int = _CELL_BYTES * batch.num_rows * batch.num_columns
    for column in batch.columns:
        if _is_flat_list(column.type):
            column = column.flatten()
            total += _CELL_BYTES * len(column)
        if pa.types.is_dictionary(column.type):
            total += pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
        elif not pa.types.is_primitive(column.type):
            total += column.get_total_buffer_size()
    return total


def _page_sizes(path: Path, names: Collection[str]) -> tuple[int, Counter[str]]:
    """The unpacked bytes of these columns, and the largest page of each that holds text.

    They come from the pages' own headers, which Arrow trusts whatever the footer says. Headers and footer are
    Thrift structures in the compact protocol, parsed here because Arrow's Python view of a damaged footer's
    columns ends the process.
    """
    total, largest, wanted = 0, Counter[str](), {name.encode(): name for name in names}
    with path.open("rb") as file:
        try:
            end = file.seek(-8, os.SEEK_END)
            length = int.from_bytes(file.read(4), "little")
            file.seek(end - length)
            groups = _struct(io.BytesIO(file.read(length)))[_ROW_GROUPS]
            chunks = [chunk[_METADATA] for group in groups for chunk in group[_CHUNKS]]
            if sum(abs(chunk[_PACKED_CHUNK]) for chunk in chunks) > end:
                raise ValueError("the columns overlap")
            for chunk in chunks:
                if chunk[_CELLS] and (name := wanted.get(chunk[_PATH][0])):
                    sizes = list(_pages(file, chunk))
                    total += max(sum(sizes), _CELL_BYTES * chunk[_CELLS])
                    if chunk[_TYPE] == _BYTE_ARRAY:
                        largest[name] = max([largest[name], *sizes])
        except (LookupError, TypeError, ValueError, RecursionError, OSError):
            raise EOFError("a damaged footer or page header") from None
    return total, largest


def _pages(file: IO[bytes], chunk: _Struct) -> Iterator[int]:
    start = file.seek(min(chunk[_DATA_START], chunk.get(_DICTIONARY_START) or chunk[_DATA_START]))
    while file.tell() < start + chunk[_PACKED_CHUNK]:
        header = _struct(file)
        unpacked, packed = header[_UNPACKED_PAGE], header[_PACKED_PAGE]
        if min(unpacked, packed) < 0 or (_DICTIONARY in header and header[_DICTIONARY][_VALUES] > unpacked):
            raise ValueError("an impossible size")
        file.seek(packed, os.SEEK_CUR)
        yield max(unpacked, packed)


def _struct(file: IO[bytes]) -> _Struct:
    fields, number = {}, 0
    while head := file.read(1)[0]:
        step, kind = divmod(head, 16)
        number = number + step if step else _value(file, 4)
        fields[number] = kind == 1 if kind in (1, 2) else _value(file, kind)
    return fields


def _value(file: IO[bytes], kind: int) -> Any:
    match kind:
        case 1 | 2 | 3:  # A byte, or a truth value in a list
            return file.read(1)[0]
        case 4 | 5 | 6:  # An integer, with its sign in the lowest bit
            coded = _varint(file)
            return (coded >> 1) ^ -(coded & 1)
        case 7:  # A double
            return file.read(8)
        case 8:  # Bytes. Only short ones matter here.
            length = _varint(file)
            return file.read(length) if length < 1 << 16 else file.seek(length, os.SEEK_CUR)
        case 9 | 10:  # A list or a set
            length, inner = divmod(file.read(1)[0], 16)
            if length == 15 and (length := _varint(file)) > 1_000_000:
                raise ValueError("a longer list than Arrow allows")
            return [_value(file, inner) for _ in range(length)]
        case 12:
            return _struct(file)
    raise ValueError("no such type in a Parquet file")


def _varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 63, 7):
        byte = file.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    return number | file.read(1)[0] << 63
