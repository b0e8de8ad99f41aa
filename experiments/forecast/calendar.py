"""When windows close and what they hold, by the nodes' own rule, for records that come at an even rate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from wardmesh.models.joint.schedule import count_period, is_due, standing
from wardmesh.models.privacy.schedule import NO_RECORDS, Counted, WindowRule, opened_at


@dataclass(frozen=True)
class Closed:
    at: float
    """In seconds since joining."""
    patients: float


@dataclass
class _Arrivals:
    """New patients at so many a second, each with a label."""

    rate: float
    counted: float = 0.0

    def count(self, which: Counted, time: float) -> int:
        return round(self.rate * time) - round(self.rate * self.counted)

    def charge(self, which: Counted, time: float) -> None:
        self.counted = time

    def count_arrived(self) -> int:
        return 0

    def stop_awaiting(self) -> None:
        pass


def own_windows(rule: WindowRule, rate: float, span: float) -> list[Closed]:
    rule, gathering, found = _expected(rule), opened_at(0.0, 0.0), []
    # A count at a deadline takes the window's patients afresh, so the two kinds are kept apart.
    arrivals = {overdue: _Arrivals(rate) for overdue in (False, True)}
    for now in _period_ends(rule, span):
        decision = rule.decide(now, gathering, None, arrivals[now >= rule.deadline(gathering)])
        if decision.due not in (None, NO_RECORDS):
            found.append(Closed(now, rate * (now - gathering["opened"])))
            arrivals = {overdue: _Arrivals(rate, now) for overdue in arrivals}
        gathering = decision.gathering
    return found


def joint_windows(rule: WindowRule, rates: Sequence[float], span: float) -> list[Closed]:
    """Members who join together share their deadlines, so they count as one."""
    rule, gathering, arrivals, found = _expected(rule), opened_at(0.0, 0.0), _Arrivals(sum(rates)), []
    for now in _period_ends(rule, span):
        gathering = count_period(rule, now, gathering, arrivals)
        if is_due([standing(rule, now, gathering)], rule.wanted * len(rates), 0):
            found.append(Closed(now, arrivals.rate * (now - gathering["opened"])))
            gathering = opened_at(now, now)
    return found


def _expected(rule: WindowRule) -> WindowRule:
    return replace(rule, late_labels=False, noise=lambda sums, _: sums)


def _period_ends(rule: WindowRule, span: float) -> list[float]:
    return [rule.period * number for number in range(1, int(span / rule.period + 1e-9) + 1)]
