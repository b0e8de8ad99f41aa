"""A prediction as a FHIR R4 RiskAssessment."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from wardmesh.streams.ehr.assembly import VisitRow, has_passed
from wardmesh.streams.ehr.plan import EventPlan
from wardmesh.streams.schema import Schema

SYSTEM = "urn:wardmesh:risk-assessment"
SCALE = "probabilityDecimal is a percentage, from 0 to 100."

Resource = dict[str, Any]


def reference(kind: str, name: str, plan: EventPlan) -> Resource:
    """To a resource if its id is known, and else by the number that the row has."""
    if name.startswith(f"{kind}/"):
        return {"reference": name}
    system = getattr(plan.mapping, "patient_system" if kind == "Patient" else "visit_system", None)
    return {"type": kind, "identifier": ({"system": system} if system else {}) | {"value": name}}


def outcome_titles(schema: Schema) -> dict[str, str]:
    """Of the classes that a prediction speaks of: the last of two, and else all."""
    label, classes = schema.title_of(schema.label), schema.classes
    if len(classes) == 2 and classes[1].lower() in ("1", "yes", "true"):
        return {classes[1]: label}
    shown = classes[1:] if len(classes) == 2 else classes
    return {each: f"{label}: {schema.value_title(schema.label, each)}" for each in shown}


def risk_assessment(
    subject: Resource,
    encounter: Resource,
    row: VisitRow,
    probabilities: Sequence[float],
    schema: Schema,
    model: int,
    now: float,
) -> Resource:
    """Its identifier is the same for one visit, model and status, so it can be created conditionally."""
    final = has_passed(row.cutoff, row.arrived, now)
    status, chances = (
        "final" if final else "preliminary",
        dict(zip(schema.classes, probabilities, strict=True)),
    )
    identity = hashlib.sha256(repr((subject, encounter, schema.identity, model, status)).encode()).hexdigest()
    method = (
        f"wardmesh {schema.name}, model {model}" + " (learned from synthetic patients)" * schema.synthetic
    )
    return {
        "resourceType": "RiskAssessment",
        "identifier": [{"system": SYSTEM, "value": identity[:32]}],
        "status": status,
        "method": {"text": method},
        "subject": subject,
        "encounter": encounter,
        "occurrenceDateTime": datetime.fromtimestamp(row.cutoff if final else now, UTC).isoformat(
            "T", "seconds"
        ),
        "prediction": [
            {
                "outcome": {"text": title},
                "probabilityDecimal": round(100 * chances[name], 4),
                "rationale": SCALE,
            }
            for name, title in outcome_titles(schema).items()
        ],
    }
