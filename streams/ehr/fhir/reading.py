"""The events in FHIR R4 resources, alone or in Bundles. Only the elements that are read are decoded.

An export has each resource's last version. An Observation is known from its `issued`, and a Condition from
its `recordedDate`. A migration resets `meta.lastUpdated`, so that only orders versions and dates corrections.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw
from msgspec.json import Decoder

from wardmesh.streams.ehr.cells import Coding
from wardmesh.streams.ehr.events import (
    Cells,
    Deletion,
    Event,
    Merge,
    Panel,
    Patient,
    Result,
    Step,
    Unreadable,
    Visit,
)
from wardmesh.streams.ehr.fhir import elements
from wardmesh.streams.ehr.fhir.references import literal, person_of
from wardmesh.streams.ehr.plan import FHIR_STEP, EventPlan
from wardmesh.streams.ehr.times import birth, iso_time
from wardmesh.streams.mapping.events import FhirMapping
from wardmesh.streams.parsing.cells import identifier
from wardmesh.streams.schema import fold

MAX_BUNDLE_DEPTH = 4

_VOID = ("entered-in-error", "cancelled")
_CHANGED = ("amended", "corrected")
_REPLACE = Step.REPLACE
_MOST_REMEMBERED = 10_000
_FULL_URL = "\0"
"""Among a Bundle's addresses, the key of the entry that is being read."""

T = TypeVar("T")
Addresses = dict[str, str]
"""The type and id of each `fullUrl` in a Bundle."""
_NO_BUNDLE: Addresses = {}


class Watch(NamedTuple):
    """What a node that polls knows of when things came."""

    since: float
    """When it began to poll."""
    previous: float
    """When it last did. What is new now was not there then."""


class _Memo(dict[str, T]):
    """A bounded cache, which is quicker than `lru_cache`. It also makes equal keys share their memory."""

    def __init__(self, function: Callable[[str], T]) -> None:
        self._function = function

    def __missing__(self, text: str) -> T:
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        self[text] = found = self._function(text)
        return found


class FhirReader:
    def __init__(self, plan: EventPlan, watch: Watch | None = None) -> None:
        assert isinstance(plan.mapping, FhirMapping)
        self.plan, self._mapping, self._watch, self._zone = plan, plan.mapping, watch, plan.zone
        self._system = plan.mapping.patient_system
        self._last = ""
        self._fields_of = {
            kind: [each for each in plan.fields if str(each.field).startswith(kind)]
            for kind in ("Encounter", "Patient")
        }
        self._times = _Memo(lambda text: iso_time(text, plan.zone, latest=True) if text else None)
        self._persons = _Memo(lambda text: person_of(elements.Reference(text), self._system, _NO_BUNDLE))
        self._visits = _Memo(lambda text: literal(text, "Encounter", _NO_BUNDLE))
        self._kind = Decoder(elements.Kind).decode
        self._decode_observation = Decoder(elements.Observation).decode
        self._readers = {"Observation": self._observation, "Encounter": self._encounter}
        self._readers["Patient"] = self._patient
        if plan.reads_diagnoses:
            self._readers["Condition"] = self._condition
        if plan.panels:
            self._readers["Procedure"] = self._procedure

    @property
    def types(self) -> list[str]:
        """Of the resources that the mapping reads."""
        return sorted(self._readers.keys() - {"Observation"} if not self.plan.by_code else self._readers)

    def read(self, text: bytes | Raw, addresses: Addresses = _NO_BUNDLE) -> list[Event] | None:
        """Of one resource, or None if it is a Bundle, whose `entries` are then read. Raises `Unreadable`."""
        try:
            # Resources of one type come in runs, so most need not be decoded once for their type alone.
            if self._last == "Observation":
                try:
                    found = self._decode_observation(text)
                except msgspec.ValidationError:
                    pass
                else:
                    if found.resourceType == "Observation":
                        return self._of_observation(found, text, addresses)
            self._last = kind = self._kind(text).resourceType
            if reader := self._readers.get(kind):
                return reader(text, addresses)
            if kind not in elements.RESOURCE_TYPES:
                raise Unreadable("its resourceType is none of FHIR R4's")
            return None if kind == "Bundle" else []
        except (ValueError, OverflowError, RecursionError) as error:
            raise _explained(error) from None

    def entries(
        self, text: bytes | Raw, depth: int = 1
    ) -> Iterator[tuple[bytes | Raw, list[Event] | Unreadable]]:
        """Each resource of a Bundle, with its events or its fault."""
        try:
            if depth > MAX_BUNDLE_DEPTH:
                raise Unreadable(f"its Bundles are nested over {MAX_BUNDLE_DEPTH} deep")
            bundle = msgspec.json.decode(text, type=elements.Bundle)
        except (ValueError, RecursionError) as error:
            yield text, _explained(error)
            return
        addresses = _addresses(bundle)
        # A history has the newest first.
        for entry in reversed(bundle.entry) if bundle.type == "history" else bundle.entry:
            try:
                if entry.request and entry.request.method == "DELETE":
                    yield text, self._deletion(entry)
                elif bytes(entry.resource) not in (b"", b"null"):
                    addresses[_FULL_URL] = addresses.get(entry.fullUrl, "")
                    events = self.read(entry.resource, addresses)
                    inner = self.entries(entry.resource, depth + 1)
                    yield from inner if events is None else [(entry.resource, events)]
            except Unreadable as fault:
                yield entry.resource, fault

    def _observation(self, text: bytes | Raw, addresses: Addresses) -> list[Event]:
        return self._of_observation(self._decode_observation(text), text, addresses)

    def _of_observation(
        self, found: elements.Observation, text: bytes | Raw, addresses: Addresses
    ) -> list[Event]:
        """Nine resources in ten come here, so it avoids calls that the usual one does not need."""
        cells: Cells = {}
        by_code = self.plan.by_code
        for part in (found, *found.component) if found.component else (found,):
            for coding in part.code.coding:
                for system, source in by_code.get(coding.code, ()):
                    if not system or system == coding.system:
                        value = _value(part)
                        cells[source.name] = None if value[0] is None else source.reader.read(*value)
        status, times = found.status, self._times
        # One that was amended to another code must still replace the version before.
        if not (cells or status in _CHANGED or status in _VOID):
            return []
        item = "Observation/" + found.id if found.id else _key("Observation", "", text, addresses)
        stamp = times[found.meta.lastUpdated]
        if status in _VOID:
            return [Deletion(item, step=Step.WITHDRAW, stamp=stamp)]
        period = found.effectivePeriod
        time = times[
            found.effectiveDateTime
            or found.effectiveInstant
            or (period.end or period.start if period else "")
        ]
        known = times[found.issued]
        if status in _CHANGED:
            known = max(known or 0, stamp or 0) or math.inf
        assumed = known is None
        known = (math.inf if time is None else time) if known is None else known
        if self._watch and known >= self._watch.since:
            known, assumed = self._seen(known, stamp), False
        subject, encounter = found.subject, found.encounter
        if addresses:
            person = person_of(subject, self._system, addresses)
            visit = literal(encounter.reference, "Encounter", addresses) if encounter else None
        else:
            person = (
                self._persons[subject.reference]
                if subject and subject.reference
                else person_of(subject, self._system, addresses)
            )
            visit = self._visits[encounter.reference] if encounter else None
        result = Result(item, person, visit, stamp, _REPLACE, time, known, cells, assumed)
        if found.partOf and self.plan.panels:
            result.parents = tuple(
                literal(each.reference, "Procedure", addresses) or "" for each in found.partOf
            )
        return [result]

    def _condition(self, text: bytes | Raw, addresses: Addresses) -> list[Event]:
        found = msgspec.json.decode(text, type=elements.Condition)
        item, stamp = _key("Condition", found.id, text, addresses), self._stamp(found)
        verified = {each.code for each in found.verificationStatus.coding}
        if "entered-in-error" in verified:
            return [Deletion(item, step=Step.WITHDRAW, stamp=stamp)]
        cells = {} if "refuted" in verified else self.plan.diagnoses(_codings(found.code))
        known = iso_time(found.recordedDate, self._zone, latest=True) if found.recordedDate else None
        if self._watch and known and known >= self._watch.since:
            known = self._seen(known, stamp)
        visit = literal(found.encounter.reference, "Encounter", addresses) if found.encounter else None
        person = person_of(found.subject, self._system, addresses)
        return [Result(item, person, visit, stamp, Step.REPLACE, None, known, cells, diagnosis=True)]

    def _procedure(self, text: bytes | Raw, addresses: Addresses) -> list[Event]:
        found = msgspec.json.decode(text, type=elements.Coded)
        if not (codes := tuple(each.code for each in found.code.coding if each.code in self.plan.panels)):
            return []
        item, person = (
            _key("Procedure", found.id, text, addresses),
            person_of(found.subject, self._system, addresses),
        )
        return [Panel(item, person, None, self._stamp(found), codes=() if found.status in _VOID else codes)]

    def _encounter(self, text: bytes | Raw, addresses: Addresses) -> list[Event]:
        found, mapping = msgspec.json.decode(text, type=elements.Encounter), self._mapping
        key, stamp = _key("Encounter", found.id, text, addresses), self._stamp(found)
        if found.status in _VOID:
            return [Deletion(key, step=Step.WITHDRAW, stamp=stamp)]
        if found.status == "planned":
            return []
        if not (person := person_of(found.subject, self._system, addresses)):
            raise Unreadable("an Encounter has no patient as its `subject`")
        visit = Visit(key, person, key, stamp)
        periods = [(each.kind.code, each.period) for each in found.classHistory]
        visit.classes = tuple(dict.fromkeys(filter(None, [found.kind.code, *(code for code, _ in periods)])))
        numbers = [each.value for each in found.identifier if each.system == mapping.visit_system]
        visit.id = next(filter(None, map(identifier, numbers)), key)
        visit.selected = not {*visit.classes}.isdisjoint(mapping.classes) and (
            visit.id != key or not mapping.visit_system
        )
        visit.named = not (mapping.patient_system and person.startswith("Patient/"))
        start, end = found.period.start, found.period.end
        over = found.status == "finished" or (found.status == "unknown" and bool(end))
        if visit.selected and found.kind.code not in mapping.classes:  # It has become an admission.
            own = next(period for code, period in periods if code in mapping.classes)
            start, end, over = own.start or start, own.end or end, True
        visit.arrived = iso_time(start, self._zone) if start else None
        visit.known = visit.arrived or 0.0
        if over:
            visit.ended = iso_time(end, self._zone, latest=True) if end else stamp or visit.arrived
        if visit.selected or found.kind.code not in mapping.classes:  # which it may have had before
            visit.cells = self._fields("Encounter", text)
        return [visit]

    def _patient(self, text: bytes | Raw, addresses: Addresses) -> list[Event]:
        found, plan = msgspec.json.decode(text, type=elements.Patient), self.plan
        key = _key("Patient", found.id, text, addresses)
        patient = Patient(key, key, None, self._stamp(found), cells=self._fields("Patient", text))
        numbers = [each for each in found.identifier if each.system == self._mapping.patient_system]
        numbers.sort(key=lambda each: each.use == "old")
        names = [name for each in numbers if (name := identifier(each.value))]
        patient.name = names[0] if names else None
        patient.born = birth(found.birthDate) if plan.ages else None
        if plan.deaths and found.deceasedDateTime:
            patient.died = iso_time(found.deceasedDateTime, self._zone, latest=True)
        patient.cells |= {each.name: each.sex(found.gender) for each in plan.sexes if found.gender}
        pairs = [(former, key) for former in names[1:]]
        for link in found.link:
            if link.type in ("replaced-by", "replaces") and (
                other := person_of(link.other, self._system, addresses)
            ):
                pairs.append((other, key) if link.type == "replaces" else (key, other))
        return [patient, *(Merge(old, old, survivor=new) for old, new in pairs)]

    def _deletion(self, entry: elements.Entry) -> list[Event]:
        assert entry.request
        item = literal(entry.request.url, "", _NO_BUNDLE) or literal(entry.fullUrl, "", _NO_BUNDLE)
        if not (item and item.partition("/")[0] in self._readers):
            return []
        try:
            stamp = iso_time(entry.response.lastModified, self._zone) if entry.response else None
        except ValueError:
            stamp = None
        return [Deletion(item, step=Step.WITHDRAW, stamp=stamp)]

    def _fields(self, kind: str, text: bytes | Raw) -> Cells:
        sources = self._fields_of[kind]
        conditions = self.plan.field_conditions if kind == "Encounter" else []
        content = msgspec.json.decode(text) if sources or conditions else None
        cells: Cells = {}
        for source in sources:
            for value, unit, shown in _find(content, source.field or "")[:1]:
                cells[source.name] = source.reader.read(value, unit, shown)
        for condition, among in conditions:
            values = {fold(str(value)) for value, _, _ in _find(content, condition.field or "")}
            cells[condition.key] = bool(values & among if among else values)
        return cells

    def _stamp(self, found: elements.Resource) -> float | None:
        return self._times[found.meta.lastUpdated]

    def _seen(self, claimed: float, stamp: float | None) -> float:
        """When something that happened while the node was polling came to the server."""
        assert self._watch
        return max(claimed, self._watch.previous if stamp is None else stamp)


def _explained(error: Exception) -> Unreadable:
    if isinstance(error, Unreadable):
        return error
    if isinstance(error, msgspec.ValidationError):  # It names types and elements, and no value.
        return Unreadable(f"it is not FHIR R4: {str(error)[:200]}")
    if isinstance(error, RecursionError):
        return Unreadable("it is nested too deeply")
    if isinstance(error, msgspec.DecodeError | UnicodeError):
        return Unreadable("it is not JSON in UTF-8, or is cut short")
    return Unreadable("it has a time that is not one such as 2024-01-31T14:30:00Z")


def _key(kind: str, name: str, text: bytes | Raw, addresses: Addresses) -> str:
    """A resource that is yet to be created has no id."""
    if name:
        return f"{kind}/{name}"
    return addresses.get(_FULL_URL) or f"{kind}/{hashlib.sha256(text).hexdigest()[:32]}"


def _addresses(bundle: elements.Bundle) -> Addresses:
    found = {_FULL_URL: ""}
    for entry in bundle.entry:
        if entry.fullUrl.startswith("urn:"):
            try:
                named = msgspec.json.decode(entry.resource, type=elements.Named)
            except (ValueError, RecursionError):
                continue
            found[entry.fullUrl] = f"{named.resourceType}/{named.id or entry.fullUrl.rpartition(':')[2]}"
    return found


def _codings(concept: elements.Concept) -> list[Coding]:
    return [(each.system, each.code) for each in concept.coding]


def _value(found: elements.Valued) -> tuple[Any, str, str]:
    """The value or None, its unit, and the text that goes with a code."""
    if quantity := found.valueQuantity:
        number = quantity.value
        stated = f"{quantity.comparator}{number}" if quantity.comparator and number is not None else number
        return stated, quantity.code or quantity.unit, ""
    if concept := found.valueCodeableConcept:
        first = concept.coding[0] if concept.coding else elements.Coding()
        return first.code, "", concept.text or first.display
    if found.valueString is not None:
        return found.valueString, "", ""
    return found.valueBoolean if found.valueInteger is None else found.valueInteger, "", ""


_steps = lru_cache(FHIR_STEP.findall)


def _find(content: object, path: str) -> list[tuple[Any, str, str]]:
    """As `_value`, for each element at the path."""
    found: list[Any] = [content]
    for name, which in _steps(path):
        outer, found = found, []
        for each in outer:
            if isinstance(each, dict) and (inner := each.get(name)) is not None:
                found += inner if isinstance(inner, list) else [inner]
        if which:
            found = [e for e in found if isinstance(e, dict) and which in (e.get("url"), e.get("system"))]
    return [value for each in found for value in _plain(each)]


def _plain(element: Any) -> Iterator[tuple[Any, str, str]]:
    if isinstance(element, bool):
        yield json.dumps(element), "", ""
    elif isinstance(element, str | int | float):
        yield element, "", ""
    elif isinstance(element, dict):
        inner = next(
            (each for name, each in element.items() if name.startswith("value") and name != "value"), None
        )
        shown = str(element.get("text") or element.get("display") or "")
        if inner is not None:
            yield from _plain(inner)
        elif isinstance(codings := element.get("coding"), list) and codings:
            yield from ((code, "", shown or text) for each in codings for code, _, text in _plain(each))
        elif isinstance(value := element.get("value"), str | int | float):
            yield value, str(element.get("code") or element.get("unit") or ""), ""
        elif element:
            yield str(element.get("code") or element.get("reference") or shown or "present"), "", shown
