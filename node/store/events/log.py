"""The table of events. Every id in one is a keyed hash, and each is kept only while it can matter."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import msgpack

from wardmesh.node.store import aliases, forgotten
from wardmesh.node.store.aliases import ROOT
from wardmesh.node.store.database import Database
from wardmesh.node.store.pseudonyms import Pseudonyms
from wardmesh.streams.ehr.assembly import Chart
from wardmesh.streams.ehr.events import AnyEvent, Event, Key, Merge, Patient, Result, Visit
from wardmesh.streams.ehr.plan import EventPlan

DAY = 86400.0
UNCLAIMED_S = 2 * DAY
"""How long an event waits for a visit that needs it."""
FOLLOWED_S = 30 * DAY
"""How long after its outcome a visit's corrections are still followed."""
PATIENT_S = 730 * DAY
"""How long a Patient from a file is kept after their last visit. A later export may lack them."""

_encode, _decode = msgpack.Encoder().encode, msgpack.Decoder(AnyEvent).decode
# A new version may take an item from one patient or visit to another, so all its versions count.
_TOUCHED = "FROM events AS new CROSS JOIN events AS old USING (item) WHERE new.seq >= :first"


class Hashes(dict[Key | None, int | None]):
    """Most ids come many times in a batch."""

    def __init__(
        self, pseudonyms: Pseudonyms, role: Literal["id", "patient", "pair"], names: Iterable[Key | None]
    ):
        distinct = [each for each in set(names) if isinstance(each, str)]
        super().__init__(zip(distinct, pseudonyms.of(role, distinct), strict=True))
        self[None] = None


class StoredChart(Chart):
    def __init__(self, database: Database, patient: int) -> None:
        persons = aliases.with_aliases(database, [patient])
        rows = database.rows(
            "SELECT seq, content FROM events WHERE item IN ("
            " SELECT item FROM events WHERE person IN (SELECT value FROM json_each(?1)) UNION"
            " SELECT item FROM events WHERE visit IN (SELECT visit FROM visits WHERE patient = ?2)"
            ") ORDER BY seq",
            (str(list(persons)), patient),
        )
        self.events: dict[int, Event] = {seq: _decode(content) for seq, content in rows}
        super().__init__(self.events.values(), persons)


class EventLog:
    """Use it inside a transaction."""

    def __init__(self, database: Database, pseudonyms: Pseudonyms) -> None:
        self._database, self._pseudonyms = database, pseudonyms
        self._keyed = hashlib.blake2b(
            key=pseudonyms.first_key(b"events").to_bytes(8, signed=True), digest_size=4
        )
        self.merged = 0
        """How many merges the journal has yet to be given."""

    def add(self, events: Sequence[Event], plan: EventPlan, now: float, *, keep_patients: bool) -> list[int]:
        """Changes `events`. Returns the visits that have turned out to be a forgotten patient's."""
        database = self._database
        self._hash(events)
        for each in events:
            if isinstance(each, Patient) and each.name is not None:
                self.merged += aliases.link(database, _int(each.person), _int(each.name))
        pairs = [(_int(each.person), _int(each.survivor)) for each in events if isinstance(each, Merge)]
        self.merged += aliases.merge(database, pairs)
        given = {"first": 1 + (database.value("SELECT max(seq) FROM events") or 0), "now": now}
        keeping = _Keeping(plan, now, keep_patients)
        database.connection.executemany(
            "INSERT OR IGNORE INTO events (item, digest, person, visit, arrived, keep, content)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (
                (
                    each.item,
                    self._digest(content := _encode(each)),
                    each.person,
                    each.visit,
                    now,
                    keeping(each),
                    content,
                )
                for each in events
                if not isinstance(each, Merge)
            ),
        )
        # Two visits may have one number, as under two authorities. The later then goes by its own key.
        database.connection.executemany(
            f"INSERT OR IGNORE INTO visits SELECT ?1, ?2, {ROOT.format('?3')}, CASE WHEN EXISTS"
            " (SELECT 1 FROM visits WHERE record = ?4 AND standard = ?2) THEN ?1 ELSE ?4 END, 0, ?5, NULL",
            (
                (each.item, each.standard, each.person, each.id, now)
                for each in events
                if isinstance(each, Visit) and each.selected
            ),
        )
        merged = str([each for pair in pairs for each in pair])
        database.execute(
            "UPDATE OR FAIL visits SET due = 0, touched = :now WHERE settled IS NOT 0 AND (patient IN"
            f" (SELECT {ROOT.format('old.person')} {_TOUCHED} UNION SELECT {ROOT.format('value')}"
            f" FROM json_each(:merged)) OR visit IN (SELECT old.visit {_TOUCHED}))",
            {**given, "merged": merged},
        )
        return self._drop_forgotten(given) if forgotten.anyone(database) else []

    def discard(
        self, chart: StoredChart, visit: int, used: Sequence[Result], plan: EventPlan, now: float
    ) -> None:
        """Delete a settled visit's values, and keep what could change its outcome or withdraw its row."""
        lasting = {each.name for each in plan.sources if each.within}
        in_row, arrived = set(map(id, used)), chart.stays[visit].arrived or 0
        deleted, kept, patients = [], [], []
        for seq, event in chart.events.items():
            if isinstance(event, Result | Visit) and (event.visit == visit or id(event) in in_row):
                event.cells = {
                    key: cell for key, cell in event.cells.items() if key in lasting or key[0] == "\0"
                }
                if isinstance(event, Visit):
                    event.born = None
                elif id(event) in in_row:
                    event.row = visit
                elif not (event.cells or event.diagnosis or event.row):
                    deleted.append((seq,))
                    continue
            elif isinstance(event, Patient):
                patients.append((now, seq))
            elif not (isinstance(event, Visit) and event.known >= arrived):  # which may be the outcome
                continue
            kept.append((_encode(event), now + FOLLOWED_S + DAY, visit if id(event) in in_row else None, seq))
        many = self._database.connection.executemany
        many("DELETE FROM events WHERE seq = ?", deleted)
        many(
            "UPDATE events SET content = ?1, keep = max(keep, ?2 - arrived),"
            " visit = coalesce(visit, ?3) WHERE seq = ?4",
            kept,
        )
        many("UPDATE events SET arrived = ? WHERE seq = ?", patients)

    def lacking(self, references: Iterable[str]) -> list[str]:
        """Those of these Patients who are not stored, unless they are to be forgotten."""
        names = sorted(references)
        keys = zip(self._pseudonyms.of("pair", names), self._pseudonyms.of("patient", names), strict=True)
        query = "SELECT 1 FROM events WHERE item = ? UNION ALL SELECT 1 FROM forgotten WHERE patient = ?"
        return [name for name, key in zip(names, keys, strict=True) if not self._database.value(query, key)]

    def expire(self, now: float) -> int:
        return self._database.execute(
            "DELETE FROM events WHERE arrived + keep < ? AND NOT EXISTS"
            " (SELECT 1 FROM visits WHERE settled IS"
            f" NULL AND patient = {ROOT.format('person')}) AND NOT EXISTS"
            " (SELECT 1 FROM visits WHERE settled IS NULL AND visit = events.visit)",
            (now,),
        ).rowcount

    def _digest(self, content: bytes) -> int:
        """Keyed, since it outlives the event's values, which are few enough to be guessed."""
        keyed = self._keyed.copy()
        keyed.update(content)
        return int.from_bytes(keyed.digest())

    def _hash(self, events: Sequence[Event]) -> None:
        others = [each for each in events if not isinstance(each, Result) or each.parents or each.order]
        names = [getattr(each, name, None) for each in others for name in ("name", "survivor")]
        keys = [getattr(each, name, None) for each in others for name in ("absorbs", "order")]
        keys += [key for each in others for key in getattr(each, "parents", ())]
        persons = Hashes(self._pseudonyms, "patient", [*(each.person for each in events), *names])
        items = Hashes(
            self._pseudonyms, "pair", [*(e.item for e in events), *(e.visit for e in events), *keys]
        )
        ids = Hashes(self._pseudonyms, "id", (each.id for each in others if isinstance(each, Visit)))
        for each in events:
            each.item, each.person, each.visit = (
                items[each.item] or 0,
                persons[each.person],
                items[each.visit],
            )
        for each in others:
            if isinstance(each, Result):
                each.order, each.parents = items[each.order], tuple(items[key] or 0 for key in each.parents)
            elif isinstance(each, Visit):
                each.id, each.absorbs = ids[each.id] or 0, items[each.absorbs]
            elif isinstance(each, Patient):
                each.name = persons[each.name]
            elif isinstance(each, Merge):
                each.survivor = persons[each.survivor] or 0

    def _drop_forgotten(self, given: dict[str, float]) -> list[int]:
        database = self._database
        theirs = "(+patient IN forgotten OR +record IN forgotten OR +new.person IN forgotten)"
        visits = database.column(
            f"SELECT DISTINCT visit FROM events AS new CROSS JOIN visits USING (visit)"
            f" WHERE seq >= :first AND {theirs}",
            given,
        )
        database.execute("DELETE FROM events WHERE seq >= :first AND +person IN forgotten", given)
        database.connection.executemany("DELETE FROM events WHERE visit = ?", ((each,) for each in visits))
        return visits


class _Keeping:
    """For how long an event is kept from now, if no open visit holds it longer."""

    def __init__(self, plan: EventPlan, now: float, keep_patients: bool) -> None:
        self._plan, self._now, self._patients = plan, now, PATIENT_S if keep_patients else UNCLAIMED_S

    def __call__(self, event: Event) -> float:
        if isinstance(event, Result):
            reach, time = (
                (self._plan.history if event.diagnosis else self._plan.lookback),
                event.time or event.known,
            )
        elif isinstance(event, Visit):
            reach, time = self._plan.history, event.ended or event.known
        else:
            return self._patients if isinstance(event, Patient) else UNCLAIMED_S + self._plan.lookback
        return UNCLAIMED_S + (reach and max(0.0, reach - max(0.0, self._now - (time or self._now))))


def _int(key: Key | None) -> int:
    assert isinstance(key, int)
    return key
