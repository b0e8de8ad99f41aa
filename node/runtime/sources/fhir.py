"""The hospital's FHIR server. Its position is the time up to which every change has come."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from wardmesh.node.runtime.sources.events import EventSource, require_plan
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store.database import Database, StorageError
from wardmesh.node.store.intake.imports import Receipt
from wardmesh.streams.ehr.settings import FhirSettings
from wardmesh.streams.errors import InputError
from wardmesh.streams.sources.listing import printable

if TYPE_CHECKING:
    from wardmesh.node.store.events.intake import EventIntake
    from wardmesh.streams.ehr.batches import EventBatch
    from wardmesh.streams.ehr.fhir.client import Server

EXAMINE_S = 20.0
LONGEST_RETRY_S = 300.0

Call = Callable[..., Awaitable[Any]]
"""Runs a function on the thread that may use the database."""

log = logging.getLogger(__name__)


class FhirSource(EventSource):
    name = "fhir"

    @classmethod
    def require_fit(cls, setup: Setup) -> None:
        require_plan(setup, "fhir")

    @classmethod
    def examine(cls, setup: Setup) -> str:
        return asyncio.run(_examine(setup))

    async def run(self) -> None:
        from wardmesh.node.store.events.visits import Horizon

        settings, server = _settings(self.receiving.setup), None
        try:
            while True:
                try:
                    events = await self.events()
                    server = server or connect(events.setup)
                    until = await poll(server, events, self.receiving.call)
                    while await self.settle("fhir", Horizon(until, calm=True, whole=True)):
                        pass
                except StorageError:
                    raise
                except Exception as error:
                    self.report(f"no records come by FHIR: {printable(_cause(error))}")
                    # The key, the authority or the mapping may be mended meanwhile.
                    if server:
                        await server.close()
                    server = None
                    await asyncio.sleep(min(settings.pause, LONGEST_RETRY_S))
                else:
                    self.report(None)
                    await asyncio.sleep(settings.pause)
        finally:
            if server:
                await server.close()


def connect(setup: Setup, *, timeout: float | None = None) -> "Server":
    """With a `timeout`, for one who is waiting: nothing is tried twice."""
    from wardmesh.streams.ehr.fhir.client import Server
    from wardmesh.streams.ehr.fhir.reading import FhirReader
    from wardmesh.streams.ehr.plan import plan_for

    settings, types = (
        _settings(setup),
        FhirReader(plan_for(setup.schema, "fhir", setup.absent, learning=False)).types,
    )
    if timeout:
        settings = settings.model_copy(update={"timeout": min(timeout, settings.timeout)})
        return Server(settings, setup.folder.path, types, tries=1)
    return Server(settings, setup.folder.path, types)


async def poll(server: "Server", events: "EventIntake", call: Call) -> float:
    """Store all that has changed, and return up to when that is. The cursor moves only at the end."""
    from wardmesh.streams.ehr.events import Visit
    from wardmesh.streams.ehr.fhir.polling import FhirPoll
    from wardmesh.streams.ehr.fhir.reading import FhirReader, Watch

    settings, setup, began = server.settings, events.setup, time.time()
    cursor = (await call(events.heard, "fhir"))["cursor"]
    reading = await call(events.reading)
    known = cursor.get("url") == settings.url and "until" in cursor
    whole = not (
        known and cursor["reading"] == reading and 0 <= began - cursor["read_all"] < settings.read_all
    )
    watch = Watch(cursor["first"], cursor["until"]) if not whole else None
    reader = FhirReader(await call(events.plan, "fhir"), watch)
    current = FhirPoll(
        server, reader, None if whole else cursor["until"] - settings.overlap, setup.folder.path
    )
    patients: set[str] = set()

    async def store(batches: "AsyncIterator[EventBatch]") -> None:
        async for batch in batches:
            persons = (str(each.person) for each in batch.events if isinstance(each, Visit) and each.selected)
            patients.update(each for each in persons if each.startswith("Patient/"))
            await call(events.store_polled, batch, time.time())

    if settings.mode == "bulk":
        # One that was begun for other settings would be taken for the answer to these.
        request, job = [settings.url, reading, whole], cursor.get("job")

        async def started(new: dict[str, Any] | None) -> None:
            await call(events.note_job, new and new | {"request": request})

        await store(current.export(job if job and job["request"] == request else None, started))
    else:
        await store(current.search())
    await store(current.patients(await call(events.lacking, patients)))
    if current.incomplete and not settings.accept_partial:
        await call(events.note_job, None)
        await current.release()
        raise InputError(
            "the server says that its export is incomplete, so it is asked for again; see its log, or "
            "set accept_partial = true under [fhir]"
        )
    position = {"url": settings.url, "reading": reading, "until": current.until}
    times = {
        "first": cursor["first"] if known else current.until,
        "read_all": began if whole else cursor["read_all"],
    }
    await call(events.end_poll, current.until, position | times)
    if settings.mode == "bulk":
        await current.release()
    return current.until


def fetch_history(database: Database, setup: Setup) -> Callable[[], Receipt]:
    """Store the server's events, and return what stores their visits as history."""
    from wardmesh.node.store.events.intake import EventIntake

    events = EventIntake(database, setup)

    async def call(function: Callable[..., Any], *arguments: object) -> Any:
        return function(*arguments)

    async def fetch() -> None:
        async with connect(setup) as server:
            await poll(server, events, call)

    with setup.folder.lock():  # A running node would take them for new records.
        asyncio.run(fetch())
    return lambda: events.settle_history("fhir", time.time())


async def _examine(setup: Setup) -> str:
    from wardmesh.streams.ehr.fhir.client import ServerError
    from wardmesh.streams.ehr.fhir.polling import filters
    from wardmesh.streams.ehr.plan import plan_for

    plan = plan_for(setup.schema, "fhir", setup.absent, learning=True)
    async with connect(setup, timeout=EXAMINE_S) as server:
        about = (await server.request("reading its CapabilityStatement", server.at("metadata"))).json()
        if not str(about.get("fhirVersion")).startswith("4."):
            raise InputError(f"{server.base}metadata is not that of a FHIR R4 server; check `url`")
        found = ["it is FHIR R4", *["it gives a token"] * bool(server.settings.client_id)]
        # Nothing has changed after this date, so no record comes.
        never, strict = "9999-01-01T00:00:00Z", {"Prefer": "handling=strict"}
        if server.settings.mode == "search":
            for kind in server.types:
                url = server.at(kind, {**filters(plan, kind), "_lastUpdated": f"gt{never}", "_count": "1"})
                await server.request(f"searching for {kind}", url, headers=strict)
            found.append(f"it can be searched for {', '.join(server.types)}")
            try:
                await server.request(
                    "history", server.at("Encounter/_history", {"_since": never, "_count": "1"})
                )
            except ServerError:
                found.append("it has no _history, so only `entered-in-error` withdraws a resource")
    if not getattr(plan.mapping, "patient_system", None):
        found.append("with no `patient_system` in the mapping, its patients are not known as those of files")
    return "; ".join(found)


def _settings(setup: Setup) -> FhirSettings:
    if not setup.config.fhir:
        raise InputError(f"{setup.folder.config}: it has no [fhir] table; add one with the server's `url`")
    return setup.config.fhir


def _cause(error: Exception) -> str:
    """Only our own messages are free of records."""
    if isinstance(error, OSError):
        return f"its answers could not be stored ({error.strerror}); mend that"
    return (
        str(error)
        if isinstance(error, InputError)
        else f"its answers are unreadable ({type(error).__name__})"
    )
