"""Block-diagonal matrices, which bound every cost that would grow with the square of the features.

The features are cut into consecutive blocks of one size, and entries between blocks are taken to be 0.
"""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.encoding import Floats, Indices

T = TypeVar("T", bound=np.generic)

_DENSE_VALUES = 1 << 22  # matrices of up to 16 MiB together stay whole
_BLOCKED_VALUES = 1 << 19  # larger ones are cut to about 2 MiB
_BLOCK_SIZES = (8, 128)  # the fewest that hold a number's even bins, and the most that stay in cache


def block_size(outputs: int, width: int) -> int:
    """All features together where that fits, which is never above 1,024, else fewer."""
    if max(outputs, 4) * width**2 <= _DENSE_VALUES:
        return width
    return int(np.clip(_BLOCKED_VALUES // (outputs * width), *_BLOCK_SIZES))


def to_blocks(array: NDArray[T], size: int) -> NDArray[T]:
    """Split the last axis into blocks, the last one filled up with zeros."""
    if short := -array.shape[-1] % size:
        array = np.concatenate([array, np.zeros((*array.shape[:-1], short), array.dtype)], axis=-1)
    return array.reshape(*array.shape[:-1], array.shape[-1] // size, size)


def rows_to_blocks(array: NDArray[T], size: int) -> NDArray[T]:
    """A copy with the first axis split into blocks, the last one filled up with zeros."""
    blocks = np.empty((-(-len(array) // size) * size, *array.shape[1:]), array.dtype)
    blocks[: len(array)], blocks[len(array) :] = array, 0
    return blocks.reshape(len(blocks) // size, size, *array.shape[1:])


def regroup(matrices: Floats, sources: Indices, size: int) -> Floats:
    """The matrices over other features, each at its place among the old or -1, in blocks of `size`."""
    if matrices.shape[-3] == 1 and size == len(sources) and (sources == np.arange(size)).all():
        return matrices[..., :size, :size]
    block, place = np.divmod(to_blocks(sources + 1, size) - 1, matrices.shape[-1])
    kept = (block[:, :, None] == block[:, None, :]) & (block[:, :, None] >= 0)
    return np.asarray(matrices[..., block[:, :, None], place[:, :, None], place[:, None, :]] * kept)


def times(matrices: Floats, vectors: Floats) -> Floats:
    """Each output's block-diagonal matrix times that output's vector."""
    product = matrices @ to_blocks(vectors, matrices.shape[-1])[..., None]
    return product.reshape(len(vectors), -1)[:, : vectors.shape[1]]
