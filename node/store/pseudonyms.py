"""Keyed hashes, which are all that a node keeps of ids and patients."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams.records import Records


class Pseudonyms:
    """64 bits each. Two that collide count as one record or one patient, which errs towards privacy."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def of(self, role: Literal["id", "patient"], names: Iterable[str]) -> list[int]:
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
        first = hashlib.blake2b(source, key=self._secret, digest_size=8, person=b"source").digest()
        keys: NDArray[np.int64] = np.frombuffer(first, "<i8") + np.arange(start, start + len(records))
        if records.ids is not None:
            keys[records.named] = self.of("id", records.ids[records.named])
        return keys


def digest_of(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
