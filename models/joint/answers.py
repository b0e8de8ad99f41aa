"""One joint window's questions at one member: its shares of the answers, and what the totals teach.

The daemon masks each share and the simulator does not. All else is here, for both.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wardmesh.models.classifier import State
from wardmesh.models.privacy.joint import NoiseShare, Thresholds
from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.privacy.mechanism import UNIT, Doubles, Noised, Repeats
from wardmesh.models.privacy.noise import Integers, Noise, discrete_gaussian
from wardmesh.models.strategy import Effects, JointWindow, Query, Rejected, Strategy
from wardmesh.streams.records import Records

MOST_QUESTIONS = 32
KEPT_FROM = 0.5
"""A window that ends early is kept if this share of its budget was answered, or nothing was left to ask.
Otherwise its answers are dropped, and its records wait for the next with what they have left."""
_LEAST_LEFT = 0.25  # of a window's budget; records with less would hold back the new ones beside them
_LEAST_SHARE = 1e-12  # keeps the noise far inside the ring


@dataclass(frozen=True)
class Cost:
    """Of one question, in ρ: to each admitted record's patient, and as the price of a repeat visit."""

    admitted: float = 0.0
    repeat_price: float = 0.0


class Answers:
    def __init__(
        self,
        strategy: Strategy,
        window: bytes,
        terms: Budget,
        thresholds: Thresholds,
        left: float = 1.0,
        noise: Noise = discrete_gaussian,
        derived: dict[Hashable, Any] | None = None,
    ) -> None:
        """`terms` is the consortium's budget. This member's records have the share `left` of their own."""
        budget, honest = strategy.context.budget, thresholds.honest
        assert budget, "joint noise is a way to keep the guarantee"
        self._terms, self._budget = terms, budget
        self._main = NoiseShare(terms.rho_per_release, honest, noise, left * budget.rho_per_release)
        self._repeats = NoiseShare(terms.rho_per_repeat, honest, noise)
        main, repeats = (thresholds.partners * each.variance(1, 1) for each in (self._main, self._repeats))
        self.inquiry = strategy.joint_inquiry(
            JointWindow(window, main, repeats if terms.repeats else None, {} if derived is None else derived)
        )
        self._contributors = self._taken = 0
        self._answered = 0.0

    @property
    def price(self) -> float:
        """The most that this window costs an admitted record's patient."""
        return self._main.price

    @property
    def rebate(self) -> float:
        """How much less that is than a release with this member's own noise."""
        return self._budget.rho_per_release - self.price

    @property
    def exhausted(self) -> bool:
        return self._main.left() < 1e-9 or self._taken >= MOST_QUESTIONS

    def frame(self) -> State | None:
        """The next question as this member would put it, or None if the window should end."""
        with suppress(Rejected):
            return None if self.exhausted else self.inquiry.ask(self._main.left())
        return None

    def read(self, question: State) -> Query:
        """Raises `Rejected` for one that is malformed or cannot be paid for."""
        query = self.inquiry.read(question)
        # Repeat visits are asked about once, since their weights follow from that one price.
        affordable = (
            self._terms.repeats and self._repeats.left() == 1 and query.share <= 1
            if query.of_repeats
            else query.share <= self._main.left() + 1e-12
        )
        if not (affordable and query.share >= _LEAST_SHARE and not self.exhausted):
            raise Rejected("the question asks for more than is left of the window's budget")
        return query

    def bring(self, records: Iterable[Records], repeat_visits: Iterable[tuple[Records, Doubles]]) -> None:
        """This member's records, before its first share. They may be read many times."""
        repeats = Repeats(self._terms.rho_per_repeat, repeat_visits) if self._budget.repeats else None
        self.inquiry.bring(records, repeats)

    def share(self, query: Query) -> Integers:
        """This member's sums with its share of the noise."""
        return self._payer(query).measure(self.inquiry.sums(query), query.sensitivity, query.share)

    def paid(self, query: Query) -> None:
        """In place of `share`, for a question that an earlier process answered."""
        self._payer(query).paid(query.share)

    def variance(self, query: Query) -> float:
        """Of the noise in one member's share."""
        return self._payer(query).variance(query.share, query.sensitivity)

    def cost(self, query: Query) -> Cost:
        if query.of_repeats:
            return Cost(repeat_price=self._terms.rho_per_repeat * query.share * self._budget.repeats)
        return Cost(admitted=self._main.price * query.share)

    def take(self, query: Query, total: Integers, contributors: int, own: Integers) -> None:
        """`own` is this member's part of `total`. Raises `Rejected` if no records could give that total."""
        variance = self.variance(query)
        others = Noised((total - own) / UNIT, variance * (contributors - 1))
        self.inquiry.take(query, Noised(total / UNIT, variance * contributors), others)
        self._contributors, self._taken = contributors, self._taken + 1
        self._answered += query.share * (not query.of_repeats)

    def conclude(self) -> Effects | None:
        """The release, or None if the window has ended too early to keep, or its totals are of no use."""
        with suppress(Rejected):
            if self._answered >= KEPT_FROM or (self._taken and self.inquiry.ask(1.0) is None):
                return self.inquiry.conclude(self._contributors)
        return None

    def _payer(self, query: Query) -> NoiseShare:
        return self._repeats if query.of_repeats else self._main


def left_after(left: float, paid: float) -> float:
    """What records that had `left` of a budget have after a window that was not kept, and that took the share
    `paid` of it. If that is too little they are given up, and the next window has a whole budget."""
    return left * (1 - paid) if left * (1 - paid) >= _LEAST_LEFT else 1.0
