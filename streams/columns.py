"""The readings of `cells` and `moments`, applied to a whole column at once.

Each shortcut here gives exactly what the reading of one cell would. Arrays reach numpy through their buffers
because `to_numpy`, `pa.array` and `pa.scalar` import pandas, which the daemon has no other use for.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from wardmesh.streams.cells import LARGEST, Blanks, Measurement, identifier
from wardmesh.streams.moments import NO_TIME, read_moment

Cells: TypeAlias = "list[object] | pa.Array"

_MANY = 64
"""Past this many distinct texts, picking out the plain ones for Arrow to convert is quicker than Python."""
_WITNESSES = 100
_PLAIN_NUMBER = r"^-?\d{1,20}([.,]\d{1,20})?$"
_EITHER_NUMBER = r"^-?[1-9]\d{0,2}[%s]\d{3}$"
_DIGITS = r"^0*[1-9]\d*$"
_LETTERS_AND_DIGITS = r"^[\w-]*(\d[\w-]*[A-Za-z]|[A-Za-z][\w-]*\d)[\w-]*$"
_PLAIN_TIME = r"^[12]\d{3}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?$"

_Shortcut = Callable[[Any], tuple[NDArray[np.bool_], NDArray[Any]]]
"""From distinct texts to which of them it read, and their values."""


def each(
    cells: Cells, read: Callable[[object], Any], dtype: DTypeLike, shortcut: _Shortcut | None = None
) -> Any:
    """Apply `read` to a column, once for each distinct cell."""
    if isinstance(cells, list):
        with suppress(TypeError):  # A nested cell cannot be hashed.
            read = {cell: read(cell) for cell in set(cells)}.__getitem__
        return np.fromiter(map(read, cells), dtype, len(cells))
    if (codes := _single_characters(cells)) is not None:
        return _by_character(codes, read, dtype)
    distinct, places = _factorize(cells)
    table = np.empty(len(distinct) + 1, dtype)
    table[-1] = read(None)
    left = np.ones(len(distinct), bool)
    if shortcut and len(distinct) > _MANY and _is_text(distinct):
        with suppress(pa.ArrowInvalid):  # The 30th of February, say: the slow way finds which cell it is.
            done, values = shortcut(distinct)
            table[:-1][done], left = values, ~done
            distinct = distinct.filter(_mask(left))
    table[:-1][left] = np.fromiter(map(read, distinct.to_pylist()), dtype, len(distinct))
    return table.take(places)


def numbers(
    cells: Cells, reader: Measurement, decimal: str | None, points_group: bool
) -> NDArray[np.float32]:
    doubted = ",.".replace(decimal or "", "").replace("" if points_group else ".", "")

    def typed(array: Any) -> NDArray[np.float32]:
        values = _numpy(array.cast(pa.float64(), safe=False), np.float64, np.nan)
        if _is_text(array) and np.isinf(values).any():
            raise pa.ArrowInvalid("Arrow reads the word infinity, and we do not")
        single = values.clip(-LARGEST, LARGEST).astype(np.float32)
        if reader.blanks.numbers:
            single[np.isin(single, np.array(list(reader.blanks.numbers), np.float32))] = np.nan
        return single

    def shortcut(texts: Any) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
        plain = _matching(texts, _PLAIN_NUMBER)
        if doubted:
            plain &= ~_matching(texts, _EITHER_NUMBER % doubted)
        return plain, typed(pc.replace_substring(texts.filter(_mask(plain)), ",", "."))

    if not isinstance(cells, list):
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
            return typed(cells)
        if _is_text(cells) and "." not in doubted and not _mostly_single(cells):
            with suppress(pa.ArrowInvalid):
                typed(cells[:_MANY])  # Arrow is slow to fail on many cells.
                return typed(cells)
    read = partial(reader, decimal=decimal, points_group=points_group)
    values: NDArray[np.float32] = each(cells, read, np.float32, shortcut)
    return values


def identifiers(cells: Cells, blanks: Blanks) -> NDArray[np.object_]:
    def shortcut(texts: Any) -> tuple[NDArray[np.bool_], NDArray[np.object_]]:
        digits = _matching(texts, _DIGITS)
        plain = digits if digits.all() else digits | _matching(texts, _LETTERS_AND_DIGITS)
        spelt = pc.if_else(_mask(digits), pc.ascii_ltrim(texts, "0"), pc.ascii_lower(texts))
        return plain, np.array(spelt.filter(_mask(plain)).to_pylist(), object)

    if not isinstance(cells, list) and pa.types.is_integer(cells.type):
        cells = cells.cast(pa.string())
    texts: NDArray[np.object_] = each(cells, identifier, object, shortcut)
    for word in blanks.words:
        texts[texts == word] = ""
    return texts


def moments(cells: Cells, blanks: Blanks, dates: str | None) -> NDArray[np.int64]:
    def typed(array: Any) -> NDArray[np.int64]:
        zone = getattr(array.type, "tz", None)
        return _numpy(array.cast(pa.timestamp("us", zone), safe=False), np.int64, NO_TIME)

    def shortcut(texts: Any) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        plain = _matching(texts, _PLAIN_TIME) & ~_among(texts, blanks)
        return plain, typed(texts.filter(_mask(plain)))

    if not isinstance(cells, list) and (pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
        return typed(cells)
    micros: NDArray[np.int64] = each(
        cells, partial(read_moment, blanks=blanks, dates=dates), np.int64, shortcut
    )
    return micros


def distinct(cells: Cells) -> list[object]:
    """The cells, with repeats left out where that is cheap."""
    return cells if isinstance(cells, list) else list(_factorize(cells)[0].to_pylist())


def marked(cells: Cells) -> list[object]:
    """Some cells of each kind that has a point or a comma: enough to tell how a column spells numbers."""
    if isinstance(cells, list) or not _is_text(cells):
        return distinct(cells)
    either = _matching(cells, _EITHER_NUMBER % ".,")
    kinds = [_matching(cells, mark) & which for mark in (r"\.", ",") for which in (either, ~either)]
    return [cell for kind in kinds for cell in cells.filter(_mask(kind)).unique()[:_WITNESSES].to_pylist()]


def pick(cells: Cells, chosen: NDArray[np.bool_]) -> Sequence[object]:
    if isinstance(cells, list):
        return [cells[row] for row in np.flatnonzero(chosen)]
    return list(_plain(cells.filter(_mask(chosen))).to_pylist())


def _mostly_single(array: Any) -> bool:
    return pa.types.is_string(array.type) and 0 < len(array.buffers()[2] or b"") <= len(array)


def _single_characters(array: Any) -> NDArray[np.uint8] | None:
    """Each cell's one byte, or 0 if empty, where none is longer. Most columns of flags and codes are so."""
    if not _mostly_single(array):
        return None
    _, offsets, content = array.buffers()
    starts = np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset)
    lengths = starts[1:] - starts[:-1]
    if lengths.max() > 1:
        return None
    codes: NDArray[np.uint8] = np.frombuffer(content, np.uint8).take(starts[:-1], mode="clip")
    return codes * lengths.astype(np.uint8)


def _by_character(codes: NDArray[np.uint8], read: Callable[[object], Any], dtype: DTypeLike) -> Any:
    table = np.empty(256, dtype)
    for code in (0, *range(int((codes - np.uint8(1)).min()) + 1, int(codes.max()) + 1)):
        table[code] = read(chr(code) if code else None)
    return table.take(codes)


def _factorize(array: Any) -> tuple[Any, NDArray[np.int32]]:
    """The distinct cells, and each cell's place among them; a null's is -1."""
    if pa.types.is_dictionary(array.type) and len(array.dictionary) > len(array):
        array = array.dictionary_decode()
    encoded = array if pa.types.is_dictionary(array.type) else _plain(array).dictionary_encode()
    return _plain(encoded.dictionary), _numpy(encoded.indices.cast(pa.int32()), np.int32, -1)


def _plain(array: Any) -> Any:
    """As text where Python's value would differ from what a CSV file of the same table says."""
    kind = array.type
    if pa.types.is_float16(kind):
        return array.cast(pa.float64())
    if pa.types.is_float32(kind) or pa.types.is_temporal(kind) or pa.types.is_null(kind):
        return array.cast(pa.string())
    return array


def _is_text(array: Any) -> bool:
    return bool(pa.types.is_string(array.type) or pa.types.is_large_string(array.type))


def _matching(texts: Any, pattern: str) -> NDArray[np.bool_]:
    return _numpy(pc.match_substring_regex(texts, pattern).cast(pa.uint8()), np.uint8, 0).astype(bool)


def _among(texts: Any, blanks: Blanks) -> NDArray[np.bool_]:
    """Which texts are dates, such as 1900-01-01, that the schema lists as missing."""
    dates = [text.replace("t", "T") for text in blanks.texts if text[:4].isdigit() and text[4:5] == "-"]
    return _matching(texts, "^(" + "|".join(rf"\Q{date}\E" for date in dates) + ")$")


def _mask(chosen: NDArray[np.bool_]) -> Any:
    bits = pa.py_buffer(np.packbits(chosen, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(chosen), [None, bits])


def _numpy(array: Any, dtype: DTypeLike, null: float) -> NDArray[Any]:
    if array.null_count == len(array):
        return np.full(len(array), null, dtype)
    validity, content = array.buffers()[:2]
    end = array.offset + len(array)
    values = np.frombuffer(content, dtype, end)[array.offset :]
    if not array.null_count:
        return values
    valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=end, bitorder="little")[array.offset :]
    return np.where(valid.view(bool), values, null)
