"""What leaves the node. Each message is written to the ledger, with its bytes, before it may be sent."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.strategy import JOINT, Send
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store import audit, facts
from wardmesh.node.store.database import Database
from wardmesh.node.store.learning.state import roll_back
from wardmesh.node.store.sharing import journal
from wardmesh.node.store.sharing.releases import AWAITING, NOTHING, OPEN, Fate, add_fate, having
from wardmesh.protocol.messages.codec import pack
from wardmesh.protocol.messages.envelope import Terms, seal
from wardmesh.protocol.names import Channel, Stamp

_OUTBOX = "outbox AS this CROSS JOIN ledger USING (entry)"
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
        self._setup = setup
        self._identity = setup.identity()
        self._roster = setup.roster
        self._terms = terms
        self._budget = budget
        self._handed: set[int] = set()
        self._unjournaled = True
        self._guarantee_lost = False

    def put(
        self,
        send: Send,
        now: float,
        leaves: float,
        first: int | None = None,
        cost: float | None = None,
        *,
        approved: bool = False,
    ) -> int:
        """Enter a message in the ledger, inside the caller's transaction.

        `first` is the entry that began its window, and `cost` the ρ that the window's patients have spent.
        A joint window is `approved` beforehand, if the hospital wants a person to.
        """
        database, channel = self._database, (send.kind, send.to or "")
        epoch = journal.current_epoch(database)
        version = 1 + max(self.latest(*channel)[1], facts.version_floor(*channel).get(database))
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
            encrypt=self._budget is None,
        )
        # Peers get only a channel's latest value, so an overdue one that never left is of no more use.
        overdue = f"kind = ? AND recipient = ? AND leaves <= ? AND {OPEN} AND NOT ({AWAITING})"
        self._drop(self._select(overdue, *channel, now), "shelved", now)
        entry = self._enter(now, channel, (epoch, version), len(sealed), payload, cost)
        database.execute("INSERT INTO outbox VALUES (?, ?, ?, ?)", (entry, first or entry, leaves, sealed))
        if self._setup.config.privacy.approve_releases:
            add_fate(database, [entry], "approved" if approved else "held", now)
        return entry

    def put_nothing(self, now: float, cost: float | None) -> int:
        """Enter a window that sent no message. The strategy has still seen its records."""
        entry = self._enter(now, (NOTHING, ""), (journal.current_epoch(self._database), 0), 0, b"", cost)
        add_fate(self._database, [entry], "shelved", now)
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
                confirmed = database.execute(
                    "INSERT OR IGNORE INTO confirmed SELECT entry, ? FROM ledger AS this"
                    f" WHERE kind = ? AND recipient = ? AND epoch = ? AND version = ? AND {having('left')}",
                    (member, *key, *stamp),
                ).rowcount
                # A joint window's many receipts go to the journal with its next message.
                self._unjournaled |= bool(confirmed and self._budget) and not channel.kind.startswith(JOINT)
            elif self._budget or stamp.epoch > journal.current_epoch(database):
                reason = f"{member} holds release {stamp.version} of ours, which this node has no record of"
                journal.halt(database, reason, stamp.epoch)
            else:
                # No budget is at stake; only go on from a version that the peer will accept.
                facts.version_floor(*key).set(database, stamp.version)

    def apply_settings(self, now: float) -> None:
        """Hold or stop what was made under looser settings and has not left, in the caller's transaction."""
        database, budget = self._database, self._budget
        others = self._select(f"{OPEN} AND strategy != ?", self._terms.strategy)
        absent = [
            entry
            for entry, to in database.rows(f"SELECT entry, recipient FROM {_OUTBOX} WHERE {OPEN}")
            if to and to not in self._roster
        ]
        self._drop([*others, *absent], "shelved", now)
        if budget:
            looser = f"{OPEN} AND (rho IS NULL OR epsilon > ? OR delta > ?)"
            add_fate(database, self._select(looser, budget.epsilon, budget.delta), "withdrawn", now)
        if self._setup.config.privacy.approve_releases:
            add_fate(database, self._select(OPEN), "held", now)

    def withdraw_joint(self, now: float, *, held_only: bool) -> None:
        """Stop the messages of joint noise that have not left, in the caller's transaction."""
        self._drop(
            self._select(f"kind GLOB ? AND {AWAITING if held_only else OPEN}", f"{JOINT}*"), "shelved", now
        )

    def discard_stopped(self, now: float) -> bool:
        """Discard the sums of refused and withdrawn windows. Returns whether the strategy's state changed."""
        database = self._database
        stopped = f"SELECT min(first) FROM outbox AS this WHERE {having('refused', 'withdrawn')}"
        if database.value(stopped) is None:
            return False
        with database.transaction():
            first = database.value(stopped)
            # Each window builds on the sums before it, so the later ones go too.
            later = database.column(
                f"SELECT entry FROM ledger AS this WHERE entry >= ? AND NOT {having('left')}", (first,)
            )
            roll_back(database, first)
            self._drop(later, "withdrawn", now)
            audit.record(database, "sums discarded", first=first, last=later[-1])
        self._unjournaled = True
        return True

    def next_departure(self) -> float | None:
        """When the next scheduled message is to be cleared to leave."""
        leaves = self._database.value(
            f"SELECT min(leaves) FROM outbox AS this WHERE {OPEN} AND NOT ({AWAITING})"
        )
        return None if leaves is None else leaves - self._setup.config.windows.lead

    def clear(self, now: float) -> None:
        """Record as having left all that is due. The caller must go on to `departures`."""
        database, due = self._database, now + self._setup.config.windows.lead
        if len(self._roster) < 2 or (self.next_departure() or due + 1) > now:
            return
        with database.transaction():
            if facts.HALTED.get(database) == journal.LOST or self._select(having("refused", "withdrawn")):
                return
            # Of several that are due on one channel, only the latest leaves.
            for entry, first, leaves, kind, to, unnoised in database.rows(
                f"SELECT max(entry), first, leaves, kind, recipient, rho IS NULL FROM {_OUTBOX}"
                f" WHERE leaves <= ? AND {OPEN} AND NOT ({AWAITING}) GROUP BY kind, recipient ORDER BY 1",
                (due,),
            ):
                self._leave(entry, first, (kind, to), max(now, leaves), unnoised)
                # Without the guarantee there is no budget to protect, only the fact that it is gone.
                self._unjournaled |= not (unnoised and self._guarantee_lost)
                self._guarantee_lost |= bool(unnoised)

    def journal(self) -> None:
        """Copy what was committed to the journal, if anything is new that must outlive a restore."""
        if self._unjournaled:
            journal.reconcile(self._database, self._setup.folder)
            self._unjournaled = False

    def departures(self, now: float) -> list[Departure]:
        """The messages to publish that this object has not yet handed over, oldest first."""
        database = self._database
        self.clear(now)
        self.journal()
        if facts.HALTED.get(database) == journal.LOST:
            return []
        ready = database.rows(
            f"SELECT entry, leaves, kind, recipient FROM {_OUTBOX}"
            f" WHERE {having('left')} AND strategy = ? AND (rho IS NOT NULL OR ?) ORDER BY entry",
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

    def hand_over_again(self) -> None:
        self._handed.clear()

    def _enter(
        self,
        now: float,
        channel: tuple[str, str],
        stamp: tuple[int, int],
        size: int,
        payload: bytes,
        cost: float | None,
    ) -> int:
        budget, digest = self._budget, hashlib.sha256(payload).hexdigest()
        spend: tuple[float | None, ...] = (None,) * 4
        if budget:
            spend = budget.epsilon, budget.delta, budget.rho, budget.rho_per_release if cost is None else cost
        entry = self._database.insert(
            "INSERT INTO ledger VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (now, self._terms.strategy, *channel, *stamp, size, digest, *spend),
        )
        kind, to = channel
        audit.record(
            self._database, "message", entry=entry, kind=kind, to=to or None, size=size, sha256=digest
        )
        self._unjournaled |= budget is not None
        return entry

    def _leave(self, entry: int, first: int, channel: tuple[str, str], at: float, unnoised: bool) -> None:
        database, earlier = self._database, "kind = ? AND recipient = ? AND entry < ?"
        self._drop(self._select(f"{earlier} AND {OPEN}", *channel, entry), "shelved", at)
        database.execute(
            f"DELETE FROM outbox WHERE entry IN (SELECT entry FROM {_OUTBOX} WHERE {earlier})",
            (*channel, entry),
        )
        database.execute("DELETE FROM rollbacks WHERE entry <= ?", (first,))
        # All that this strategy has shelved since its last departure is in this message.
        same = "ledger AS this WHERE strategy = :strategy AND (rho IS NULL) = :unnoised AND entry < :entry"
        last = f"SELECT entry FROM {same} AND {having('left')} ORDER BY entry DESC LIMIT 1"
        database.execute(
            f"INSERT OR IGNORE INTO fates SELECT entry, 'carried', :at FROM {same}"
            f" AND {having('shelved')} AND NOT {having('withdrawn')} AND entry > coalesce(({last}), 0)",
            {"strategy": self._terms.strategy, "unnoised": unnoised, "entry": entry, "at": at},
        )
        add_fate(database, [entry], "left", at)

    def _select(self, condition: str, *parameters: object) -> list[int]:
        return self._database.column(f"SELECT entry FROM {_OUTBOX} WHERE {condition}", parameters)

    def _drop(self, numbers: list[int], fate: Fate, now: float) -> None:
        add_fate(self._database, numbers, fate, now)
        for entry in numbers:
            self._database.execute("DELETE FROM outbox WHERE entry = ?", (entry,))
        if numbers:
            pending = f"SELECT min(first) FROM outbox AS this WHERE NOT {having('left')}"
            self._database.execute(f"DELETE FROM rollbacks WHERE entry < coalesce(({pending}), entry + 1)")
