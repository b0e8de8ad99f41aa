"""Joint noise in the store: the protocol's state, the open window, and the ledger of shares.

A window's patients are entered in `counted` with its first share, at the price of the whole window. What each
has spent is that price times the parts of the budget that `shares` lists. Both are journalled before a share
leaves, so the account is exact however the window ends, and needs no closing.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

from pydantic import BaseModel

from wardmesh.models.joint.answers import left_after
from wardmesh.models.privacy.joint import Thresholds
from wardmesh.models.privacy.schedule import Gathering
from wardmesh.node.store import audit, facts
from wardmesh.node.store.database import Database
from wardmesh.protocol.messages.codec import pack, unpack


class Joined(TypedDict):
    """The open window, as far as it concerns this node's records."""

    settings: str
    """Those under which it began. It cannot go on under others."""
    due: float
    last: int
    """Its records are those that were due by then, up to this `seq`."""
    gathering: Gathering
    """The next window, should this one be kept."""
    backfill: bool
    first: int
    """The ledger entry of its first share that cost anything, or 0."""
    repeat_price: float


class Outlook(TypedDict):
    """For `status`, which does not run the protocol."""

    patients: float
    """The mean of the members' noised counts."""
    needed: int
    """The members that a window needs, if too few could take part. Otherwise 0."""
    missing: dict[str, str]
    """Those who could not, each with the reason."""


JOINED = facts.Fact[Joined | None]("joint_window", None)
LEFT = facts.Fact[float]("joint_left", 1.0)  # the share of a window's budget that waiting records still have
OVERDUE = facts.Fact[bool]("joint_overdue", False)  # a period has ended past the open window's deadline
MOST_MEMBERS = facts.Fact[int]("most_members", 0)  # of the roster, under joint noise
APPROVAL = facts.Fact[int | None]("joint_approval", None)  # the ledger entry that asks for the next window's
OUTLOOK = facts.Fact[Outlook | None]("joint_outlook", None)
TROUBLE = facts.Fact[str | None]("joint_trouble", None)  # what went wrong in the last window
DOUBTED = facts.Fact[bool]("joint_doubted", False)  # this hospital's patients contradict the joint release


class Parts:
    """The protocol's state, of which only what has changed is written."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._saved: dict[str, BaseModel | None] = {}

    def load(self) -> dict[str, Any]:
        rows = self._database.rows("SELECT part, content FROM joint_state")
        self._saved = {part: None for part, _ in rows}
        return {part: unpack(content, trusted=True) for part, content in rows}

    def differ(self, parts: Mapping[str, BaseModel]) -> bool:
        return parts.keys() != self._saved.keys() or any(
            parts[name] is not self._saved[name] for name in parts
        )

    def save(self, parts: Mapping[str, BaseModel]) -> None:
        """Inside the caller's transaction."""
        many = self._database.connection.executemany
        many(
            "DELETE FROM joint_state WHERE part = ?", [(name,) for name in self._saved.keys() - parts.keys()]
        )
        changed = ((name, part) for name, part in parts.items() if part is not self._saved.get(name))
        many(
            "INSERT OR REPLACE INTO joint_state VALUES (?, ?)",
            ((n, pack(p.model_dump())) for n, p in changed),
        )
        self._saved = dict(parts)


def enter_share(
    database: Database, entry: int, first: int, window: bytes, step: int, part: float, thresholds: Thresholds
) -> None:
    """`part` is of the admitted records' price. A second share for one question breaks the table's key."""
    database.execute(
        "INSERT INTO shares VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (entry, first, window, step, part, thresholds.partners, thresholds.colluders, thresholds.honest),
    )


def end(database: Database, *, kept: bool) -> None:
    """Close the open window's account. Unless it is kept, its records wait with what they have left."""
    if not (joined := JOINED.get(database)):
        return
    paid = database.value("SELECT total(part) FROM shares WHERE first = ?", (joined["first"],))
    LEFT.set(database, 1.0 if kept else left_after(LEFT.get(database), paid))
    if kept:
        facts.GATHERING.set(database, joined["gathering"])
        OVERDUE.set(database, False)
    elif joined["backfill"]:
        facts.BACKFILLING.set(database, True)
    if joined["first"]:
        # The journal takes only counts that are entered after its latest, and an approval is for one window.
        facts.COUNTED_FOR.set(database, 0)
        APPROVAL.set(database, None)
    JOINED.set(database, None)
    database.execute("DELETE FROM joint_records")


def abandon(database: Database) -> None:
    """Give up the open window, and erase its secrets and the next one's. What peers have offered stays."""
    with database.transaction():
        if JOINED.get(database):
            audit.record(database, "joint window abandoned")
        end(database, kept=False)
        database.execute("DELETE FROM joint_state WHERE part NOT LIKE 'heard %'")
