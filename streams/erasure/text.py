"""CSV and JSON, gzipped or not. Every byte of the other rows stays as it was."""

import csv
import gzip
import io
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgpack

from wardmesh.streams.erasure.search import Search, Writer
from wardmesh.streams.errors import InputError
from wardmesh.streams.files import open_table
from wardmesh.streams.formats import GZIP, UTF_16
from wardmesh.streams.formats.faults import explained
from wardmesh.streams.formats.text import open_bytes

_LONGEST = 64 << 20
"""Of a line or a JSON list, in characters."""
_OBJECT = re.compile(r"\{[^{}]*\}?(\s*,)?")
_MSGPACK_START = re.compile(rb"[\x80-\x9f\xdc-\xdf]")
"""The first byte of a msgpack map or list."""
_NOT_MSGPACK = (ValueError, TypeError, OverflowError, msgpack.UnpackException)
_BINARY = re.compile("[\0-\x08\x0e-\x19]")

_Edits = dict[int, str]
"""What takes the place of some lines, by their number from 1."""


def search_file(path: Path, search: Search) -> Writer:
    with open_bytes(path) as (stream, raw):
        packed, wide = stream is not raw, UTF_16.get(stream.read(2))
    # Either way, text that is written back has the bytes that it was read from.
    codec = (wide, "surrogatepass") if wide else ("utf-8", "surrogateescape")

    def lines() -> Iterator[str]:
        with open_bytes(path) as (stream, _), io.TextIOWrapper(stream, *codec, newline="") as text:
            while line := text.readline(_LONGEST):
                if len(line) == _LONGEST:
                    raise InputError(f"a line in it is over {_LONGEST >> 20} MiB")
                yield line

    start = "".join(islice(lines(), 100)).lstrip("\ufeff \t\r\n")
    if re.match(r"\[\s*[{\]]", start):
        edits = _json_list(lines(), search)
    elif start.startswith("{") or {".jsonl", ".ndjson"} & set(path.suffixes):
        edits = _json_lines(lines(), search)
    else:
        decoded = (_decoded(line, search.schema.encoding) for line in lines())
        edits = _delimited(path, decoded, search) if start else {}

    def write(out: IO[bytes]) -> None:
        with gzip.GzipFile("", "wb", 6, out) if packed else nullcontext(out) as target:
            for number, line in enumerate(lines(), 1):
                kept = edits.get(number, line)
                mark = "\ufeff" * (line.startswith("\ufeff") and not kept.startswith("\ufeff"))
                target.write((mark + kept).encode(*codec))

    return write


def _decoded(text: str, legacy_encoding: str) -> str:
    """Each line is decoded on its own, since a file that was held for mixing encodings is searched too."""
    if text.isascii() or not re.search("[\udc80-\udcff]", text):
        return text.removeprefix("\ufeff")
    return text.encode(errors="surrogateescape").decode(legacy_encoding, "replace")


def _delimited(path: Path, lines: Iterable[str], search: Search) -> _Edits:
    names: tuple[str, ...] = ()
    with suppress(InputError), explained(path):
        table = open_table(path, search.schema)
        names, separator = tuple(table.names), table.separator or ","
    layout, edits = search.layout(names), {}
    if not (layout.patient or layout.id):
        for number, line in enumerate(lines, 1):
            if _BINARY.search(line):
                raise InputError("it is in a format that wardmesh does not read")
            search.doubt(number, line)
        return {}
    for first, spanned, row in _records(lines, separator, len(names)):
        if len(row) == len(names) or search.names_them(layout, row):
            theirs = search.holds(first, layout, row)
        else:
            theirs = search.holds_loosely(first, "".join(spanned))
        if theirs:
            edits.update(dict.fromkeys(range(first, first + len(spanned)), ""))
    return edits


def _records(lines: Iterable[str], separator: str, width: int) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's first line number, its lines and its cells."""
    spanned: list[str] = []
    aligned, first = separator == " ", 1

    def feed() -> Iterator[str]:
        for line in lines:
            spanned.append(line)
            yield line.strip() if aligned else line

    def split_line(line: str) -> list[str]:
        with suppress(csv.Error):
            if len(cells := next(csv.reader([line], delimiter=separator), [])) == width:
                return cells
        return line.replace('"', "").split(None if aligned else separator)

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=aligned)
    while True:
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error:  # A very long cell, or a quote that is never closed.
            row = []
        # A stray quote takes in the rows below, which are other patients'. But the last line of a note in the
        # first column also has as many cells as a row.
        below = spanned[1:-1] if row and "\n" in row[0] else spanned[1:]
        if len(row) == width and all(len(split_line(line)) != width for line in below):
            yield first, spanned[:], row
        else:
            yield from ((number, [line], split_line(line)) for number, line in enumerate(spanned, first))
        first += len(spanned)
        spanned.clear()


def _json_lines(lines: Iterable[str], search: Search) -> _Edits:
    edits = {}
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(_decoded(line, search.schema.encoding))
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            kept = _without_theirs(number, line, search)
        elif record.keys() - {"#row", "#reason"} in ({"text"}, {"base64"}):
            kept = _refusal(number, line, record, search)
        else:
            kept = "" if _is_theirs(number, record, search) else line
        if kept != line:
            edits[number] = kept
    return edits


def _json_list(lines: Iterable[str], search: Search) -> _Edits:
    whole, length = [], 0
    for line in lines:
        whole.append(line)
        if (length := length + len(line)) > _LONGEST:
            raise InputError(f"it is a JSON list of over {_LONGEST >> 20} MiB")
    text = "".join(whole)
    try:
        kept = _list_without_theirs(text, search)
    except (ValueError, RecursionError):
        kept = _without_theirs(1, text, search)
    return dict.fromkeys(range(1, len(whole) + 1), "") | {1: kept}


def _list_without_theirs(text: str, search: Search) -> str:
    records = json.loads(_decoded(text, search.schema.encoding))
    gap, decoder = re.compile(r"[\s,]*"), json.JSONDecoder()
    start = end = text.index("[") + 1
    kept = []
    for number, record in enumerate(records, 1):
        before = gap.match(text, end)
        assert before
        _, end = decoder.raw_decode(text, before.end())
        if not _is_theirs(number, record, search):
            kept.append(before[0].replace(",", "") + text[before.end() : end])
    return text[:start] + ",".join(kept) + text[end:]


def _is_theirs(number: int, record: Any, search: Search) -> bool:
    if isinstance(record, dict):
        return search.holds(number, search.layout(tuple(map(str, record))), list(record.values()))
    return search.holds_loosely(number, str(record))


def _refusal(number: int, line: str, record: dict[str, Any], search: Search) -> str:
    """A line in quarantine that holds what could not be split into cells, or a whole message."""
    if "text" in record:
        key, before = "text", str(record["text"])
        after = _without_theirs(number, before, search)
    else:
        key, before = "base64", record["base64"]
        after = b64encode(_message(number, b64decode(before), search)).decode()
    if after == before:
        return line
    return json.dumps(record | {key: after}) + "\n" if after.strip("[] \r\n") else ""


def _message(number: int, payload: bytes, search: Search) -> bytes:
    if payload.startswith(GZIP):
        with gzip.open(io.BytesIO(payload)) as stream:
            unpacked = stream.read(_LONGEST)
        kept = _message(number, unpacked, search)
        return payload if kept == unpacked else kept and gzip.compress(kept)
    if _MSGPACK_START.match(payload):
        return _msgpack(number, payload, search)
    wide = UTF_16.get(payload[:2])
    text = payload.decode(wide, "replace") if wide else payload.decode(errors="surrogateescape")
    kept_text = _without_theirs(number, text, search)
    return payload if kept_text == text else kept_text.encode(wide or "utf-8", "surrogateescape")


def _msgpack(number: int, payload: bytes, search: Search) -> bytes:
    """A msgpack record or list of them, which may be damaged from some point on."""

    def unpacking(content: bytes) -> Any:
        return msgpack.Unpacker(io.BytesIO(content), strict_map_key=False, unicode_errors="replace")

    unpacker, count, kept, removed = unpacking(payload), None, [], 0
    with suppress(*_NOT_MSGPACK):
        count = unpacker.read_array_header()
    start = unpacker.tell()
    with suppress(*_NOT_MSGPACK):
        while isinstance(record := unpacker.unpack(), dict):
            theirs = _is_theirs(number, record, search)
            kept += [payload[start : unpacker.tell()]] * (not theirs)
            start, removed = unpacker.tell(), removed + theirs
    # What is left is a record that was cut off, or noise.
    rest, fields = unpacking(payload[start:]), {}
    with suppress(*_NOT_MSGPACK):
        for _ in range(rest.read_map_header()):
            key = str(rest.unpack())
            fields[key] = rest.unpack()
    if search.layout(tuple(fields)).patient:
        theirs = _is_theirs(number, fields, search)
    else:
        theirs = search.holds_loosely(number, re.sub("[^ -~]", "\t", payload[start:].decode("latin-1")))
    if not (removed or theirs):
        return payload
    body = b"".join(kept) + payload[start:] * (not theirs)
    header = b"" if count is None else msgpack.Packer().pack_array_header(max(0, count - removed))
    return body and header + body


def _without_theirs(number: int, text: str, search: Search) -> str:
    """Remove the patients' objects, or their lines if it has no object, from text that cannot be parsed."""

    def unless_theirs(part: str) -> str:
        return "" if search.holds_loosely(number, _decoded(part, search.schema.encoding)) else part

    def object_unless_theirs(found: re.Match[str]) -> str:
        body = found[0].rstrip("\r\n")
        return unless_theirs(body) + found[0][len(body) :]

    if "{" not in text:
        return "".join(map(unless_theirs, text.splitlines(keepends=True)))
    kept = _OBJECT.sub(object_unless_theirs, text)
    search.doubt(number, _OBJECT.sub(" ", text))
    return kept
