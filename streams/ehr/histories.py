"""An item's versions, played in order: what stands of a visit or a result, and what was known when."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from wardmesh.streams.ehr.events import Cells, Event, Key, Result, Step, Visit

Dated = TypeVar("Dated", Visit, Result)
Measurement = list[Result]
"""One measurement, and each correction of it."""


def in_order(versions: list[Event]) -> list[Event]:
    """`versions` are in their order of coming, which settles ties."""
    if len(versions) == 1 or any(each.stamp is None for each in versions):
        return versions
    return sorted(versions, key=lambda each: (each.stamp, each.step if isinstance(each, Result) else 0))


def known_by(versions: Sequence[Dated], cutoff: float) -> list[Dated]:
    """Those that had been recorded by then.

    A later version that claims no later time has kept the first one's date, so its stamp counts instead.
    """
    found, claimed = [], -math.inf
    for each in versions:
        known = math.inf if each.known is None else each.known
        if known <= claimed:
            known = max(claimed, math.inf if each.stamp is None else each.stamp)
        elif known < math.inf:
            claimed = known
        if known <= cutoff:
            found.append(each)
    return found


def readings_of(versions: list[Event]) -> tuple[list[Measurement], list[Measurement]]:
    """Those that stand, and those that were withdrawn."""
    standing: dict[tuple[float | None, Key | None], Measurement] = {}
    withdrawn: list[Measurement] = []
    for each in versions:
        if not isinstance(each, Result):
            withdrawn += standing.values()
            standing = {}
            continue
        key = (None, None) if each.step == Step.REPLACE else (each.time, each.order)
        if key not in standing and each.step in (Step.CORRECT, Step.WITHDRAW):
            # A correction may come under another order's number, or mend the time itself.
            same_time = (other for other in reversed(standing) if other[0] == each.time)
            same_order = (other for other in reversed(standing) if other[1] == each.order)
            key = next(same_time, None) or next(same_order, key)
        if each.step != Step.WITHDRAW:
            standing.setdefault(key, []).append(each)
        elif key in standing:
            withdrawn.append(standing.pop(key))
    return list(standing.values()), withdrawn


@dataclass
class Stay:
    """A visit as some of its versions leave it."""

    last: Visit
    cancelled: bool = False
    selected: bool = False
    classes: set[str] = field(default_factory=set)
    arrived: float | None = None
    ended: float | None = None
    born: float | None = None
    cells: Cells = field(default_factory=dict)
    ever: set[str] = field(default_factory=set)
    """The cells that were true at any time."""


def stay_of(versions: Sequence[Event]) -> Stay | None:
    visits = [each for each in versions if isinstance(each, Visit)]
    if not visits:
        return None
    standing = _standing(versions)
    stay, left = Stay(visits[-1], cancelled=not standing), None
    for each in standing:
        if each.step == Step.REPLACE:
            stay.cells, stay.ended = {}, None
        if each.selected:
            left = None
        elif stay.selected and each.classes and left is None:
            left = each.stamp or each.known  # as when the patient is admitted under the same number
        stay.selected |= each.selected
        stay.classes.update(each.classes)
        stay.cells |= each.cells
        stay.ever.update(name for name, cell in each.cells.items() if cell is True)
        stay.born = stay.born if each.born is None else each.born
        stay.ended = None if each.step == Step.CANCEL_END else each.ended or stay.ended
    stay.ended = _earliest([stay.ended, left])
    # The earliest, since an admission often overwrites it, and the prediction time must never move later.
    stay.arrived = _earliest(each.arrived for each in standing if each.selected == stay.selected)
    return stay


def _standing(versions: Sequence[Event]) -> list[Visit]:
    """Those that no later one has taken back. None at all, if the visit is cancelled."""
    kept: list[Visit] = []
    cancelled = False
    for each in versions:
        if not isinstance(each, Visit) or each.step == Step.WITHDRAW:
            kept, cancelled = [], True
        elif each.step == Step.CANCEL_OPEN:
            visit = [other for other in kept if other.selected or not other.classes]
            admitted = len(visit) < len(kept) or (each.classes and not each.selected)
            # After an emergency visit has become an admission, it is the admission that is cancelled.
            kept = visit if admitted and any(other.selected for other in visit) else []
            cancelled = not kept
        elif not cancelled or each.step in (Step.OPEN, Step.REPLACE):
            if each.step in (Step.CANCEL_END, Step.CANCEL_TRANSFER):
                undone = Step.END if each.step == Step.CANCEL_END else Step.TRANSFER
                since = max((n for n, other in enumerate(kept) if other.step == undone), default=len(kept))
                kept[since:] = [other for other in kept[since + 1 :] if other.step != Step.UPDATE]
            kept.append(each)
            cancelled = False
    return kept


def _earliest(times: Iterable[float | None]) -> float | None:
    return min((each for each in times if each is not None), default=None)
