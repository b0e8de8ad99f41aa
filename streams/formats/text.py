"""A text file, gzipped or not, in pieces of whole lines."""

import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import numpy as np

from wardmesh.streams.errors import InputError
from wardmesh.streams.formats import GZIP

MAX_LINE = 1 << 20
MAX_EXPANSION = 500
"""Tables shrink 5 to 50 times under gzip; a file made to fill memory or time shrinks 1,000 times."""
_ANY_EXPANSION_BYTES = 256 << 20
PIECE = 1 << 20
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:..)*[\0-\x7f]{2}")
"""Two ASCII bytes at an even offset end a character in UTF-8, in UTF-16 and in the code pages."""
_MAY_BE_UTF8 = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")


@dataclass(frozen=True)
class Text:
    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, legacy_encoding: str) -> Self:
        """Settle the encoding: Unicode if it has a byte order mark or is valid UTF-8, else the legacy one."""
        with open_bytes(path) as (stream, raw):
            # Only bytes beyond ASCII tell encodings apart, and the first may come late.
            while (sample := stream.read(1 << 16)).isascii() and sample:
                _progress(path, stream, raw)
            # The sample must not end in mid-character.
            if rest := _WHOLE_CHARACTERS.match(stream.read(1 << 12)):
                sample += rest[0]
        if sample.isascii():  # This also spares most commands the import.
            return cls(path, "utf-8")
        from bs4.dammit import UnicodeDammit

        found = UnicodeDammit(sample, user_encodings=["utf-8", legacy_encoding]).original_encoding or ""
        if not found.startswith("utf"):
            if found != legacy_encoding.lower():
                raise UnicodeError("the library has guessed")
            _require_no_utf8(path, found)
        return cls(path, found)

    def pieces(self, size: int = PIECE, quote: str = "") -> Iterator[tuple[str, float]]:
        """Each piece, with the share of the file read. None ends between a pair of `quote`s."""
        with open_bytes(self.path) as (stream, raw), io.TextIOWrapper(stream, self.encoding) as text:
            while piece := text.read(size):
                lines, extra = [piece.removeprefix("\ufeff"), self._line(text)], 0
                inside = quote and sum(_count(part, quote) for part in lines if quote in part) % 2
                while inside and lines[-1] and extra < MAX_LINE:
                    lines.append(self._line(text))
                    extra += len(lines[-1])
                    inside = lines[-1].count(quote) % 2 == 0
                yield "".join(lines), _progress(self.path, stream, raw)

    def start(self, characters: int) -> str:
        with open_bytes(self.path) as (stream, _), io.TextIOWrapper(stream, self.encoding) as text:
            return text.read(characters).removeprefix("\ufeff")

    def _line(self, text: IO[str]) -> str:
        line = text.readline(MAX_LINE)
        if len(line) == MAX_LINE:
            raise InputError(f"{self.path}: a line is over {MAX_LINE >> 20} MiB; write one record to a line")
        return line


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[io.BufferedReader | gzip.GzipFile, IO[bytes]]]:
    """The unpacked content, and the file itself. They are one object unless the file is gzipped."""
    with path.open("rb") as raw:
        yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP) else raw, raw


def require_plausible_size(path: Path, unpacked: int, packed: int) -> None:
    if unpacked > max(_ANY_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise InputError(f"{path}: it unpacks to over {MAX_EXPANSION} times its size; save it as plain CSV")


def _require_no_utf8(path: Path, encoding: str) -> None:
    """Refuse a file that mixes encodings, since one row must not change how the others are read."""
    # In the double-byte code pages of East Asia many syllables are also valid two-byte UTF-8.
    double_byte = len(b"\xb0\xa1".decode(encoding, "replace")) == 1
    lowest_sure = "\u0800" if double_byte else "\x80"
    with open_bytes(path) as (stream, raw):
        while piece := stream.read(PIECE) + stream.readline(MAX_LINE):
            _progress(path, stream, raw)
            for line in filter(_MAY_BE_UTF8.search, piece.splitlines() if _MAY_BE_UTF8.search(piece) else ()):
                text = line.decode(errors="ignore")
                if text.encode() == line and max(text) >= lowest_sure:
                    raise UnicodeError("two encodings")


def _count(text: str, character: str) -> int:
    """Of an ASCII character, four times as fast as `str.count` where it is common."""
    return int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord(character)))


def _progress(path: Path, stream: io.BufferedIOBase, raw: IO[bytes]) -> float:
    require_plausible_size(path, stream.tell(), raw.tell())
    return min(raw.tell() / max(path.stat().st_size, 1), 1.0)
