"""Files of HL7 messages or FHIR resources. A message or a resource counts as a row."""

import gzip
import json
import re
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import msgspec

from wardmesh.streams.ehr.fhir import elements
from wardmesh.streams.ehr.fhir.references import literal, person_of
from wardmesh.streams.ehr.formats import MAX_RESOURCE_BYTES, pieces
from wardmesh.streams.ehr.hl7.message import MAX_MESSAGE_BYTES, Fault, Message
from wardmesh.streams.ehr.hl7.reading import patient_in
from wardmesh.streams.erasure.search import Found, Search
from wardmesh.streams.errors import InputError
from wardmesh.streams.formats import GZIP
from wardmesh.streams.mapping.events import FhirMapping, Hl7Mapping, Standard
from wardmesh.streams.parsing.cells import identifier

_OWNERS = ("subject", "patient", "beneficiary", "for", "individual")
_REFERENCE = re.compile(r"(?:Patient|Encounter)/[\w.-]+")


def search_events(path: Path, standard: Standard, search: Search, found: Found) -> None:
    remains = (_Messages if standard == "hl7" else _Resources)(search, found)
    edits: dict[int, bytes] = {}
    known, oversize = -1, False
    # A Patient, which has the number, may stand below the resources that refer to it.
    while known < (known := len(search.ids)):
        found.rows, found.doubts, edits = 0, [], {}
        for number, piece in enumerate(pieces(path, standard), 1):
            oversize |= len(piece.content) > (MAX_MESSAGE_BYTES if standard == "hl7" else MAX_RESOURCE_BYTES)
            if not piece.is_filler and (rest := remains(number, piece.content)) is not piece.content:
                edits[number] = rest

    def write(draft: IO[bytes]) -> None:
        if oversize:
            raise InputError("a message in it is too large to copy")
        with path.open("rb") as file:
            packed = file.read(2) == GZIP
        with gzip.GzipFile("", "wb", fileobj=draft) if packed else nullcontext(draft) as stream:
            for number, piece in enumerate(pieces(path, standard), 1):
                stream.write(edits.get(number, piece.content))

    found.write = write


class _Messages:
    """Gives what remains of one."""

    def __init__(self, search: Search, found: Found) -> None:
        self._search, self._found, schema = search, found, search.schema
        self._mapping = schema.mapping.hl7 or Hl7Mapping()
        name, number = self._mapping.visit.split("-")
        self._fields = {"PID": (3, 2), "MRG": (1, 4)} if schema.patient else {name: (int(number),)}

    def __call__(self, number: int, content: bytes) -> bytes:
        try:
            names = list(self._names(Message(content, self._search.schema.encoding)))
        except Fault:
            names = []
        if any(map(self._search.is_patient, names)):
            self._found.rows += 1
            return b""
        if not names:
            self._search.doubt(number, content.decode("latin-1"))
        return content

    def _names(self, message: Message) -> Iterator[str]:
        for segment in message.segments():
            fields = self._fields.get(segment.name, ())
            names = (
                patient_in(segment.repetitions(each), message, self._mapping.authority)[0] for each in fields
            )
            yield from filter(None, [next(filter(None, names), None)])


class _Resources:
    """Gives what remains of a line or a document."""

    def __init__(self, search: Search, found: Found) -> None:
        self._search, self._found = search, found
        self._mapping = search.schema.mapping.fhir or FhirMapping()
        # Where every row is a different patient, a visit stands for its patient.
        self._kind = "Patient" if search.schema.patient else "Encounter"
        self._system = self._mapping.patient_system if search.schema.patient else self._mapping.visit_system
        found.by_id = True

    def __call__(self, number: int, content: bytes) -> bytes:
        before = self._found.rows
        try:
            kept = self._without(json.loads(content))
        except (ValueError, RecursionError):
            text = content.decode("latin-1")
            if any(map(self._is_theirs, _REFERENCE.findall(text))) and content.strip().count(b"\n") == 0:
                self._found.rows += 1
                return b""
            self._search.doubt(number, text)
            self._found.doubts += [number] * any(map(self._is_theirs, _REFERENCE.findall(text)))
            return content
        if self._found.rows == before:
            return content
        return b"" if kept is None else json.dumps(kept).encode() + b"\n"

    def _without(self, content: Any, address: str = "") -> Any:
        """None if it is the patient's."""
        if isinstance(content, list):
            return [kept for each in content if (kept := self._without(each)) is not None]
        if not isinstance(content, dict):
            return content
        if isinstance(entries := content.get("entry"), list) and content.get("resourceType") == "Bundle":
            return content | {"entry": [kept for each in entries if (kept := self._entry(each)) is not None]}
        if self._holds(content, address):
            self._found.rows += 1
            return None
        return content

    def _entry(self, entry: Any) -> Any:
        if not (isinstance(entry, dict) and entry.get("resource")):
            return entry
        kept = self._without(entry["resource"], str(entry.get("fullUrl", "")))
        return None if kept is None else entry | {"resource": kept}

    def _holds(self, resource: dict[str, Any], address: str) -> bool:
        if resource.get("resourceType") == self._kind:
            own = [f"{self._kind}/{resource.get('id')}", literal(address, self._kind, {})]
            listed = resource.get("identifier")
            numbers = [
                identifier(each.get("value"))
                for each in (listed if isinstance(listed, list) else ())
                if isinstance(each, dict) and self._system and each.get("system") == self._system
            ]
            if theirs := any(map(self._is_theirs, filter(None, [*own, *numbers]))):
                self._search.ids.update(each for each in own if each and each != f"{self._kind}/None")
            return theirs
        for name in _OWNERS if self._kind == "Patient" else ("encounter", "context"):
            try:
                reference = msgspec.convert(resource.get(name), elements.Reference | None)
            except ValueError:
                reference = elements.Reference(str(resource.get(name)))
            if reference and self._kind == "Patient":
                if self._is_theirs(person_of(reference, self._system, {}) or ""):
                    return True
            elif reference and self._is_theirs(literal(reference.reference, self._kind, {}) or ""):
                return True
        return False

    def _is_theirs(self, name: str) -> bool:
        return name in self._search.ids or self._search.is_patient(name)
