"""What leaves the node. Each message is written to the ledger, with its bytes, before it may be sent."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.strategy import Send
from wardmesh.node.folder import Setup
from wardmesh.node.store import audit, journal
from wardmesh.node.store.database import Database
from wardmesh.protocol.codec import pack
from wardmesh.protocol.envelope import Terms, seal
from wardmesh.protocol.names import Channel, Stamp

_OUTBOX = "outbox CROSS JOIN ledger USING (entry)"
"""CROSS makes SQLite start from the outbox, which is short, and not from a channel's whole history."""
_TIMED_BYTES = 16 << 10
"""The time that a smaller message takes says little about the link."""


@dataclass(frozen=True)
class Departure:
    """A message, and the time before which it may not leave."""

    at: float
    kind: str
    to: str | None
    sealed: bytes


class Outbox:
    def __init__(self, database: Database, setup: Setup, terms: Terms, budget: Budget | None) -> None:
        self._database = database
        self._folder = setup.folder
        self._identity = setup.identity()
        self._roster = setup.roster
        self._terms = terms
        self._budget = budget
        self._handed: set[int] = set()
        self._unjournaled = True
        self._guarantee_lost = False

    def put(self, send: Send, now: float, leaves: float | None, before: bytes | None = None) -> int:
        """Enter a message in the ledger, inside the caller's transaction. No `leaves` awaits approval."""
        database, budget = self._database, self._budget
        epoch = journal.current_epoch(database)
        channel = (send.kind, send.to or "")
        version = 1 + max(self.latest(*channel)[1], database.fact(f"floor {channel}", 0))
        payload = pack(send.body)
        sealed = seal(
            self._identity,
            self._roster,
            self._terms,
            kind=send.kind,
            to=send.to,
            epoch=epoch,
            version=version,
            payload=payload,
            encrypt=budget is None,
        )
        digest = hashlib.sha256(payload).hexdigest()
        spend = (budget.epsilon, budget.delta, budget.rho, budget.rho_per_release) if budget else (None,) * 4
        entry: int = database.value(
            "INSERT INTO ledger VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING entry",
            (now, self._terms.strategy, *channel, epoch, version, len(sealed), digest, *spend),
        )
        database.execute("INSERT INTO outbox VALUES (?, ?, NULL, ?, ?)", (entry, leaves, sealed, before))
        database.execute(
            f"DELETE FROM outbox WHERE entry IN (SELECT entry FROM {_OUTBOX}"
            " WHERE kind = ? AND recipient = ? AND leaves <= ? ORDER BY entry DESC LIMIT -1 OFFSET 1)",
            (*channel, now),
        )
        audit.record(
            database, "message", entry=entry, kind=send.kind, to=send.to, size=len(sealed), sha256=digest
        )
        # Without the guarantee there is no budget to protect, only the fact that it is gone.
        self._unjournaled |= budget is not None or not self._guarantee_lost
        self._guarantee_lost = budget is None
        return entry

    def latest(self, kind: str, recipient: str) -> tuple[int, int]:
        """The epoch and version of a channel's last entry."""
        found = self._database.rows(
            "SELECT epoch, version FROM ledger WHERE kind = ? AND recipient = ?"
            " ORDER BY epoch DESC, version DESC LIMIT 1",
            (kind, recipient),
        )
        return found[0] if found else (0, 0)

    def throughput(self, member: str, holds: Mapping[Channel, Stamp], now: float) -> float | None:
        """Bytes a second, from committing a large message to hearing for the first time that it is held."""
        rates = [
            size / (now - at)
            for channel, stamp in holds.items()
            for size, at in self._database.rows(
                "SELECT size, at FROM ledger WHERE kind = ? AND recipient = ? AND epoch = ? AND version = ?"
                " AND size >= ? AND at < ?"
                " AND NOT EXISTS (SELECT 1 FROM confirmed WHERE entry = ledger.entry AND member = ?)",
                (channel.kind, channel.to or "", *stamp, _TIMED_BYTES, now, member),
            )
        ]
        return max(rates, default=None)

    def note_held(self, member: str, holds: Mapping[Channel, Stamp]) -> None:
        """Take in which of our messages a peer holds. The mesh has checked any claim to one that we lack."""
        database = self._database
        for channel, stamp in holds.items():
            key = (channel.kind, channel.to or "")
            if stamp <= self.latest(*key) or stamp.epoch < journal.current_epoch(database):
                database.execute(
                    "INSERT OR IGNORE INTO confirmed SELECT entry, ? FROM ledger"
                    " WHERE kind = ? AND recipient = ? AND epoch = ? AND version = ?",
                    (member, *key, *stamp),
                )
            elif self._budget or stamp.epoch > journal.current_epoch(database):
                reason = f"{member} holds release {stamp.version} of ours, which this node has no record of"
                journal.halt(database, reason, stamp.epoch)
            else:
                # No budget is at stake; only go on from a version that the peer will accept.
                database.note(**{f"floor {key}": stamp.version})

    def awaits_approval(self) -> bool:
        return bool(self._database.value("SELECT 1 FROM outbox WHERE leaves IS NULL"))

    def departures(self) -> list[Departure]:
        """The committed messages that this object has not yet handed over, oldest first."""
        database = self._database
        if self._unjournaled:
            journal.reconcile(database, self._folder)
            self._unjournaled = False
        if database.fact("halted") == journal.LOST:
            return []
        ready = database.rows(
            f"SELECT entry, leaves, kind, recipient FROM {_OUTBOX}"
            " WHERE leaves IS NOT NULL AND strategy = ? AND (rho IS NOT NULL OR ?) ORDER BY entry",
            # Once consent is withdrawn, what was made without the guarantee is not sent again.
            (self._terms.strategy, self._budget is None),
        )
        found = []
        for entry, leaves, kind, to in ready:
            if entry not in self._handed and (not to or to in self._roster):
                sealed = database.value("SELECT sealed FROM outbox WHERE entry = ?", (entry,))
                found.append(Departure(leaves, kind, to or None, sealed))
        self._handed = {row[0] for row in ready}
        return found
