"""A file's or a page's messages or resources as events, a few thousand at a time."""

from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from msgspec import Raw

from wardmesh.streams.ehr.events import Event, Unreadable
from wardmesh.streams.ehr.fhir.reading import FhirReader
from wardmesh.streams.ehr.formats import MAX_RESOURCE_BYTES, Lines, Piece, downloaded_lines, lines_of, pieces
from wardmesh.streams.ehr.hl7.message import MAX_MESSAGE_BYTES
from wardmesh.streams.ehr.hl7.reading import Hl7Reader, Received
from wardmesh.streams.ehr.plan import EventPlan
from wardmesh.streams.errors import InputError

BATCH = 5_000
KEPT_OF_OVERSIZE = 1 << 16
_MOST_REFUSED = 10_000


class Refused(NamedTuple):
    place: int
    """Of the message or the line, from 1."""
    reason: str
    content: bytes
    """A patient's data: for the quarantine folder, never for a log."""


@dataclass
class EventBatch:
    events: list[Event] = field(default_factory=list)
    refused: list[Refused] = field(default_factory=list)
    ignored: Counter[str] = field(default_factory=Counter)
    """The sound messages that gave nothing, by the reason."""
    read: int = 0
    """Messages or resources, of any fate."""
    progress: float = 1.0

    def add_message(self, received: Received, content: bytes, place: int) -> None:
        self.read += 1
        self.events += received.events
        if fault := received.fault:
            cut = content[:KEPT_OF_OVERSIZE] if len(content) > MAX_MESSAGE_BYTES else content
            self.refused.append(Refused(place, str(fault), cut))
        elif received.ignored:
            self.ignored[received.ignored] += 1

    def add_json(self, reader: FhirReader, content: bytes | Raw, place: int) -> None:
        """A resource, a Bundle, or a list of those."""
        try:
            if len(content) > MAX_RESOURCE_BYTES:
                content = bytes(content)[:KEPT_OF_OVERSIZE]
                raise Unreadable(f"it is over {MAX_RESOURCE_BYTES >> 20} MiB")
            if (events := reader.read(content)) is not None:
                self.read += 1
                self.events += events
                return
            found: Iterable[tuple[bytes | Raw, list[Event] | Unreadable]] = reader.entries(content)
        except Unreadable as fault:
            found = [(content, fault)]
        for resource, outcome in found:
            self.read += 1
            if isinstance(outcome, Unreadable):
                self.refused.append(Refused(place, str(outcome), bytes(resource)))
            else:
                self.events += outcome


def batches_of_stream(file: IO[bytes], reader: FhirReader) -> Iterator[EventBatch]:
    return _resources(downloaded_lines(file), reader)


def read_batches(path: Path, plan: EventPlan) -> Iterator[EventBatch]:
    """At least one."""
    if plan.standard == "hl7":
        source = _messages(pieces(path, "hl7"), Hl7Reader(plan))
    else:
        source = _resources(lines_of(path), FhirReader(plan))
    read = refused = 0
    for batch in source:
        read, refused = read + batch.read, refused + len(batch.refused)
        if refused > max(_MOST_REFUSED, read / 2):
            place, reason, _ = batch.refused[0]
            raise InputError(f"{path}: most of it so far is refused, as number {place} is: {reason}")
        yield batch


def _messages(found: Iterator[Piece], reader: Hl7Reader) -> Iterator[EventBatch]:
    batch = EventBatch()
    for place, piece in enumerate((each for each in found if not each.is_filler), 1):
        batch.add_message(reader.read(piece.content), piece.content, place)
        if batch.read >= BATCH:
            batch.progress = piece.progress
            yield batch
            batch = EventBatch()
    yield batch


def _resources(found: Iterator[Lines], reader: FhirReader) -> Iterator[EventBatch]:
    batch, place = EventBatch(), 0
    for lines, progress in found:
        for line in lines:
            place += 1
            if line[:1] == b"{":
                batch.add_json(reader, line, place)
            else:
                for each in _listed(line.removeprefix(BOM_UTF8).strip()):
                    batch.add_json(reader, each, place)
        if batch.read >= BATCH:
            batch.progress = progress
            yield batch
            batch = EventBatch()
    yield batch


def _listed(content: bytes) -> list[bytes] | list[Raw]:
    try:
        return msgspec.json.decode(content, type=list[Raw])
    except (ValueError, RecursionError):
        return [content] if content else []
