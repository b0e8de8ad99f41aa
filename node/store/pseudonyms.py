"""Keyed hashes, which are all that a node keeps of ids and patients."""

import hashlib
from collections.abc import Iterable
from typing import Literal

import numpy as np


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

    def of_rows(self, source: bytes, start: int, count: int) -> list[int]:
        """For rows without ids: the same bytes sent again give the same keys."""
        first = hashlib.blake2b(source, key=self._secret, digest_size=8, person=b"source").digest()
        keys: list[int] = (np.frombuffer(first, "<i8") + np.arange(start, start + count)).tolist()
        return keys
