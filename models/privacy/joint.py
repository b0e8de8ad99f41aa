"""A member's share of the noise on a sum that several add up (Kairouz, Liu and Steinke 2021).

Of a window's n partners, at most c collude or deviate. Each adds the variance σ²/h, and a total is unmasked
only if h + c have contributed. So h honest shares are in it, which is all of σ².
"""

import math
from dataclasses import dataclass

import numpy as np

from wardmesh.models.privacy.ledger import Budget, epsilon_of
from wardmesh.models.privacy.mechanism import UNIT, Mechanism
from wardmesh.models.privacy.noise import Integers, Noise

FEWEST_MEMBERS = 3
"""Of a sum of two, each could subtract its own term."""
DROPOUTS = 2
"""That a window bears, if its quorum allows. Each makes every share of the noise larger."""
_WEIGHT_BITS = 12


def usual_colluders(members: int) -> int:
    return members // 3


@dataclass(frozen=True)
class Thresholds:
    partners: int
    colluders: int

    @property
    def quorum(self) -> int:
        """q. Any two quorums have an honest member in common."""
        return (self.partners + self.colluders) // 2 + 1

    @property
    def honest(self) -> int:
        """h: the honest shares of the noise that any total holds at least."""
        return self.fewest_contributors - self.colluders

    @property
    def fewest_contributors(self) -> int:
        return self.partners - min(DROPOUTS, max(0, self.partners - self.quorum))

    @property
    def fewest_partners(self) -> int:
        """That a window needs, where `partners` is the whole roster. Two cannot then run side by side."""
        return max(FEWEST_MEMBERS, self.quorum)


def epsilon_alone(budget: Budget, honest: int) -> float:
    """The ε that a member's own shares of the noise give, which holds even if the assumption fails."""
    return epsilon_of(budget.rho * honest, budget.delta)


class NoiseShare:
    """Spends one window's budget `rho` as one of `honest` members, question by question."""

    def __init__(self, rho: float, honest: int, noise: Noise, affordable: float = math.inf) -> None:
        """A member whose patients can afford less than `rho` scales its sums down to that."""
        self._mechanism = Mechanism(rho * honest, noise)
        self._weight = math.sqrt(min(1.0, affordable / rho))
        self.price = min(rho, affordable)
        """What all of the budget costs a patient."""

    def variance(self, share: float, sensitivity: float) -> float:
        return self._mechanism.variance(share, sensitivity)

    def left(self) -> float:
        return 1 - self._mechanism.spent

    def paid(self, share: float) -> None:
        """An earlier process has answered a question for this share."""
        self._mechanism.spent += share

    def measure(self, sums: Integers, sensitivity: float, share: float) -> Integers:
        """In `UNIT`s. It gives the guarantee only inside a total, so it leaves under masks alone."""
        if self._weight < 1:
            # Rounding down moves the vector by less than the root of its length, which the weight allows for.
            weight = self._weight - math.sqrt(len(sums)) / (UNIT * sensitivity)
            sums = sums * max(0, int(weight * (1 << _WEIGHT_BITS))) >> _WEIGHT_BITS
        return (self._mechanism.measure(sums, sensitivity, share).sums * UNIT).astype(np.int64)
