"""A message in the pipe encoding. Fields are split before they are unescaped, and only when asked for."""

import re
from codecs import BOM_UTF8
from contextlib import suppress
from enum import Enum
from functools import lru_cache

from wardmesh.streams.ehr.events import Unreadable

MAX_MESSAGE_BYTES = 8 << 20
"""A report with a PDF in it takes a few."""
MAX_SEGMENTS = 20_000
ERASED = '""'
"""Where an empty field leaves a value as it was, this one erases it."""
PADDING = b"\x00\x0b\x0c\x1a\x1c\r\n \t"

_HEADER = re.compile(rb"MSH([^\w\s])([^\w\s]{2,5}?)\1")
_CHARSETS = {f"8859/{n}": f"iso8859-{n}" for n in (*range(1, 10), 15)} | {
    "GB 18030-2000": "gb18030",
    "KS X 1001": "euc-kr",
    "BIG-5": "big5",
    "ISO IR87": "iso2022-jp",
    "ISO IR159": "iso2022-jp-2",
}


class Code(Enum):
    """HL7's table 0357."""

    SEGMENT = 100, "Segment sequence error"
    REQUIRED = 101, "Required field missing"
    DATA_TYPE = 102, "Data type error"
    TOO_LONG = 104, "Value too long"
    TYPE = 200, "Unsupported message type"
    EVENT = 201, "Unsupported event code"
    PROCESSING = 202, "Unsupported processing id"
    VERSION = 203, "Unsupported version id"
    INTERNAL = 207, "Application internal error"


class Fault(Unreadable):
    def __init__(self, code: Code, reason: str, segment: str = "", field: int = 0) -> None:
        super().__init__(reason)
        self.code, self.segment, self.field = code, segment, field


class Segment:
    __slots__ = ("_fields", "_message", "name")

    def __init__(self, text: str, message: "Message") -> None:
        self._message, self._fields = message, text.split(message.separator)
        self.name = self._fields[0]
        if self.name == "MSH":  # whose first field is the separator itself
            self._fields.insert(1, message.separator)

    def raw(self, field: int) -> str:
        return self._fields[field] if field < len(self._fields) else ""

    def get(self, field: int, component: int = 1, part: int = 1) -> str:
        """Of the first repetition."""
        first = self.raw(field).partition(self._message.repetition)[0]
        return self._message.pick(first, component, part) if first else ""

    def repetitions(self, field: int) -> list[str]:
        """Still escaped, for `Message.pick`."""
        return self.raw(field).split(self._message.repetition)


class Message:
    """Raises `Fault` if there is no header. Other faults wait for `segments`, and can be answered."""

    def __init__(self, raw: bytes, legacy_encoding: str) -> None:
        raw = raw.strip(PADDING).removeprefix(BOM_UTF8).strip(PADDING)
        if not (start := _HEADER.match(raw)) or not (start[0].isascii() and len({*start[0][3:-1]}) > 2):
            raise Fault(Code.SEGMENT, "it does not start with MSH and its delimiters", "MSH")
        self.separator, self.delimiters = start[1].decode(), start[2].decode()
        # One that a sender leaves out is not in use.
        self.component, self.repetition, self._escape, self._part = list[str](self.delimiters + "\r\r")[:4]
        line = re.split(rb"[\r\n]", raw[:4096], maxsplit=1)[0]
        self.encoding = _CHARSETS.get(Segment(line.decode("latin-1"), self).get(18).upper(), "utf-8")
        try:
            self._text = raw.decode(self.encoding)
        except UnicodeDecodeError:
            self.encoding, self._text = legacy_encoding, raw.decode(legacy_encoding, "replace")
        self.header = Segment(line.decode(self.encoding, "replace"), self)

    def segments(self) -> list[Segment]:
        lines = _line_ends(self.separator).split(self._text, MAX_SEGMENTS)
        if len(lines) > MAX_SEGMENTS:
            raise Fault(Code.TOO_LONG, f"it has over {MAX_SEGMENTS:,} segments")
        segments = [Segment(line.strip(), self) for line in lines[1:]]
        for number, segment in enumerate(segments, 2):
            if len(segment.name) != 3 or not segment.name.isalnum():
                raise Fault(Code.SEGMENT, f"segment {number} does not start with a name")
            if segment.name == "MSH":
                raise Fault(Code.SEGMENT, "it holds a second message; send each in a frame of its own", "MSH")
        return segments

    def pick(self, repetition: str, component: int = 1, part: int = 1) -> str:
        components = repetition.split(self.component, component)
        parts = components[component - 1].split(self._part, part) if component <= len(components) else []
        text = parts[part - 1].strip() if part <= len(parts) else ""
        return self.unescape(text) if self._escape in text else text

    def unescape(self, text: str) -> str:
        escape = re.escape(self._escape)
        return re.sub(f"{escape}([^{escape}]*){escape}", lambda found: self._meaning(found[1]), text)

    def _meaning(self, sequence: str) -> str:
        plain = {"F": self.separator, "S": self.component, "R": self.repetition, "T": self._part}
        if sequence.startswith("X"):
            with suppress(ValueError):
                return bytes.fromhex(sequence[1:]).decode(self.encoding, "replace")
        return (plain | {"E": self._escape, ".br": "\n"}).get(sequence, "")


@lru_cache(8)
def _line_ends(separator: str) -> re.Pattern[str]:
    """A line feed ends a segment only before another's name, since senders also leave it in free text."""
    return re.compile(rf"\r\s*|\n\s*(?=[A-Z][A-Z0-9]{{2}}(?:{re.escape(separator)}|[\r\n]|$))")
