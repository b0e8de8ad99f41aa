"""A person's say over each release. They see the release and nothing else, so their choice leaks nothing."""

from dataclasses import dataclass
from typing import Any, Literal

from wardmesh.models.classifier import State
from wardmesh.node.store import audit
from wardmesh.node.store.database import Database
from wardmesh.protocol.codec import unpack
from wardmesh.protocol.envelope import Envelope
from wardmesh.protocol.identity import Identity
from wardmesh.streams.errors import InputError

Decision = Literal["approved", "refused"]


@dataclass(frozen=True)
class Entry:
    """One line of the ledger, and what became of its message."""

    entry: int
    at: float
    strategy: str
    kind: str
    recipient: str
    epoch: int
    version: int
    size: int
    sha256: str
    epsilon: float | None
    state: Literal["awaiting approval", "refused", "released"]
    confirmed_by: tuple[str, ...]


def entries(database: Database, newest: int = -1) -> list[Entry]:
    """The ledger, oldest first."""
    rows = database.rows(
        "SELECT entry, at, strategy, kind, recipient, epoch, version, size, sha256, epsilon, CASE"
        "  WHEN entry IN (SELECT each.value FROM facts, json_each(facts.value) each WHERE name = 'refused')"
        "   THEN 'refused'"
        "  WHEN entry IN (SELECT entry FROM outbox WHERE leaves IS NULL AND decision IS NULL)"
        "   THEN 'awaiting approval'"
        "  ELSE 'released' END,"
        " (SELECT group_concat(member, ' ') FROM confirmed WHERE entry = ledger.entry)"
        " FROM ledger ORDER BY entry DESC LIMIT ?",
        (newest,),
    )
    lines: list[Any] = [(*line, tuple(sorted((members or "").split()))) for *line, members in reversed(rows)]
    return [Entry(*line) for line in lines]


def content(database: Database, identity: Identity, entry: int) -> State:
    """Exactly what peers get from a release that is waiting, or is the latest."""
    sealed = database.value("SELECT sealed FROM outbox WHERE entry = ?", (entry,))
    if sealed is None:
        raise InputError(f"release {entry} is not kept: only the latest and those that await approval are")
    body: State = unpack(Envelope.parse(sealed).payload(identity), trusted=True)
    return body


def decide(database: Database, entry: int, decision: Decision, by: str) -> None:
    """The node acts on it within a second, or when it next starts."""
    with database.transaction():
        undecided = "entry = ? AND leaves IS NULL AND decision IS NULL"
        if not database.execute(
            f"UPDATE outbox SET decision = ? WHERE {undecided}", (decision, entry)
        ).rowcount:
            raise InputError(f"release {entry} does not await approval; see `wardmesh releases list`")
        if decision == "refused":
            database.note(refused=[*database.fact("refused", ()), entry])
        audit.record(database, f"release {decision}", entry=entry, by=by)
