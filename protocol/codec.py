"""Plain values and numpy arrays as msgpack. Decoding builds data and never runs code."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgpack
import numpy as np

from wardmesh.protocol.errors import Malformed

MAX_ITEMS = 500_000
"""In all the lists and maps of a peer's message; a tensor is one item. One byte can cost 70 in memory."""
MAX_DEPTH = 32

_TENSOR, _BIG_INTEGER = 1, 2
_NUMERIC = {"|b1", "|i1", "|u1", *(f"<{kind}{size}" for kind in "iuf" for size in (2, 4, 8))}


def pack(value: object) -> bytes:
    """The same bytes for the same value. Maps keep their order, and tuples become lists."""
    packed: bytes = msgpack.packb(value, default=_extend)
    return packed


def unpack(data: bytes | memoryview, *, trusted: bool = False, max_items: int = MAX_ITEMS) -> Any:
    """Read what `pack` wrote, or raise `Malformed`. Only our own store is `trusted` to be within bounds."""
    try:
        if trusted:
            return msgpack.unpackb(data, ext_hook=partial(_restore, trusted=True), strict_map_key=False)
        return _unpack_bounded(data, max_items)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise Malformed(f"not valid msgpack ({type(error).__name__})") from None


def _extend(value: object) -> object:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        array = value.astype(value.dtype.newbyteorder("<"), copy=False)
        described = msgpack.packb([array.dtype.str, array.shape])
        return msgpack.ExtType(_TENSOR, bytes([len(described)]) + described + array.tobytes())
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int):  # over 64 bits, as in a random generator's state
        return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"cannot pack {type(value).__name__}: only plain values and arrays without objects")


def _restore(code: int, data: bytes, *, trusted: bool = False) -> object:
    if code == _BIG_INTEGER and (trusted or len(data) <= 128):
        return int.from_bytes(data, signed=True)
    if code != _TENSOR or not data:
        raise Malformed("an unknown msgpack extension")
    start = 1 + data[0]
    dtype, shape = msgpack.unpackb(data[1:start])
    if not trusted and dtype not in _NUMERIC:
        raise Malformed("a tensor that does not hold plain numbers")
    if not all(type(size) is int and size >= 0 for size in shape):
        raise Malformed("a tensor with an impossible shape")
    array = np.frombuffer(data, dtype, offset=start).reshape(shape)
    if not trusted and array.dtype.kind == "f" and not np.isfinite(array).all():
        raise Malformed("a tensor that is not finite")
    # A boolean's byte can be other than 0 or 1, which numpy's arithmetic does not expect.
    return array.view(np.uint8).astype(bool) if array.dtype.kind == "b" else array.copy()


def _unpack_bounded(data: bytes | memoryview, max_items: int) -> Any:
    left = max_items

    def spend(items: int) -> None:
        nonlocal left
        left -= items
        if left < 0:
            raise Malformed(f"over {max_items:,} items; send long lists as tensors")

    def container(items: Any) -> Any:
        spend(len(items) + 1)
        return items

    def extension(code: int, content: bytes) -> object:
        spend(10)  # a tensor takes as long to build as many plain items
        return _restore(code, content)

    longest = min(max_items, len(data))
    value = msgpack.unpackb(
        data,
        ext_hook=extension,
        list_hook=container,
        object_hook=container,
        max_array_len=longest,
        max_map_len=longest,
        strict_map_key=False,
    )
    _check([value], MAX_DEPTH)
    return value


def _check(items: Any, depth: int) -> None:
    if depth < 0:
        raise Malformed(f"nested more than {MAX_DEPTH} deep")
    for item in items:
        kind = type(item)
        if kind is list:
            _check(item, depth - 1)
        elif kind is dict:
            if not all(type(key) in (str, int, bytes) for key in item):
                raise Malformed("a map whose key is not text or a whole number")
            _check(item.values(), depth - 1)
        elif kind is float and not math.isfinite(item):
            raise Malformed("a number that is not finite")
        elif kind is msgpack.Timestamp:
            raise Malformed("an unknown msgpack extension")
