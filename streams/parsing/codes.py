"""Lists of codes, such as diagnoses, into a flag for each of the schema's groups.

Letter case, dots and hyphens do not count, and any other punctuation or space parts two codes.

A few V and E codes are in both ICD-9 and ICD-10: V43.4 is a replaced blood vessel or a car accident. That
matters only to the built-in indices. The mapping's `icd` settles it, or else the record's other codes do, or
else the code is taken for what it more often is: a V code for ICD-9, and an E code for ICD-10.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardmesh.streams.parsing import columns
from wardmesh.streams.parsing.cells import UNKNOWN, Blanks
from wardmesh.streams.schema import Codes
from wardmesh.streams.schema.comorbidities import CONDITIONS, expand

CODE = re.compile(r"[\w.-]+", re.ASCII)
SHAPES = (
    r"\d{1,3}(?:\.\d{0,2})?|\d{4,5}(?:\.0)?|E\d{3}\.\d",
    r"V\d\d(?:\.?\d{1,2})?|E[089]\d\d\d?",
    r"[A-Z]\d[\dA-Z]\.?[\dA-Z]{0,4}",
)
"""Of ICD-9, of both revisions, and of ICD-10. `models/export/codes.py` restates these rules for ONNX."""
_SHAPES = re.compile("|".join(f"({shape})" for shape in SHAPES))
_GIVEN, _ICD, _ONLY_9, _ONLY_10, _IF_9, _IF_10 = (1 << bit for bit in range(6))
"""What a code shows. With one of the last two, its groups hold only if it is of that revision."""
_NO_CODES = "_"
"""Stands for an empty list, which unlike an empty cell says that there are none."""
_LONGEST = 200
_MOST_KEPT = 200_000
_ROWS_AT_ONCE = 1 << 15
"""With many more, every step's arrays are fresh pages from the system, which doubles the time."""
_TABLE_BITS = 19
"""The hash table has so many bits of address for its words, which with their keys take 8 MiB at most."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""The multiplier of Fibonacci hashing."""

_Places = NDArray[np.intp]
_Mask = NDArray[np.bool_]
_Words = NDArray[np.uint64]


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
        # 496.0 is also how a column of numbers with gaps in it spells 496.
        found = self._whole.get(code[:-2], 0) if code.endswith(".0") and code[:-2].isdecimal() else 0
        code = plain(code)
        found |= self._whole.get(code, 0)
        for length in self._lengths:
            found |= self._starts.get(code[:length], 0)
        return found


class CodeReader:
    """A code becomes a byte for what it shows and a bit for each group, which are then joined by record.

    Python looks at each distinct code once. After that, one of up to eight bytes is found as an integer in a
    hash table of arrays, several times as fast as Arrow could split and compare the texts.
    """

    def __init__(self, column: Codes, blanks: Blanks, version: int | None) -> None:
        self._count, self._version = len(column.flags), version
        self._own = Groups(column.groups.values())
        self._by_version = {
            each: Groups.of_prefixes(CONDITIONS[name].prefixes(each) for name in column.flags)
            for each in ((9, 10) if column.index else ())
        }
        spelt = [CODE.findall(text.upper()) for text in blanks.texts]
        self._blanks = {words[0] for words in spelt if len(words) == 1}
        self._blank_parts = {word for words in spelt for word in words}
        """As the N and the A of N/A."""
        self._width = 1 + (self._count + 7) // 64
        self._known: dict[bytes, bytes] = {}
        self._slot_bits = _TABLE_BITS - (self._width - 1).bit_length()
        self._table = np.zeros((1 << self._slot_bits, 1 + self._width), np.uint64)
        """A code's key stands beside its words, so that both are one read from memory."""
        self._lock = threading.Lock()

    def __call__(self, texts: Any, flags: NDArray[np.float32]) -> None:
        """Fill `flags`, which has a row for each of the texts and a column for each group."""
        for start in range(0, len(texts), _ROWS_AT_ONCE):
            self._fill(texts[start : start + _ROWS_AT_ONCE], flags[start : start + _ROWS_AT_ONCE])

    def _fill(self, texts: Any, flags: NDArray[np.float32]) -> None:
        content, cells = _bytes_of(texts)
        starting, ending = _bounds(content, cells)
        with self._lock:
            words = self._words(content, np.flatnonzero(starting), np.flatnonzero(ending))
        firsts = _count_before(starting, cells)
        joined = _joined(words, firsts)
        if self._by_version:
            shown = joined[:, 0]
            versions = shown & (_ONLY_9 | _ONLY_10)
            ruled_out = (versions == _ONLY_9) * np.uint64(_IF_10) | (versions == _ONLY_10) * np.uint64(_IF_9)
            if (shown & ruled_out).any():
                words[words[:, 0] & np.repeat(ruled_out, np.diff(firsts)) != 0] = 0
                joined = _joined(words, firsts)
        bits = np.unpackbits(joined.view(np.uint8), bitorder="little").reshape(len(joined), 64 * self._width)
        flags[:] = bits[:, 8 : 8 + self._count]
        if self._by_version:
            flags[joined[:, 0] & _ICD == 0] = UNKNOWN
        flags[joined[:, 0] & _GIVEN == 0] = np.nan

    def _words(self, content: NDArray[np.uint8], starts: _Places, ends: _Places) -> _Words:
        """A row for each code."""
        spare = (64 - 8 * (ends - starts)).view(np.uint64)
        # Eight bytes from each start, less those past the end. A longer code shifts out whole, and leaves 0.
        keys = np.ndarray(len(content) - 7, "<u8", content, strides=(1,))[starts] << spare
        slots = (keys * _GOLDEN >> np.uint64(64 - self._slot_bits)).view(np.int64)
        rows: _Words = self._table.take(slots, axis=0)
        words, new = rows[:, 1:], np.flatnonzero((rows[:, 0] != keys) | (keys == 0))
        if new.size:
            codes, places = columns.factorize(_slices(content, starts[new], ends[new]))
            found = b"".join([self._known.get(code) or self._look_up(code) for code in codes.to_pylist()])
            words[new] = np.frombuffer(found, "<u8").reshape(-1, self._width).take(places, axis=0)
            # Of the codes that share a slot one is kept, and only its own words may go with it.
            self._table[slots[new], 0] = keys[new]
            kept = new[self._table[slots[new], 0] == keys[new]]
            self._table[slots[kept], 1:] = words[kept]
        return words

    def _look_up(self, written: bytes) -> bytes:
        code, shown, groups = written[:_LONGEST].decode().upper(), 0, 0
        if code not in self._blanks and code.removesuffix(".0") not in self._blanks:
            shown, groups = self._in_index(code.strip(".-")) if self._by_version else (0, self._own(code))
            shown |= _GIVEN * bool(groups or code not in self._blank_parts)
        if len(self._known) > _MOST_KEPT:
            self._known.clear()
        self._known[written[:_LONGEST]] = found = (shown | groups << 8).to_bytes(8 * self._width, "little")
        return found

    def _in_index(self, code: str) -> tuple[int, int]:
        if not (shape := _SHAPES.fullmatch(code)):
            return _ICD * (code == _NO_CODES), 0
        if shape[2]:  # The indices have such V codes only for ICD-9, and such E codes only for ICD-10.
            version, shown = (9, _IF_9) if code[0] == "V" else (10, _IF_10)
            version, shown = (self._version, 0) if self._version else (version, shown)
        else:
            version, shown = (9, _ONLY_9) if shape[1] else (10, _ONLY_10)
        groups = self._by_version[version](code.zfill(3))
        return _ICD | (shown if groups or not shape[2] else 0), groups


def _bytes_of(texts: Any) -> tuple[NDArray[np.uint8], _Places]:
    """All the cells' bytes with eight to spare, and where each cell starts. The last one's end follows."""
    texts = columns.without_nulls(texts)
    content, cells = columns.bytes_of(texts)
    if any(map(content.tobytes().__contains__, b"[{")):
        content, cells = columns.bytes_of(pc.replace_substring_regex(texts, r"\[\]|\{\}", _NO_CODES))
    return np.concatenate([content, np.zeros(8, np.uint8)]), cells


def _bounds(content: NDArray[np.uint8], cells: _Places) -> tuple[_Mask, _Mask]:
    """Where a code starts, and just past where one ends. A code is what `CODE` matches, within one cell."""
    inside = ((content | 32) - np.uint8(ord("a")) < 26) | (content == ord("_"))
    inside |= (content - np.uint8(ord("-")) < 13) & (content != ord("/"))
    follows = np.concatenate([[False], inside[:-1]])
    goes_on = inside & follows
    goes_on[cells] = False
    return inside ^ goes_on, follows ^ goes_on


def _count_before(mask: _Mask, places: _Places) -> _Places:
    """As `mask[:place].sum()` for each place, but counted 64 at a time."""
    packed = np.packbits(mask, bitorder="little")
    words = np.append(packed, np.zeros(-len(packed) % 8, np.uint8)).view("<u8")
    through = np.bitwise_count(words).cumsum(dtype=np.intp).take(places >> 6)
    counts: _Places = through - np.bitwise_count(words.take(places >> 6) >> (places & 63).view(np.uint64))
    return counts


def _slices(content: NDArray[np.uint8], starts: _Places, ends: _Places) -> Any:
    """As an Arrow array. The gaps between them are its cells too, until every other one is taken."""
    offsets = np.column_stack([starts, ends]).astype(np.int32)
    both = pa.Array.from_buffers(
        pa.binary(), offsets.size - 1, [None, *map(pa.py_buffer, (offsets, content))]
    )
    return both.filter(columns.to_mask(np.arange(len(both)) % 2 == 0))


def _joined(words: _Words, firsts: _Places) -> _Words:
    """For each cell, the bits that any of its codes has."""
    joined, filled = np.zeros((len(firsts) - 1, words.shape[1]), np.uint64), firsts[:-1] < firsts[1:]
    for word, into in zip(words.T, joined.T, strict=True):
        into[filled] = np.bitwise_or.reduceat(word, firsts[:-1][filled])
    return joined
