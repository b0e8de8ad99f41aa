"""What the sources of events share, and the one that turns their visits into records."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from wardmesh.node.runtime.sources.source import Source
from wardmesh.node.setup.configuration import Setup
from wardmesh.streams.errors import InputError
from wardmesh.streams.mapping.events import Standard
from wardmesh.streams.sources.listing import Listing, printable

if TYPE_CHECKING:
    from wardmesh.node.store.events.intake import EventIntake
    from wardmesh.node.store.events.visits import Horizon

TICK_S = 0.5
EXPIRE_S = 60.0
WRITING_S = 600.0
"""A file in the inbox that has changed within this time may be the rest of an export."""

log = logging.getLogger(__name__)


class EventSource(Source):
    _events: "EventIntake | None" = None

    async def events(self) -> "EventIntake":
        """For the node's present schema and mapping. Use it only through `receiving.call`."""
        # It loads Arrow, which a node without a health record may never need.
        from wardmesh.node.store.events.intake import EventIntake

        node = self.receiving
        if self._events is None or self._events.setup is not node.setup:
            self._events = await node.call(EventIntake, node.database, node.setup)
        return self._events

    async def settle(self, standard: Standard, horizon: "Horizon") -> bool:
        """Of some of the visits that are due. Says whether there were any."""
        events = await self.events()
        found, receipt = await self.receiving.call(events.settle, standard, horizon, time.time())
        if receipt:
            # A live feed gives a row every few minutes, all day.
            level = logging.INFO if receipt.stored + receipt.labels_joined > 10 else logging.DEBUG
            await self.receiving.store(log.log, level, "%s: %s", standard, receipt)
        return found


def require_plan(setup: Setup, standard: Standard) -> None:
    from wardmesh.streams.ehr.plan import plan_for

    try:
        plan_for(setup.schema, standard, setup.absent, learning=True)
    except InputError as error:
        raise InputError(f"{setup.folder.mapping}: {error}") from None


class VisitSource(EventSource):
    """Its position is the table of visits."""

    name = "visits"

    @classmethod
    def in_use(cls, setup: Setup) -> bool:
        """The mapping may gain its tables while the node runs."""
        return True

    @classmethod
    def require_fit(cls, setup: Setup) -> None:
        """A mapping that serves only to predict needs no outcomes."""

    async def run(self) -> None:
        self._started, expired = time.time(), time.monotonic()
        while True:
            await asyncio.sleep(TICK_S)
            try:
                for standard in self.receiving.setup.schema.mapping.standards:
                    while (horizon := await self._horizon(standard)) and await self.settle(standard, horizon):
                        pass
                if self._events:
                    self.report(None)
            except InputError as error:
                if type(error) is not InputError:  # The storage has failed.
                    raise
                self.report(f"no visit becomes a record: {printable(str(error))}")
            if time.monotonic() > expired + EXPIRE_S:
                expired = time.monotonic()
                await self._expire()

    async def _expire(self) -> None:
        node = self.receiving
        if await node.call(node.database.value, "SELECT 1 FROM events LIMIT 1"):
            await node.call((await self.events()).expire, time.time())

    async def _horizon(self, standard: Standard) -> "Horizon | None":
        """None while nothing may be assembled."""
        from wardmesh.node.store.events.summary import heard
        from wardmesh.node.store.events.visits import PATIENCE_S, Horizon

        node, setup = self.receiving, self.receiving.setup
        known, now = await node.call(heard(standard).get, node.database), time.time()
        if known["last"] is None or (known["partial"] and setup.config.fhir):
            return None
        quiet = setup.schema.mapping.visits.quiet
        calm = abs(now - known["stirred"]) > quiet and abs(now - self._started) > quiet
        # Silence on the port means that nothing has happened only once the sender has had time to find it.
        state = node.live.sources.get("hl7") if standard == "hl7" else None
        found = known["last"] > self._started or now > self._started + PATIENCE_S
        until = now if state and not state.problem and found else known["until"]
        calm = calm and not await node.call(self._files_coming, now)
        return Horizon(until, calm, whole=calm and abs(now - known["filed"]) > PATIENCE_S)

    def _files_coming(self, now: float) -> bool:
        inbox = self.receiving.inbox.waiting
        files = Listing(inbox, inbox.parent, lambda _: True).files
        read = self.receiving.inbox.notes.of("read")
        return any(now - status.st_ctime < WRITING_S and path not in read for path, status in files.items())
