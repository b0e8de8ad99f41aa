"""The privacy that a node has spent, read from its ledger."""

from dataclasses import dataclass

from wardmesh.models.privacy.ledger import epsilon_of
from wardmesh.node.store.database import Database
from wardmesh.node.store.sharing.journal import current_epoch
from wardmesh.node.store.sharing.releases import DISCLOSED


@dataclass(frozen=True)
class Guarantee:
    """It covers all that the node has ever sent. Both are None once anything left without one."""

    epsilon: float | None
    delta: float | None
    colluders: int | None = None
    """Once it has answered in a joint window: how many may have colluded in each, for `epsilon` to hold."""
    epsilon_if_more_collude: float | None = None

    def __str__(self) -> str:
        if self.epsilon is None:
            return "none: this node has shared without the guarantee"
        told = f"ε = {self.epsilon:.3g}, δ = {self.delta:.3g} for each patient, over this node's whole life"
        if self.epsilon_if_more_collude is None:
            return told
        assumption = f"at most {self.colluders} of a joint window's members colluded or deviated"
        return f"{told}, if {assumption}; ε = {self.epsilon_if_more_collude:.3g} if more did"


def guarantee(database: Database) -> Guarantee:
    """Of all that has left. It never falls, since each epoch counts at its largest budget."""
    disclosed = f"ledger AS this WHERE {DISCLOSED}"
    if database.value(f"SELECT 1 FROM {disclosed} AND rho IS NULL LIMIT 1"):
        return Guarantee(None, None)
    # A node that once lost its journal cannot be sure which of its releases left.
    known = "ledger WHERE rho IS NOT NULL" if current_epoch(database) > 1 else disclosed
    epochs = database.rows(f"SELECT max(rho), max(epsilon), max(delta) FROM {known} GROUP BY epoch")
    if not epochs:
        return Guarantee(0.0, 0.0)
    rho, epsilon, delta = (max(column) for column in zip(*epochs, strict=True))
    smallest_delta = database.value("SELECT min(delta) FROM ledger")
    if (count := current_epoch(database)) > 1:
        # A patient may spend again in each epoch, even in one whose entries were lost with the journal.
        epsilon = max(epsilon, epsilon_of(rho * count, smallest_delta))
    [(colluders, honest)] = database.rows("SELECT min(colluders), max(honest) FROM shares")
    if honest is None:
        return Guarantee(epsilon, delta)
    # A share alone costs ρh, and no patient's ρ add up to more than the budget.
    return Guarantee(
        epsilon, delta, colluders, max(epsilon, epsilon_of(rho * count * honest, smallest_delta))
    )
