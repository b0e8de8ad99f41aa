"""The lifetime budget, and which records may take part in a release."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams.records import Records
from wardmesh.streams.schema import Schema

DEFAULT_EPSILON = 3.0
DEFAULT_DELTA = 1e-6
DEFAULT_RELEASES_PER_PATIENT = 2
"""For a strategy that takes only one record of a patient in each release."""
LATE_LABEL_SHARE, SIZE_SHARE = 0.03, 0.007
"""Of a release's budget, for the counts that decide when its window closes. Together they add 2.6% to its
noise, and by default each shows some 60 to 90 patients."""
SIZE_COUNTS = 3
"""The most that a patient pays for in one window: when new, when overdue, and as it closes."""
REPEAT_RESERVE, REPEAT_PRICE = 0.12, 0.007
"""Of a lifetime budget: what is kept for repeat visits, and the most that one costs. Most patients come
once, so the reserve is small. It still counts three more in full, and many where windows are large."""
_SPENT_AT_ONCE = 0.75  # of what a patient has left, so that later visits always count for something

Visits = NDArray[np.int64]
Rhos = NDArray[np.float64]


@dataclass(frozen=True)
class Budget:
    """All that a node ever sends is (ε, δ)-differentially private for each of its patients."""

    epsilon: float = DEFAULT_EPSILON
    delta: float = DEFAULT_DELTA
    releases_per_patient: int = DEFAULT_RELEASES_PER_PATIENT
    late_labels: bool = False
    """Whether a label can come after its record. A share is then kept for counting those that are missing."""
    sized: bool = False
    """Whether windows stay open until they have enough patients. A share is then kept for counting those."""
    repeats: bool = False
    """Whether the records that `admit` leaves out are counted as repeat visits, from a reserve."""

    @property
    def rho(self) -> float:
        """The zCDP budget of one patient's whole life."""
        return _rho(self.epsilon, self.delta)

    @property
    def rho_per_release(self) -> float:
        return self._slot - self.rho_per_labels - SIZE_COUNTS * self.rho_per_size

    @property
    def rho_per_labels(self) -> float:
        return self._kept_back(LATE_LABEL_SHARE * self.late_labels)

    @property
    def rho_per_size(self) -> float:
        return self._kept_back(SIZE_SHARE * self.sized)

    @property
    def rho_per_repeat(self) -> float:
        return REPEAT_PRICE * self.rho

    def most_spent(self, cost: float) -> float:
        """The most that a patient may have spent, and still afford `cost`."""
        return self.rho * (1 + 1e-9) - cost

    def price(self, *, size: bool) -> tuple[float, float]:
        """What a patient pays for a count of a window's size or labels, and the most they may have spent.

        They are in each kind of count for `releases_per_patient` windows at most. To count towards its size,
        they must be able to afford the release too.
        """
        if size:
            return self.rho_per_size, self.most_spent(self.rho_per_release + 2 * self.rho_per_size)
        return self.rho_per_labels, self.most_spent(self.rho_per_labels)

    @property
    def _slot(self) -> float:
        return self.rho * (1 - REPEAT_RESERVE * self.repeats) / self.releases_per_patient

    def _kept_back(self, share: float) -> float:
        """With many releases the shares shrink, so that all of them together never pay for a further one."""
        most = LATE_LABEL_SHARE + SIZE_COUNTS * SIZE_SHARE
        return share * min(1, 0.5 / self.releases_per_patient / most) * self._slot

    def admit(self, patients: NDArray[np.int64], spent: Rhos) -> NDArray[np.bool_]:
        """Choose a window's records: each patient's first, if that patient can still afford a release.

        `spent` is the ρ that each record's patient has spent so far. The choice for one patient depends on
        no other patient, so adding or removing one changes at most one record of the release. With
        `repeats`, give each patient's records in random order, since first visits are no fair sample.
        """
        first = np.zeros(len(patients), np.bool_)
        first[np.unique(patients, return_index=True)[1]] = True
        return first & (spent <= self.most_spent(self.rho_per_release + self.rho_per_size))

    def allowance(self, visits: Visits, spent: Rhos, admitted: NDArray[np.bool_]) -> Rhos:
        """The highest price at which a patient can pay for all their repeat visits in a window.

        At a price c, k visits of weight w cost c (k w)². `admitted` patients also have a record in it.
        """
        left = self.rho - spent - admitted * (self.rho_per_release + self.rho_per_size)
        return np.asarray(_SPENT_AT_ONCE * left.clip(0) / visits**2)


def repeat_cost(visits: Visits, allowance: Rhos, price: float) -> Rhos:
    """Each of a patient's repeat visits' part of what they cost together."""
    return np.asarray(visits * np.minimum(allowance, price))


def releasable(records: Records, schema: Schema) -> NDArray[np.bool_]:
    """Which records have the id and the patient that the schema asks for. No other can be accounted for."""
    named = records.named if schema.id else np.ones(len(records), np.bool_)
    return named & (not schema.patient if records.patients is None else records.patients != "")


def epsilon_of(rho: float, delta: float) -> float:
    """The ε that ρ-zCDP gives at δ (Canonne, Kamath and Steinke 2020, corollary 13).

    The bound holds at every Rényi order, so the best of a grid is a valid, very slightly loose one.
    """
    order = 1 + np.geomspace(1e-4, 1e6, 4000)
    bounds = order * rho + np.log1p(-1 / order) - (np.log(delta) + np.log(order)) / (order - 1)
    return max(0.0, float(bounds.min()))


@cache
def _rho(epsilon: float, delta: float) -> float:
    low, high = 0.0, epsilon
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if epsilon_of(middle, delta) <= epsilon else (low, middle)
    return low
