"""When a private window closes. The daemon and the simulator both ask here, at the end of each period.

Peers can see when a window closes, so the choice rests on the clock and on noised counts alone. One patient
moves each count by 1 at most, and pays for it from the shares that `Budget` keeps back.

Size. Every release carries the same noise, so a window gathers records until it has as many patients as the
strategy wants, or is as old as `longest`. Each period adds a noised count of the patients who are new to it.
The sum of so many is too rough to tell a small window from an empty one, so a deadline has its own count.

Late labels. They are seldom a fair sample: an admission is known in hours, and its absence only at discharge.
So a window that lacks many then waits for them. A patient is in two such counts at most, of those with or
without a label and of the labels that then came.
"""

import math
from dataclasses import dataclass
from typing import Literal, Protocol, TypedDict

import numpy as np

from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.privacy.mechanism import UNIT, Mechanism
from wardmesh.models.privacy.noise import Noise, discrete_gaussian

TOLERATED_SHARE = 0.05
"""Of a window's patients, who may lack a label. Some never come, and the others join the next window."""
STANDARD_ERRORS = 4.0
"""Noise alone takes one count in 30,000 past so many."""
NO_RECORDS = -math.inf
"""A time by which no record is due."""

Counted = Literal["new", "overdue", "labelled", "unlabelled"]
SIZES: tuple[Counted, ...] = ("new", "overdue")
"""The counts of a window's size. They take the same patients, and each takes a patient once."""


class Gathering(TypedDict):
    """A window that still takes records."""

    opened: float
    released: float
    """When the last release was made, with or without records."""
    patients: float
    overdue: float
    """These two are sums of noised counts: those before a deadline, and those at one."""


def opened_at(opened: float, released: float) -> Gathering:
    return Gathering(opened=opened, released=released, patients=0.0, overdue=0.0)


class Awaiting(TypedDict):
    """A window that has all its records, and waits for their labels."""

    due: float
    until: float
    """When it closes in any case."""
    missing: float
    patients: float
    """These two are noised counts: of the labels that are missing, and of all its patients."""
    counts: int
    """How many noised counts `missing` is the sum of."""


class Waiting(Protocol):
    """The records that wait for the open window."""

    def count(self, which: Counted, time: float) -> int:
        """The patients with such a record that is due at `time`, who can afford it and are not yet counted.

        Those of `SIZES` have a labelled record, and are charged by `charge`, or else with their release. The
        others are charged at once, and the labels of "unlabelled" ones are then awaited.
        """

    def charge(self, which: Counted, time: float) -> None:
        """The window stays open, so the patients in this count of its size pay for it now."""

    def count_arrived(self) -> int:
        """How many of the awaited labels have come. They are no longer awaited."""

    def stop_awaiting(self) -> None: ...


@dataclass(frozen=True)
class Decision:
    due: float | None
    """Release the records that were due by then. With `NO_RECORDS` the last release goes out again, and with
    None nothing does."""
    gathering: Gathering
    awaiting: Awaiting | None


@dataclass(frozen=True)
class WindowRule:
    period: float
    longest: float
    """No more time than this passes between releases."""
    wait_for_label: float
    wanted: int
    """The patients that make a window worth closing."""
    budget: Budget | None
    late_labels: bool
    noise: Noise = discrete_gaussian

    def decide(
        self, now: float, gathering: Gathering, awaiting: Awaiting | None, waiting: Waiting
    ) -> Decision:
        """`now` is the end of a period."""
        sized = bool(self.budget and self.budget.sized and not awaiting)
        overdue = now >= self.deadline(gathering)
        which: Counted = "overdue" if overdue else "new"
        if sized:
            key: Literal["overdue", "patients"] = "overdue" if overdue else "patients"
            gathering, count = gathering.copy(), self._noised(waiting.count(which, now), self._rho_per_size)
            # Without the floor, many empty periods could leave a sum so low that it hid later records.
            gathering[key] = max(0.0, gathering[key] + count)
            # At its deadline a window needs only to be told from an empty one.
            if gathering[key] < max(self.fewest, 0 if overdue else self.wanted):
                waiting.charge(which, now)
                if not overdue:
                    return Decision(None, gathering, None)
                return Decision(NO_RECORDS, {**gathering, "released": now}, None)
        if self.late_labels:
            awaiting = self._count_labels(now, awaiting, waiting)
            tolerated = self._margin(self._rho_per_label_count) * math.sqrt(awaiting["counts"])
            tolerated = max(tolerated, TOLERATED_SHARE * awaiting["patients"])
            if awaiting["missing"] > tolerated and now < awaiting["until"]:
                if sized:
                    waiting.charge(which, now)
                return Decision(NO_RECORDS, {**gathering, "released": now}, awaiting)
            waiting.stop_awaiting()
        due = awaiting["due"] if awaiting else now
        return Decision(due, opened_at(due, now), None)

    @property
    def periods(self) -> int:
        """The most that pass between two releases."""
        return max(1, int(self.longest // self.period)) if self.budget and self.budget.sized else 1

    def deadline(self, gathering: Gathering) -> float:
        """The end of the period at which a release is made at the latest."""
        return (math.floor(gathering["released"] / self.period + 1e-9) + self.periods) * self.period

    def expected(self, gathering: Gathering, now: float) -> float:
        """When the next release will be made, if records keep coming as they have in this window."""
        passed = math.floor(now / self.period) - math.floor(gathering["opened"] / self.period + 1e-9)
        rate = gathering["patients"] / max(passed, 1)
        periods = math.ceil((self.wanted - gathering["patients"]) / rate) if rate else math.inf
        coming = math.floor(now / self.period) + 1
        return max(coming * self.period, min((coming - 1 + periods) * self.period, self.deadline(gathering)))

    @property
    def fewest(self) -> float:
        """The patients that a window needs to close at its deadline."""
        return self._margin(self._rho_per_size)

    def _count_labels(self, now: float, awaiting: Awaiting | None, waiting: Waiting) -> Awaiting:
        rho = self._rho_per_label_count
        if awaiting:
            missing = awaiting["missing"] - self._noised(waiting.count_arrived(), rho)
            return {**awaiting, "missing": missing, "counts": awaiting["counts"] + 1}
        patients = missing = self._noised(waiting.count("unlabelled", now), rho)
        if missing > self._margin(rho):
            patients += self._noised(waiting.count("labelled", now), rho)
        return Awaiting(
            due=now, until=now + self.wait_for_label, missing=missing, patients=patients, counts=1
        )

    @property
    def _rho_per_size(self) -> float | None:
        return self.budget.rho_per_size if self.budget else None

    @property
    def _rho_per_label_count(self) -> float | None:
        return self.budget.rho_per_labels / 2 if self.budget else None

    def _margin(self, rho: float | None) -> float:
        return STANDARD_ERRORS * math.sqrt(Mechanism(rho).variance(1))

    def _noised(self, count: int, rho: float | None) -> float:
        return float(Mechanism(rho, self.noise).measure(np.array([count * UNIT], np.int64), 1, 1).sums[0])
