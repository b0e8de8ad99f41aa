"""The resources that one prediction needs, as a CDS Hooks call brings them or a server is asked for them."""

from collections.abc import Mapping
from itertools import pairwise
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Raw

from wardmesh.streams.ehr.batches import EventBatch
from wardmesh.streams.ehr.collection import Assembled, Collection
from wardmesh.streams.ehr.events import Event, Result
from wardmesh.streams.ehr.fhir import elements
from wardmesh.streams.ehr.fhir.client import Server
from wardmesh.streams.ehr.fhir.polling import filters, pages
from wardmesh.streams.ehr.fhir.reading import FhirReader

PATIENT = "{{context.patientId}}"
PAGE = 200

_KEYS = {"Patient": "patient", "Encounter": "encounters", "Observation": "observations"}
_KEYS |= {"Condition": "conditions", "Procedure": "procedures"}


def templates(reader: FhirReader) -> dict[str, str]:
    """They need only the patient, since `encounterId` is optional. The newest come first."""
    found = {}
    for kind in reader.types:
        order = {"_sort": "-date"} if kind in ("Encounter", "Observation") else {}
        rest = urlencode({**filters(reader.plan, kind), **order, "_count": PAGE}, safe=",")
        found[_KEYS[kind]] = f"Patient/{PATIENT}" if kind == "Patient" else f"{kind}?patient={PATIENT}&{rest}"
    return found


class Gathered:
    """One patient's resources. A key that is null has none, and one that is absent was not fetched."""

    def __init__(self, reader: FhirReader, patient: str, encounter: str | None) -> None:
        self._reader, self._patient, self._encounter = reader, patient, encounter
        self._collection = Collection(reader.plan)
        self._whole: set[str] = set()
        self._reaches: dict[str, float] = {}
        """For a search that has more pages, how far back the pages so far are known to go."""
        self.refused = 0

    def add(self, prefetch: Mapping[str, Raw]) -> None:
        for key, content in prefetch.items():
            self._add(key, bytes(content))

    async def fetch(self, server: Server) -> None:
        for key, template in templates(self._reader).items():
            url = server.at(template.replace(PATIENT, quote(self._patient, safe="")))
            if key == "patient" and key in self.lacking():
                self._add(key, (await server.request("reading the Patient", url)).content)
            elif key in self.lacking():
                async for reply in pages(server, f"searching for the {key}", url):
                    self._add(key, reply.content)
                    if key not in self.lacking():
                        break

    def visit(self) -> Assembled | None:
        """The one that was named, or else the patient's latest that has not ended."""
        rows = [each for each in self._collection.rows(named=False) if each.stay.last.person == self._subject]
        if self._encounter:
            return next(
                (each for each in rows if each.stay.last.item == f"Encounter/{self._encounter}"), None
            )
        return next((each for each in reversed(rows) if each.stay.ended is None), None)

    def lacking(self) -> list[str]:
        """The keys without which the row might not be the one that is learned from."""
        keys, plan = [key for key in templates(self._reader) if key not in self._whole], self._reader.plan
        if not keys:
            return []
        if not (visit := self.visit()):
            paged = "encounters" in self._reaches and not self._encounter
            return ["encounters"] if "encounters" in keys and not paged else []
        needs = {"encounters": visit.row.arrived - plan.history if plan.history else float("inf")}
        needs["observations"] = visit.row.arrived - plan.lookback
        return [key for key in keys if not (key in self._reaches and self._reaches[key] < needs.get(key, 0))]

    @property
    def _subject(self) -> str:
        return f"Patient/{self._patient}"

    def _add(self, key: str, content: bytes) -> None:
        if content == b"null":
            self._whole.add(key)
            return
        batch = EventBatch()
        batch.add_json(self._reader, content, 0)
        try:
            bundle = msgspec.json.decode(content, type=elements.Bundle)
            resources = [each.resource for each in bundle.entry if each.resource] or [Raw(content)]
            kinds = {msgspec.json.decode(each, type=elements.Kind).resourceType for each in resources}
        except (ValueError, RecursionError):
            return
        if bundle.resourceType == "OperationOutcome":  # The caller tried, and failed.
            return
        self.refused += len(batch.refused)
        self._collection.add(batch.events)
        # A caller may have its own names for the keys.
        for each in {key, *(_KEYS[kind] for kind in kinds if kind in _KEYS and key not in _KEYS.values())}:
            if bundle.next:
                self._reaches[each] = _reach(batch.events)
            else:
                self._whole.add(each)


def _reach(events: list[Event]) -> float:
    """The time of a page's oldest, if it has the newest first as it was asked to."""
    times = [each.time if isinstance(each, Result) else getattr(each, "arrived", None) for each in events]
    known = [each for each in times if each is not None]
    return known[-1] if known and all(a >= b for a, b in pairwise(known)) else 1e18
