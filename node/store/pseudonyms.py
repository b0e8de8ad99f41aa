"""Keyed hashes, which are all that a node keeps of ids and patients, and in the end of a record's values."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams.records import Records, Values

_MISSING = np.float32(np.nan).view(np.uint32)
_CELLS_AT_ONCE = 1 << 15
"""So few stay in the processor's cache."""


class Pseudonyms:
    """64 bits each. Two that collide count as one record or one patient, which errs towards privacy."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def of(self, role: Literal["id", "patient", "pair"], names: Iterable[str]) -> list[int]:
        keyed = hashlib.blake2b(key=self._secret, digest_size=8, person=role.encode())
        digests = bytearray()
        for name in names:
            each = keyed.copy()
            each.update(name.encode())
            digests += each.digest()
        hashes: list[int] = np.frombuffer(digests, "<i8").tolist()
        return hashes

    def of_records(self, records: Records, source: bytes, start: int) -> NDArray[np.int64]:
        """Each record's key. One without an id is known by its place, from `start`, in the bytes that it came
        in, of which `source` is a digest."""
        keys: NDArray[np.int64] = self.first_key(source) + np.arange(start, start + len(records))
        if records.ids is not None:
            keys[records.named] = self.of("id", records.ids[records.named])
        return keys

    def first_key(self, source: bytes) -> int:
        digest = hashlib.blake2b(source, key=self._secret, digest_size=8, person=b"source").digest()
        return int.from_bytes(digest, "little", signed=True)

    def of_values(self, values: Values) -> NDArray[np.uint64]:
        """A multilinear hash of each row, whose upper bits are the best. A row of missing cells gives 0."""
        width = values.shape[1]
        factors = np.frombuffer(hashlib.shake_256(b"values" + self._secret).digest(8 * width), "<u8")
        hashes = np.empty(len(values), np.uint64)
        step = max(1, _CELLS_AT_ONCE // width)
        for start in range(0, len(values), step):
            cells = values[start : start + step] + np.float32(0)  # -0.0 becomes 0.0
            bits = (cells.view(np.uint32) ^ _MISSING) * ~np.isnan(cells)
            bits ^= bits >> 16  # a whole number ends in zeros, which would leave the hash's lower bits empty
            hashes[start : start + step] = np.einsum("ij,j->i", bits, factors)
        return hashes

    def digests(self, values: Values) -> NDArray[np.int32]:
        """Enough to tell whether a row that comes again under its id is the same."""
        return (self.of_values(values) >> np.uint64(32)).astype(np.int32)


def digest_of(path: Path) -> bytes:
    if path.is_dir():  # Its rows are assembled from events, and each has an id.
        return b""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
