"""Stores what comes as HL7 or FHIR, and turns it into records when its time has come."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store import aliases
from wardmesh.node.store.database import Database
from wardmesh.node.store.events.log import EventLog, StoredChart
from wardmesh.node.store.events.summary import Heard, heard
from wardmesh.node.store.events.visits import Horizon, Visits
from wardmesh.node.store.intake.imports import Receipt, SubmissionReceipt
from wardmesh.node.store.pseudonyms import Pseudonyms
from wardmesh.node.store.sharing import journal
from wardmesh.streams.ehr.assembly import VisitRow
from wardmesh.streams.ehr.batches import EventBatch, Refused
from wardmesh.streams.ehr.folders import batches_of, event_files
from wardmesh.streams.ehr.hl7.reading import Hl7Reader, Received
from wardmesh.streams.ehr.plan import EventPlan, plan_for
from wardmesh.streams.mapping.events import Standard
from wardmesh.streams.parsing.cells import identifier
from wardmesh.streams.sources.quarantine import quarantine_messages

BEHIND_S = 600.0
"""A message whose time is further from the node's is part of a backlog or a replay."""


@dataclass(frozen=True)
class FileReceipt(Receipt):
    """A file's visits become records later, so until then only `refused` says anything."""

    read: int = 0
    unit: str = ""

    def __str__(self) -> str:
        refused = f", {self.refused:,} of them refused" * bool(self.refused)
        return f"{self.read:,} {self.unit} read{refused}; their visits follow when no more files come"


class EventIntake:
    """Each method is one transaction."""

    def __init__(self, database: Database, setup: Setup) -> None:
        self._database, self.setup = database, setup
        self._log = EventLog(database, Pseudonyms(setup.folder.secret()))
        self._visits = Visits(database, setup, self._log)
        self._plans: dict[Standard, EventPlan] = {}
        self._unscrubbed = False

    def plan(self, standard: Standard) -> EventPlan:
        if standard not in self._plans:
            self._plans[standard] = plan_for(self.setup.schema, standard, self.setup.absent, learning=True)
        return self._plans[standard]

    def store_messages(self, messages: Sequence[bytes], now: float) -> list[Received]:
        """Returns once the sound ones are on disk, and the others in quarantine."""
        plan, batch = self.plan("hl7"), EventBatch()
        received = list(map(Hl7Reader(plan).read, messages))
        for each, content in zip(received, messages, strict=True):
            batch.add_message(each, content, 0)
        behind = any(each.sent and abs(each.sent - now) > BEHIND_S for each in received)
        with self._database.transaction():
            self._store(batch, plan, "hl7", now)
            self._hear("hl7", until=now, last=now, **{"stirred": now} if behind else {})
        self._journal()
        return received

    def store_polled(self, batch: EventBatch, now: float) -> None:
        """No visit is assembled from part of a poll, so none is until `end_poll`."""
        with self._database.transaction():
            self._store(batch, self.plan("fhir"), "fhir", now)
            if batch.events:
                self._hear("fhir", last=now, partial=True)
        self._journal()

    def end_poll(self, until: float, cursor: Any) -> None:
        with self._database.transaction():
            self._hear("fhir", until=until, partial=False, cursor=cursor)

    def note_job(self, job: dict[str, Any] | None) -> None:
        with self._database.transaction():
            self._hear("fhir", cursor=self.heard("fhir")["cursor"] | {"job": job})

    def heard(self, standard: Standard) -> Heard:
        return heard(standard).get(self._database)

    def reading(self) -> str:
        """Changes when all must be read again: with the schema, the mapping, or an undo."""
        return hashlib.sha256(self._visits.intake.reading().encode()).hexdigest()[:16]

    def lacking(self, patients: Iterable[str]) -> list[str]:
        return self._log.lacking(patients)

    def store_files(
        self, source: Path, now: Callable[[], float], progress: Callable[[float], None]
    ) -> FileReceipt:
        """Store all of a file or a folder or, if it raises, none."""
        standard, paths = event_files(source)
        plan, read, refused = self.plan(standard), 0, list[tuple[str, list[Refused]]]()
        with self._database.transaction():
            for path, batch in batches_of(paths, plan):
                progress(batch.progress)
                read += batch.read
                refused.append((path.name, batch.refused))
                self._store(batch, plan, None, now())
            for name, some in refused:
                quarantine_messages(self.setup.folder.path, name, standard, some)
            self._hear(standard, until=now(), last=now(), stirred=now(), filed=now())
        self._journal()
        unit = "HL7 messages" if standard == "hl7" else "FHIR resources"
        return FileReceipt(refused=sum(len(some) for _, some in refused), read=read, unit=unit)

    def store_history(
        self, source: Path, now: Callable[[], float], progress: Callable[[float], None]
    ) -> Receipt:
        with self._database.transaction():
            stored = self.store_files(source, now, progress)
            return self.settle_history(event_files(source)[0], now(), stored.refused)

    def settle_history(self, standard: Standard, now: float, refused: int = 0) -> Receipt:
        """All visits that have come, since nothing more of them will."""
        plan, horizon = self.plan(standard), Horizon(self.heard(standard)["until"], calm=True, whole=True)
        totals = dict.fromkeys((each.name for each in fields(Receipt)), 0) | {"refused": refused}
        with self._database.transaction():
            while due := self._visits.due(plan, horizon, now):
                receipt = self._visits.settle(due, plan, horizon, now, history=True) or Receipt()
                totals = {name: count + getattr(receipt, name) for name, count in totals.items()}
        return Receipt(**totals)

    def settle(
        self, standard: Standard, horizon: Horizon, now: float
    ) -> tuple[bool, SubmissionReceipt | None]:
        """Of some of the visits that are due. Says whether there were any."""
        plan = self.plan(standard)
        if not self._visits.due(plan, horizon, now):  # Most ticks need no lock.
            return False, None
        self._unscrubbed = True
        with self._database.transaction():
            return True, self._visits.settle(
                self._visits.due(plan, horizon, now), plan, horizon, now, history=False
            )

    def expire(self, now: float) -> None:
        with self._database.transaction():
            self._visits.expire(now)
            self._unscrubbed |= bool(self._log.expire(now))
        if self._unscrubbed:
            self._unscrubbed = not self._database.try_scrub()

    def _store(self, batch: EventBatch, plan: EventPlan, name: str | None, now: float) -> None:
        """`name` is that of a live source, whose refused messages go to quarantine at once."""
        standard = plan.standard
        if name:
            with suppress(OSError):  # The sender is told, or the server still has it.
                quarantine_messages(self.setup.folder.path, name, standard, batch.refused)
        if batch.events:
            self._visits.close(self._log.add(batch.events, plan, now, keep_patients=name is None))
        counts = {"read": batch.read, "refused": len(batch.refused), "ignored": batch.ignored.total()}
        self._database.count(**{f"{standard}_{what}": count for what, count in counts.items()})

    def _hear(self, standard: Standard, **news: Any) -> None:
        known: Any = self.heard(standard)
        heard(standard).set(self._database, known | news)

    def _journal(self) -> None:
        """A merge must outlive a restore. Inside a backfill's transaction, the engine sees to that next."""
        if self._log.merged and not self._database.connection.in_transaction:
            self._log.merged = 0
            journal.reconcile(self._database, self.setup.folder)


def open_rows(database: Database, setup: Setup, visit: str, patient: str) -> list[tuple[EventPlan, VisitRow]]:
    """The rows, as known so far, of this patient's open visits that have this id."""
    pseudonyms, found = Pseudonyms(setup.folder.secret()), []
    [record], [item], [person] = (
        pseudonyms.of("id", [identifier(visit) or ""]),
        pseudonyms.of("pair", [visit]),
        pseudonyms.of("patient", [patient if patient.startswith("Patient/") else identifier(patient) or ""]),
    )
    root = aliases.root(database, person)
    for key, standard in database.rows(
        "SELECT visit, standard FROM visits WHERE patient = ? AND settled IS NULL"
        " AND (record = ? OR visit = ?)",
        (root, record, item),
    ):
        plan, chart = (
            plan_for(setup.schema, standard, setup.absent, learning=False),
            StoredChart(database, root),
        )
        if key in chart.visits(plan) and (row := chart.row(key, plan)):
            found.append((plan, row))
    return found
