"""Made-up emergency visits as a health record would send them, and a sender that waits for each answer."""

import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from wardmesh.streams.ehr.hl7.mllp import END, framed

Resource = dict[str, Any]

SIGNS = {
    "temperature": ("8310-5", "[degF]"),
    "heartrate": ("8867-4", "/min"),
    "resprate": ("9279-1", "/min"),
    "o2sat": ("2708-6", "%"),
    "sbp": ("8480-6", "mm[Hg]"),
    "dbp": ("8462-4", "mm[Hg]"),
    "pain": ("72514-3", ""),
    "acuity": ("75636-1", ""),
    "chiefcomplaint": ("8661-1", ""),
}
PATIENTS, VISITS = "urn:example:patients", "urn:example:visits"
_COMPLAINTS = ("Chest pain", "Abd pain, N/V", "Dyspnea", "Fall, no headache", "Fever")
_USUAL = {
    "temperature": (98.4, 1),
    "heartrate": (88, 18),
    "resprate": (18, 3),
    "sbp": (130, 22),
    "dbp": (75, 13),
}


def segment(name: str, fields: Mapping[int, object]) -> str:
    return "|".join([name, *(str(fields.get(place, "")) for place in range(1, max(fields) + 1))])


def stamp(moment: datetime) -> str:
    return f"{moment:%Y%m%d%H%M%S%z}"


@dataclass(frozen=True)
class Visit:
    """Times are given in minutes from its arrival."""

    number: str
    patient: str
    arrived: datetime = datetime(2024, 3, 1, 10, tzinfo=UTC)
    values: Mapping[str, object] = field(default_factory=dict)
    admitted: bool = False
    minutes: float = 180
    sex: str = "F"

    def at(self, minutes: float) -> datetime:
        return self.arrived + timedelta(minutes=minutes)

    def message(
        self, kind: str, sent: float, *segments: str, pv1: Mapping[int, object] | None = None
    ) -> bytes:
        time = stamp(self.at(sent))
        lines = [
            f"MSH|^~\\&|EHR|NORTH|wardmesh|NORTH|{time}||{kind}|{self.number}-{kind[-3:]}-{sent}|P|2.5.1",
            *[f"EVN||{time}"] * kind.startswith("ADT"),
            f"PID|1||{self.patient}^^^NORTH^MR||Example^Patient||19600415|{self.sex}",
            *(each for each in segments if each.startswith("MRG")),
            segment(
                "PV1", {1: 1, 2: "E", 19: f"{self.number}^^^NORTH^VN", 44: stamp(self.arrived), **(pv1 or {})}
            ),
            *(each for each in segments if not each.startswith("MRG")),
        ]
        return "\r".join([*lines, ""]).encode()

    def results(self, values: Mapping[str, object], measured: float, sent: float, status: str = "F") -> bytes:
        time, lines = stamp(self.at(measured)), []
        for place, (name, value) in enumerate(values.items(), 1):
            (code, unit), kind = SIGNS[name], "ST" if isinstance(value, str) else "NM"
            lines.append(
                segment("OBX", {1: place, 2: kind, 3: f"{code}^^LN", 5: value, 6: unit, 11: status, 14: time})
            )
        request = segment("OBR", {1: 1, 3: f"{self.number}-{measured}", 4: "85353-1^Vital signs^LN", 7: time})
        return self.message("ORU^R01", sent, request, *lines)

    def discharge(self) -> bytes:
        ended = {36: "09" if self.admitted else "01", 45: stamp(self.at(self.minutes))}
        return self.message("ADT^A03", self.minutes, pv1=ended)

    def messages(self) -> list[bytes]:
        return [self.message("ADT^A04", 0), self.results(self.values, 5, 6), self.discharge()]

    def person(self) -> Resource:
        names = {"identifier": [{"system": PATIENTS, "value": self.patient}], "name": [{"family": "Example"}]}
        facts = {"gender": {"F": "female", "M": "male"}[self.sex], "birthDate": "1960-04-15"}
        return {"resourceType": "Patient", "id": f"P{self.patient}", **names, **facts}

    def encounter(self, *, ended: bool = True) -> Resource:
        period, disposition = {"start": self.arrived.isoformat()}, "ADMITTED" if self.admitted else "home"
        end = {
            "status": "finished",
            "period": period | {"end": self.at(self.minutes).isoformat()},
            "hospitalization": {"dischargeDisposition": {"coding": [{"code": disposition}]}},
        }
        return {
            "resourceType": "Encounter",
            "id": f"E{self.number}",
            "identifier": [{"system": VISITS, "value": self.number}],
            "class": {"system": "http://terminology.hl7.org/CodeSystem/v3-ActCode", "code": "EMER"},
            "subject": {"reference": f"Patient/P{self.patient}"},
            **(end if ended else {"status": "in-progress", "period": period}),
        }

    def observation(
        self, name: str, value: object, measured: float = 5, issued: float | None = 6
    ) -> Resource:
        code, unit = SIGNS[name]
        quantity = {"value": value} | (
            {"unit": unit, "system": "http://unitsofmeasure.org", "code": unit} if unit else {}
        )
        category = {
            "system": "http://terminology.hl7.org/CodeSystem/observation-category",
            "code": "vital-signs",
        }
        return {
            "resourceType": "Observation",
            "id": f"O{self.number}-{name}-{measured}",
            "status": "final",
            "category": [{"coding": [category]}],
            "code": {"coding": [{"system": "http://loinc.org", "code": code, "display": name}]},
            "subject": {"reference": f"Patient/P{self.patient}"},
            "encounter": {"reference": f"Encounter/E{self.number}"},
            "effectiveDateTime": self.at(measured).isoformat(),
            **({} if issued is None else {"issued": self.at(issued).isoformat()}),
            **({"valueString": value} if isinstance(value, str) else {"valueQuantity": quantity}),
        }

    def resources(self) -> list[Resource]:
        return [self.person(), self.encounter(), *(self.observation(*each) for each in self.values.items())]


def visits(count: int, seed: int = 0, first: int = 0) -> Iterator[Visit]:
    """One every ten minutes. The sicker are admitted more often."""
    random = np.random.default_rng([seed, first])
    for number in range(first, first + count):
        values: dict[str, Any] = {name: round(random.normal(*usual), 1) for name, usual in _USUAL.items()}
        values |= {"o2sat": int(random.integers(88, 101)), "pain": int(random.integers(11))}
        values |= {"acuity": int(random.integers(1, 6)), "chiefcomplaint": str(random.choice(_COMPLAINTS))}
        admitted = bool(random.logistic((values["heartrate"] - 88) / 20 + 2.5 - values["acuity"]) > 0)
        arrived = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=10 * number)
        yield Visit(
            str(30_000_000 + number),
            str(10_000_000 + number),
            arrived,
            values,
            admitted,
            sex="FM"[number % 2],
        )


def exchange(connection: socket.socket, message: bytes) -> bytes:
    """Send one, and return its acknowledgement."""
    connection.sendall(framed(message))
    answer = b""
    while not answer.endswith(END + b"\r"):
        if not (piece := connection.recv(1 << 16)):
            raise ConnectionError("the listener hung up")
        answer += piece
    return answer
