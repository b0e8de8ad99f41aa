"""Lists of codes, such as diagnoses, into a flag for each of the schema's groups.

Letter case, dots and hyphens do not count, and any other punctuation or space parts two codes.

A few V and E codes are in both ICD-9 and ICD-10: V43.4 is a replaced blood vessel or a car accident. That
matters only to the built-in indices. The mapping's `icd` settles it, or else the record's other codes do, or
else the code is taken for what it more often is: a V code for ICD-9, and an E code for ICD-10.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardmesh.streams.parsing import columns
from wardmesh.streams.parsing.cells import UNKNOWN, Blanks
from wardmesh.streams.schema import Codes
from wardmesh.streams.schema.comorbidities import CONDITIONS, INDICES, expand

_SPACED = bytes(byte if re.match(rb"[\w.-]", bytes([byte])) else ord(" ") for byte in range(256)).upper()
_ICD_9 = re.compile(r"\d{1,3}(\.\d{0,2})?|\d{4,5}(\.0)?|E\d{3}\.\d")
_EITHER = re.compile(r"V\d\d(\.?\d{1,2})?|E[089]\d\d\d?")
_ICD_10 = re.compile(r"[A-Z]\d[\dA-Z]\.?[\dA-Z]{0,4}")
_GIVEN, _ICD, _ONLY_9, _ONLY_10 = 1, 2, 4, 8
"""What a code shows of its record, as bits."""
_NO_CODES = "_"
"""Stands for an empty list, which unlike an empty cell says that there are none."""
_MOST_KEPT = 200_000
_LONGEST = 200


def plain(code: str) -> str:
    """Without dots, and mended where a spreadsheet took it for a number: 38.9 is 0389, and 4280.0 is 4280."""
    head, dot, tail = code.upper().strip(" .-").partition(".")
    if dot and head.isdecimal():
        head, tail = head.zfill(3), "" if len(head) > 3 and tail == "0" else tail
    return (head + tail).replace(".", "").replace("-", "")


class Groups:
    """Which groups a code is in, as a bit for each."""

    def __init__(self, groups: Iterable[Collection[str]]) -> None:
        self._whole, self._starts = defaultdict[str, int](int), defaultdict[str, int](int)
        for place, patterns in enumerate(groups):
            for pattern in patterns:
                starts = expand(pattern) or [plain(pattern[:-1])] * pattern.endswith("*")
                for code in starts or [plain(pattern)]:
                    (self._starts if starts else self._whole)[code] |= 1 << place
        self._lengths = sorted(set(map(len, self._starts)))

    @classmethod
    def of_prefixes(cls, groups: Iterable[Collection[str]]) -> "Groups":
        return cls([f"{prefix}*" for prefix in prefixes] for prefixes in groups)

    def __call__(self, code: str) -> int:
        code = plain(code)
        found = self._whole.get(code, 0)
        for length in self._lengths:
            found |= self._starts.get(code[:length], 0)
        return found


class CodeReader:
    """Each distinct code is looked up once, and becomes a few 64-bit words that are joined by record.

    The first word has what the code shows. The others have its groups; under an index, one word as ICD-9, one
    as ICD-10, and one as whichever is likelier.
    """

    def __init__(self, column: Codes, blanks: Blanks, version: int | None) -> None:
        self._count, self._version = len(column.flags), version
        self._own = Groups(column.groups.values())
        self._by_version = column.index and [
            Groups.of_prefixes(CONDITIONS[name].prefixes(each) for name in INDICES[column.index])
            for each in (9, 10)
        ]
        self._words = 4 if column.index else 2 + (self._count - 1) // 64
        spelt = [text.encode().translate(_SPACED).decode().split() for text in blanks.texts]
        self._blanks = {"", *(words[0] for words in spelt if len(words) == 1)}
        self._blank_parts = {word for words in spelt for word in words}
        """As the N and the A of N/A."""
        self._known = _Known(self._look_up)

    def __call__(self, texts: Any) -> NDArray[np.float32]:
        """A row for each group, and a column for each of the texts."""
        if not len(texts):
            return np.empty((self._count, 0), np.float32)
        lists = pc.ascii_split_whitespace(_spaced(texts))
        codes, places = columns.factorize(lists.values)
        words = b"".join(map(self._known.__getitem__, codes.to_pylist()))
        table = np.frombuffer(words, "<u8").reshape(-1, self._words)
        starts = columns.to_numpy(lists.offsets, np.int32, 0)[:-1]
        shown, *found = (np.bitwise_or.reduceat(word.take(places), starts) for word in table.T.copy())
        if self._by_version:
            version = shown & (_ONLY_9 | _ONLY_10)
            found = [np.select([version == _ONLY_9, version == _ONLY_10], found[:2], found[2])]
        packed = np.ascontiguousarray(np.column_stack(found).view(np.uint8).T)
        flags = np.unpackbits(packed, axis=0, count=self._count, bitorder="little").astype(np.float32)
        if self._by_version:
            flags[:, shown & _ICD == 0] = UNKNOWN
        flags[:, shown & _GIVEN == 0] = np.nan
        return flags

    def _look_up(self, code: str) -> bytes:
        if code in self._blanks or code.removesuffix(".0") in self._blanks:
            return bytes(8 * self._words)
        shown, found = self._in_index(code.strip(".-")) if self._by_version else (0, self._own(code))
        if found or code not in self._blank_parts:
            shown |= _GIVEN
        return (shown | found << 64).to_bytes(8 * self._words, "little")

    def _in_index(self, code: str) -> tuple[int, int]:
        assert self._by_version
        if _ICD_9.fullmatch(code):
            shown, versions = _ONLY_9, (9, 9, 9)
        elif _EITHER.fullmatch(code):
            likelier = 9 if code[0] == "V" else 10
            shown, versions = 0, (self._version,) * 3 if self._version else (9, 10, likelier)
        elif _ICD_10.fullmatch(code):
            shown, versions = _ONLY_10, (10, 10, 10)
        else:
            return _ICD * (code == _NO_CODES), 0
        found = {each: self._by_version[each - 9](code.zfill(3)) for each in set(versions)}
        return shown | _ICD, sum(found[each] << 64 * place for place, each in enumerate(versions))


class _Known(dict[str, bytes]):
    """A bounded cache, at half the cost of `lru_cache` for each hit."""

    def __init__(self, look_up: Callable[[str], bytes]) -> None:
        self._look_up = look_up

    def __missing__(self, code: str) -> bytes:
        if len(self) > _MOST_KEPT:
            self.clear()
        self[code] = found = self._look_up(code[:_LONGEST])
        return found


def _spaced(texts: Any) -> Any:
    """In capitals, with a space for each separator. A null becomes the empty text."""
    for empty in ("[]", "{}"):
        if columns.holds(texts, empty.encode()):
            texts = pc.replace_substring(texts, empty, _NO_CODES)
    _, offsets, content = columns.without_nulls(texts).buffers()
    spaced = pa.py_buffer(content.to_pybytes().translate(_SPACED) if content else b"")
    return pa.StringArray.from_buffers(len(texts), offsets, spaced)
