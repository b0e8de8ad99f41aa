"""Whether the mesh helps this hospital's patients, from the monitor's histograms.

Calibration is shown by decile of risk. With h outcomes among n records, Wilson's (1927) score interval is

    (h + z^2 / 2 ± z sqrt(h (1 - h / n) + z^2 / 4)) / (n + z^2)
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel

from wardmesh.models.metrics import Risks, Truth
from wardmesh.node.scoring.delong import FEWEST_EVENTS, Z95, Comparison, Interval, Levels, PairedScores
from wardmesh.node.scoring.monitoring import periods
from wardmesh.node.scoring.monitoring.histogram import MIDDLES, Histogram
from wardmesh.node.scoring.monitoring.monitor import Groups, since_pinning
from wardmesh.node.scoring.monitoring.periods import GroupKey, Period, RecentPeriods, SelectedPeriods
from wardmesh.node.scoring.monitoring.probes import Probe
from wardmesh.node.scoring.threshold import Threshold, read_threshold
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store.database import Database
from wardmesh.streams.records import translate

POINTS = 12
CALIBRATION_BANDS = 10
LATEST = 1_000
"""The alarm also tests so many of the latest records, in which a sudden loss shows sooner."""
HARM = 0.01
"""The least loss of AUROC that is worth an alarm."""
ALARM_ERRORS = 3.0
"""Standard errors. The alarm is tested after every batch, so a 95% interval would raise it by chance."""


class Scored(BaseModel):
    """Mesh against alone, on records scored before they were learned."""

    records: int
    auroc: Comparison | None
    """None until there are ten records with the outcome and ten without."""

    @classmethod
    def of(cls, histogram: Histogram) -> "Scored":
        return cls(records=histogram.records, auroc=histogram.compare())

    def __str__(self) -> str:
        if self.auroc is None:
            return f"too few outcomes to tell, in {self.records:,} records"
        return f"{self.auroc.verdict}; {self.auroc}, on {self.records:,} records scored before learning"


class Verdict(Scored):
    """The served mesh model against the served alone model, on the recent records that hold for them."""

    same: bool = False
    """The two are one model: no peer's release is in it."""
    why: str | None = None
    """Where there are no figures: why not, and what would give some."""

    @classmethod
    def on(cls, recent: RecentPeriods, selection: SelectedPeriods) -> "Verdict":
        found = cls(records=selection.histogram.records, auroc=selection.compare(), same=recent.same)
        if found.auroc is None:
            scored = Histogram.sum(period.histogram for period in recent.periods)
            cause = (
                "the served models differ too much from those that scored the earlier records"
                if scored.compare()
                else f"too few outcomes to tell, in {scored.records:,} records scored before learning"
            )
            found.why = (
                f"{cause}; it takes new labelled records, at least {FEWEST_EVENTS} with the outcome and "
                f"{FEWEST_EVENTS} without, or `wardmesh evaluate` on a file that the node has not learned"
            )
        return found

    def __str__(self) -> str:
        if self.same:
            return "no difference: the served mesh model is the alone model"
        return f"no verdict yet: {self.why}" if self.why else super().__str__()


class Point(Scored):
    until: float
    """Unix time."""
    cumulative: int
    """How many records had been scored by then."""


class Group(Scored):
    column: str
    name: str


class Band(BaseModel):
    """A tenth of the records, by risk."""

    records: int
    predicted: float
    observed: Interval


class Performance(BaseModel):
    recent: Verdict
    timeline: list[Point]
    """The models of each time, which need not be like the served ones."""
    groups: list[Group]
    calibration: dict[str, list[Band]]
    """Of `mesh` and `alone`. With more than two classes, all are taken together."""
    threshold: Threshold | None
    since_pinning: Scored
    """Here the model is whichever was the latest, and the other is the pinned one."""


def read_performance(setup: Setup, database: Database) -> Performance:
    with database.snapshot():
        recent = RecentPeriods(database, groups=True)
        selection = recent.select()
        groups = list(_groups(setup, database, selection))
    return Performance(
        recent=Verdict.on(recent, selection),
        timeline=list(_timeline(periods.latest(database, math.inf))),
        groups=groups,
        calibration=_calibration(selection.histogram.classes()),
        threshold=read_threshold(database, setup.schema),
        since_pinning=Scored.of(since_pinning(database)),
    )


def read_verdict(database: Database) -> tuple[Verdict, bool]:
    """The verdict, and whether the mesh model is worse than alone beyond chance and by enough to matter."""
    recent = RecentPeriods(database)
    selection = recent.select()
    verdict = Verdict.on(recent, selection)
    gains = [found.gain for found in (selection.latest(LATEST).compare(), verdict.auroc) if found]
    return verdict, any(gain.value < -max(HARM, ALARM_ERRORS * gain.margin / Z95) for gain in gains)


def _groups(setup: Setup, database: Database, selection: SelectedPeriods) -> Iterator[Group]:
    groups = Groups(setup.schema, setup.config.monitor.groups)
    probed: dict[GroupKey, dict[int, Truth]] = defaultdict(dict)
    for number in {each.now.probe for each in selection.matches}:
        probe = Probe.load(database, number)
        values = translate(probe.values, probe.schema, setup.schema)
        for column, name, rows in groups.split(values, groups.encoding.cells(values)):
            probed[column, name][number] = rows
    for column, names in groups.names.items():
        for name in dict.fromkeys(names):
            its = selection.of_group((column, name), probed[column, name])
            if its.matches:
                yield Group(column=column, name=name, records=its.histogram.records, auroc=its.compare())


def _timeline(life: list[Period]) -> Iterator[Point]:
    """Spans of about equal size, since one period alone is too small to tell two good models apart."""
    ends = np.cumsum([period.histogram.records for period in life], dtype=np.int64)
    points = min(POINTS, math.ceil(ends[-1] / periods.PERIOD / 2)) if life else 0
    lasts = {int(np.abs(ends - ends[-1] * (n + 1) / points).argmin()) for n in range(points)}
    first = 0
    for last in sorted(lasts):
        scored = Scored.of(Histogram.sum(period.histogram for period in life[first : last + 1]))
        yield Point(until=life[last].last_at, cumulative=int(ends[last]), **dict(scored))
        first = last + 1


def _calibration(classes: list[PairedScores]) -> dict[str, list[Band]]:
    if not any(pairs.is_enough for pairs in classes):
        return {"mesh": [], "alone": []}
    truth, mesh, alone, counts = map(np.concatenate, zip(*classes, strict=True))
    risks = {"mesh": MIDDLES[mesh], "alone": MIDDLES[alone]}
    return {name: calibration_bands(truth, each, counts) for name, each in risks.items()}


def calibration_bands(truth: Truth, risks: Risks, counts: Levels) -> list[Band]:
    """Bands of about equal size, with Wilson's interval for the share that had the outcome."""
    places = np.unique(risks, return_inverse=True)[1]
    sizes = np.bincount(places, counts)
    bands = ((np.cumsum(sizes) - sizes / 2) / sizes.sum() * CALIBRATION_BANDS).astype(np.intp)[places]
    sums = (np.bincount(bands, each).tolist() for each in (counts, counts * risks, counts * truth))
    return [
        Band(records=int(records), predicted=risk / records, observed=wilson(hits, records))
        for records, risk, hits in zip(*sums, strict=True)
        if records
    ]


def wilson(hits: float, records: float) -> Interval:
    middle = (hits + Z95**2 / 2) / (records + Z95**2)
    margin = Z95 * math.sqrt(hits * (1 - hits / records) + Z95**2 / 4) / (records + Z95**2)
    return Interval(value=hits / records, low=max(0.0, middle - margin), high=min(1.0, middle + margin))
