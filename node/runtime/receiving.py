"""Records coming into a running node, on a thread of their own so that none waits for training."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from wardmesh.node.live import Live
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store.clock import prune
from wardmesh.node.store.intake.imports import SubmissionReceipt
from wardmesh.node.store.intake.intake import Intake
from wardmesh.streams.checked import Checked
from wardmesh.streams.schema import Schema

HOUSEKEEPING_S = 60.0

T = TypeVar("T")
log = logging.getLogger(__name__)


class Receiving:
    """Shared by the sources and HTTP. Use `database`, `intake` and `inbox` only through `call` or `store`."""

    def __init__(self, setup: Setup, live: Live, on_stored: Callable[[], None]) -> None:
        self.setup = setup
        self.live = live
        self._on_stored = on_stored
        self.database = setup.folder.open()
        self.intake = Intake(self.database, setup)
        self._intakes = {setup.schema.revision: self.intake}
        self.inbox = self.intake.inbox
        self._thread = ThreadPoolExecutor(1, "intake")
        self.stopping = threading.Event()
        self._adopted = asyncio.Condition()

    async def adopt(self, setup: Setup) -> None:
        self.intake = await self.call(Intake, self.database, setup)
        self._intakes[setup.schema.revision] = self.intake
        self.setup = setup
        async with self._adopted:
            self._adopted.notify_all()

    async def schema_changed(self, schema: Schema) -> None:
        """Returns once the node has another than this."""
        async with self._adopted:
            await self._adopted.wait_for(lambda: self.setup.schema != schema)

    def close(self) -> None:
        self.stopping.set()
        self._thread.shutdown(cancel_futures=True)
        self.database.close()

    async def submit(
        self, checked: Checked, schema: Schema, name: str, source: bytes, cursor: Any = None
    ) -> SubmissionReceipt:
        """Returns once the records are on disk. `source` is a digest of the bytes that they came in.

        `schema` is the one that they were checked against, which may have grown since.
        """
        intake = self._intakes[schema.revision]
        return await self.store(intake.store_checked, [checked], name, source, time.time(), cursor)

    async def store(self, function: Callable[..., T], *arguments: object) -> T:
        """As `call`, and then wake the worker."""
        result = await self.call(function, *arguments)
        self._on_stored()
        return result

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def keep_house(self) -> None:
        intake = self.setup.config.intake
        while True:
            # By the time this reading is used, the worker has allowed for any jump of the clock before it.
            now = time.time()
            await asyncio.sleep(min(HOUSEKEEPING_S, max(1.0, intake.wait_for_label / 2)))
            if expired := await self.call(self.intake.expire, min(now, time.time())):
                log.warning("%d records expired without a label", expired)
            if intake.keep_files is not None:
                done, keep_s = self.inbox.done, intake.keep_files
                if deleted := await self.call(prune, self.database, done, keep_s, min(now, time.time())):
                    log.info("deleted %d files from done/, as keep_files says", deleted)
