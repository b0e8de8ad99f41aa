"""When a joint window is due. It follows the rule of `privacy/schedule.py`, over all members together.

At the end of each period a member counts the patients who are new to the open window, with its own noise,
and tells its peers. Nothing else that decides here is drawn from patients.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wardmesh.models.privacy.mechanism import UNIT, Mechanism
from wardmesh.models.privacy.schedule import Awaiting, Decision, Gathering, Waiting, WindowRule


class Standing(NamedTuple):
    """What a member says of the open window."""

    patients: float = 0.0
    overdue: bool = False


def count_period(rule: WindowRule, now: float, gathering: Gathering, waiting: Waiting) -> Gathering:
    """`now` is the end of a period. The count leaves, so its patients pay for it at once."""
    if not (rule.budget and rule.budget.sized):
        return gathering
    count = np.array([waiting.count("new", now) * UNIT], np.int64)
    noised = float(Mechanism(rule.budget.rho_per_size, rule.noise).measure(count, 1, 1).sums[0])
    waiting.charge("new", now)
    # A floor at zero would bias the members' sum upwards, and none would let empty periods hide records.
    return {**gathering, "patients": max(-rule.fewest, gathering["patients"] + noised)}


def standing(rule: WindowRule, now: float, gathering: Gathering) -> Standing:
    return Standing(gathering["patients"], now >= rule.deadline(gathering))


def is_due(standings: Collection[Standing], wanted: int, colluders: int) -> bool:
    """Colluders cannot bring a deadline forward, nor can a newcomer's calendar.

    `wanted` is for each member. For all together, more windows would add back the noise that is saved.
    """
    overdue = sum(each.overdue for each in standings)
    return overdue > colluders or 0 < wanted * len(standings) <= sum(each.patients for each in standings)


def records_due(
    rule: WindowRule, now: float, gathering: Gathering, awaiting: Awaiting | None, waiting: Waiting
) -> Decision:
    """Which records a member brings. If many lack their labels it brings none, and holds nobody up."""
    unsized = rule.budget and replace(rule.budget, sized=False)
    return replace(rule, budget=unsized).decide(now, gathering, awaiting, waiting)
