"""The latest message that the node has taken in on each of its peers' channels."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from wardmesh.models.strategy import JOINT
from wardmesh.node.store.database import Database
from wardmesh.protocol.names import Channel, SignedStamp

if TYPE_CHECKING:
    from wardmesh.protocol.mesh import Received


class Heard(NamedTuple):
    version: int
    at: float


def add(database: Database, messages: Iterable["Received"], now: float) -> None:
    database.connection.executemany(
        "INSERT OR REPLACE INTO held VALUES (?, ?, ?, ?, ?, ?, ?)",
        [(m.sender, m.kind, m.to or "", m.epoch, m.version, m.receipt, now) for m in messages],
    )


def drop(database: Database, sender: str) -> None:
    database.execute("DELETE FROM held WHERE sender = ?", (sender,))


def by_channel(database: Database) -> dict[Channel, SignedStamp]:
    rows = database.rows("SELECT sender, kind, recipient, epoch, version, receipt FROM held")
    return {Channel(sender, kind, to or None): SignedStamp(*rest) for sender, kind, to, *rest in rows}


def by_sender(database: Database, kind: str | None = None) -> dict[str, Heard]:
    """Each peer's highest version and latest arrival, among its strategy's messages or one kind of them."""
    rows = database.rows(
        "SELECT sender, max(version), max(at) FROM held WHERE kind = coalesce(?, kind)"
        " AND kind NOT GLOB ? GROUP BY sender ORDER BY sender",
        (kind, f"{JOINT}*"),
    )
    return {sender: Heard(version, at) for sender, version, at in rows}
