"""What has come as HL7 and FHIR, and what has become of it. Nothing here loads a reader."""

from typing import Any, TypedDict

from pydantic import BaseModel

from wardmesh.node.store.database import Database
from wardmesh.node.store.facts import Fact
from wardmesh.streams.mapping.events import Standard


class Heard(TypedDict):
    until: float
    """Up to when the source has told all."""
    last: float | None
    """When something last came."""
    stirred: float
    """When a file, or a message of a backlog, last came."""
    filed: float
    """When a file did."""
    partial: bool
    """Part of a poll is stored, and the rest is not."""
    cursor: dict[str, Any]


def heard(standard: Standard) -> Fact[Heard]:
    return Fact(
        f"heard {standard}", Heard(until=0.0, last=None, stirred=0.0, filed=0.0, partial=False, cursor={})
    )


class EventSummary(BaseModel):
    standard: Standard
    read: int
    """Messages or resources, in the node's life."""
    ignored: int
    refused: int
    last_s: float | None
    """Since the last one came."""
    open_visits: int
    """Those that the mapping selects, and that have no outcome yet."""


def summaries(database: Database, standards: list[Standard], now: float) -> list[EventSummary]:
    counts, found = database.counts(), []
    for each in standards:
        last, visits = (
            heard(each).get(database)["last"],
            "SELECT count(*) FROM visits WHERE settled IS NULL AND standard = ?",
        )
        found.append(
            EventSummary(
                standard=each,
                **{name: counts.get(f"{each}_{name}", 0) for name in ("read", "ignored", "refused")},
                last_s=None if last is None else max(0.0, now - last),
                open_visits=database.value(visits, (each,)),
            )
        )
    return found
