"""The rules of privacy that the daemon, the simulator and the audit all apply to a strategy."""

from collections.abc import Iterable
from dataclasses import dataclass

from wardmesh.models.privacy.mechanism import Doubles, Mechanism, Repeats
from wardmesh.models.privacy.noise import Noise, discrete_gaussian
from wardmesh.models.strategy import Effects, Send, Strategy, Window
from wardmesh.streams.errors import InputError
from wardmesh.streams.records import Records


@dataclass(frozen=True)
class Spend:
    """What a window has cost, in ρ."""

    admitted: float
    """The patient of each admitted record."""
    repeat_price: float = 0.0


def close_window(
    strategy: Strategy,
    index: int,
    records: Iterable[Records] | None,
    noise: Noise = discrete_gaussian,
    repeat_visits: Iterable[tuple[Records, Doubles]] = (),
) -> tuple[Effects, Spend | None]:
    """The effects, and their cost if there is a budget. `records` is None if they wait for a later window.

    A private strategy that never calls the mechanism has its own, and is charged all that it was allowed.
    """
    budget = strategy.context.budget
    mechanism = Mechanism(budget.rho_per_release if budget else None, noise)
    repeats = Repeats(budget.rho_per_repeat, repeat_visits, noise) if budget and budget.repeats else None
    effects = strategy.close_window(
        Window(index, () if records is None else records, mechanism, repeats, records is None)
    )
    if budget is None:
        return effects, None
    admitted = budget.rho_per_release * min(mechanism.spent or 1, 1) + budget.rho_per_size
    return effects, Spend(admitted, repeats.price if repeats else 0.0)


def between_windows(strategy: Strategy, effects: Effects) -> Effects:
    """Check the effects of any event but a closed window."""
    if strategy.context.budget and any(isinstance(effect, Send) for effect in effects):
        raise InputError(
            f"strategy {strategy.name!r} is marked private, and tried to send outside `close_window`, where "
            "no budget is spent; mend it, or leave `private` false"
        )
    return effects
