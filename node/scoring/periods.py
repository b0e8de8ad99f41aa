"""The scores of a node's whole life, in a bounded number of periods. Older ones are merged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

from wardmesh.node.scoring.tally import Tally
from wardmesh.node.store.database import Database
from wardmesh.protocol.codec import pack, unpack

PERIOD = 250
"""The fewest records of a finished period."""
RECENT = 10_000
"""How many records the headline, the threshold and the groups look back over."""
MOST_PERIODS = RECENT // PERIOD + 24

Group = tuple[str, str]
"""A column, and one of its bands or values."""


@dataclass(frozen=True, eq=False)
class Period:
    """Mesh against alone, on records that neither had learned when it scored them."""

    first_at: float
    last_at: float
    tally: Tally
    groups: dict[Group, Tally] = field(default_factory=dict)

    @classmethod
    def sum(cls, several: Sequence[Self]) -> Self:
        groups = dict.fromkeys(group for period in several for group in period.groups)
        return cls(
            several[0].first_at,
            several[-1].last_at,
            Tally.sum(period.tally for period in several),
            {group: Tally.sum(p.groups[group] for p in several if group in p.groups) for group in groups},
        )


def add(database: Database, period: Period) -> None:
    """Inside the caller's transaction."""
    sizes = _sizes(database)
    if sizes and sizes[-1][1] < PERIOD:
        _write(database, sizes[-1][0], Period.sum([*_read(database, sizes[-1][0], groups=True), period]))
        return
    _write(database, None, period)
    if len(sizes) >= MOST_PERIODS:
        start = _start(sizes, RECENT)
        older = [(number, records) for number, records in sizes if number < start]
        (first, _), (second, _) = min(pairwise(older), key=lambda pair: pair[0][1] + pair[1][1])
        _write(database, first, Period.sum(_read(database, first, second)))
        database.execute("DELETE FROM periods WHERE number = ?", (second,))


def latest(database: Database, records: float = RECENT, *, groups: bool = False) -> list[Period]:
    """The fewest whole periods that hold the latest `records`, oldest first."""
    return _read(database, _start(_sizes(database), records), groups=groups)


def latest_tally(database: Database, records: int = RECENT) -> Tally:
    return Tally.sum(period.tally for period in latest(database, records))


def _sizes(database: Database) -> list[tuple[int, int]]:
    return database.rows("SELECT number, records FROM periods ORDER BY number")


def _start(sizes: list[tuple[int, int]], wanted: float) -> int:
    for number, records in reversed(sizes):
        if (wanted := wanted - records) <= 0:
            return number
    return 0


def _read(database: Database, first: int, last: int | None = None, *, groups: bool = False) -> list[Period]:
    rows = database.rows(
        "SELECT first_at, last_at, tally, iif(?, groups, NULL) FROM periods"
        " WHERE number BETWEEN ? AND coalesce(?, number) ORDER BY number",
        (groups, first, last),
    )
    return [
        Period(first_at, last_at, Tally(*unpack(tally, trusted=True)), _groups(apart) if apart else {})
        for first_at, last_at, tally, apart in rows
    ]


def _groups(packed: bytes) -> dict[Group, Tally]:
    return {(column, name): Tally(*state) for column, name, *state in unpack(packed, trusted=True)}


def _write(database: Database, number: int | None, period: Period) -> None:
    groups = pack([[*group, *tally.state()] for group, tally in period.groups.items()])
    database.execute(
        "INSERT OR REPLACE INTO periods VALUES (?, ?, ?, ?, ?, ?)",
        (number, period.first_at, period.last_at, period.tally.records, pack(period.tally.state()), groups),
    )
