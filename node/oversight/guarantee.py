"""The privacy that a node has spent, read from its ledger."""

from dataclasses import dataclass

from wardmesh.models.privacy.ledger import epsilon_of
from wardmesh.node.store.database import Database
from wardmesh.node.store.journal import current_epoch


@dataclass(frozen=True)
class Guarantee:
    """It covers all that the node has ever sent. Both are None once anything left without one."""

    epsilon: float | None
    delta: float | None

    def __str__(self) -> str:
        if self.epsilon is None:
            return "none: this node has shared without the guarantee"
        return f"ε = {self.epsilon:.3g}, δ = {self.delta:.3g} for each patient, over this node's whole life"


def guarantee(database: Database) -> Guarantee:
    """It never falls: the ledger only grows, and each epoch counts at its largest budget."""
    if database.value("SELECT 1 FROM ledger WHERE rho IS NULL LIMIT 1"):
        return Guarantee(None, None)
    epochs = database.rows("SELECT max(rho), max(epsilon), max(delta) FROM ledger GROUP BY epoch")
    if not epochs:
        return Guarantee(0.0, 0.0)
    rho, epsilon, delta = (max(column) for column in zip(*epochs, strict=True))
    if (count := current_epoch(database)) > 1:
        # A patient may spend again in each epoch, even in one whose entries were lost with the journal.
        smallest_delta = database.value("SELECT min(delta) FROM ledger")
        epsilon = max(epsilon, epsilon_of(rho * count, smallest_delta))
    return Guarantee(epsilon, delta)
