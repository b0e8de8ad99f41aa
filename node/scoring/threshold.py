"""The risk from which this hospital raises an alert. It follows a target, as models and patients change."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from wardmesh.node.scoring import periods
from wardmesh.node.scoring.monitor import since_pinning
from wardmesh.node.scoring.paired import Levels, Pairs
from wardmesh.node.scoring.tally import EDGES, LEVELS
from wardmesh.node.store import audit
from wardmesh.node.store.database import Database
from wardmesh.streams.errors import InputError
from wardmesh.streams.schema import Schema

EVEN_ODDS = 0.5
FEWEST_RECORDS = 100
FEWEST_SINCE_PINNING = 1_000


class Target(BaseModel):
    kind: Literal["balanced", "recall", "alert_rate", "risk"] = "balanced"
    """Balanced flags as many patients as have the outcome."""
    value: float | None = None

    def __str__(self) -> str:
        if self.value is None:
            return "flag as many patients as have the outcome"
        return {
            "recall": f"find {100 * self.value:g}% of the outcomes",
            "alert_rate": f"flag at most {100 * self.value:g} of 100 visits",
            "risk": f"flag a risk of {self.value:g} or more",
        }[self.kind]


class Threshold(BaseModel):
    risk: float
    """An alert is a probability of the last class at or above this."""
    target: Target
    aim: str
    records: int
    """Those that it was worked out on, each scored before it was learned. With none, `risk` is a stand-in."""
    recall: float | None = None
    precision: float | None = None
    alerts_per_100: float | None = None


@dataclass(frozen=True, eq=False)
class _Reach:
    """For each level of risk, how many outcomes and how many records reach it."""

    hits: NDArray[np.float64]
    alerts: NDArray[np.float64]

    @classmethod
    def of(cls, pairs: Pairs, levels: Levels) -> Self:
        counts = (
            np.bincount(levels, each, LEVELS + 1) for each in (pairs.counts * pairs.truth, pairs.counts)
        )
        return cls(*(np.cumsum(each[::-1], dtype=np.float64)[::-1] for each in counts))

    def level_for(self, target: Target) -> int:
        if target.value is None:
            return int(np.abs(self.alerts - self.hits[0]).argmin())
        if target.kind == "recall":
            return int(np.flatnonzero(self.hits >= target.value * self.hits[0] - 1e-9)[-1])
        if target.kind == "alert_rate":
            return int(np.flatnonzero(self.alerts <= target.value * self.alerts[0] + 1e-9)[0])
        return int(np.abs(EDGES - target.value).argmin())


def read_threshold(database: Database, schema: Schema) -> Threshold | None:
    """None with more than two classes, where the likeliest one is the decision."""
    if len(schema.classes) > 2:
        return None
    target = Target(**database.fact("threshold", {}))
    fixed = target.value if target.kind == "risk" else None
    reach = _served_risks(database)
    if reach is None:
        return Threshold(risk=fixed or EVEN_ODDS, target=target, aim=str(target), records=0)
    level = reach.level_for(target)
    hits, alerts = reach.hits[level], reach.alerts[level]
    return Threshold(
        risk=fixed or np.append(EDGES, 1)[level],
        target=target,
        aim=str(target),
        records=int(reach.alerts[0]),
        recall=hits / reach.hits[0],
        precision=hits / alerts if alerts else None,
        alerts_per_100=100 * alerts / reach.alerts[0],
    )


def set_target(database: Database, schema: Schema, target: Target, by: str) -> None:
    if len(schema.classes) > 2:
        raise InputError(
            f"{database.path.parent}: with {len(schema.classes)} classes the decision is the likeliest one, "
            "so there is no threshold to set"
        )
    with database.transaction():
        database.note(threshold=target.model_dump())
        audit.record(database, "threshold set", target=str(target), by=by)


def _served_risks(database: Database) -> _Reach | None:
    """The pinned model's own once there are enough of them, else those of the recent mesh models."""
    [pairs] = since_pinning(database).classes()
    if pairs.is_enough and pairs.counts.sum() >= FEWEST_SINCE_PINNING:
        return _Reach.of(pairs, pairs.other)
    [pairs] = periods.latest_tally(database).classes()
    return _Reach.of(pairs, pairs.model) if pairs.is_enough and pairs.counts.sum() >= FEWEST_RECORDS else None
