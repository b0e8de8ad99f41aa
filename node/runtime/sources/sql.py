"""A query on the hospital's database. Its position is a watermark."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from wardmesh.node.runtime.sources.source import Source
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store.database import StorageError
from wardmesh.node.store.intake.imports import Receipt
from wardmesh.node.store.intake.intake import Intake
from wardmesh.node.store.intake.polling import NeedsAllRows, refusing_blank_ids
from wardmesh.streams.checked import Checked
from wardmesh.streams.errors import InputError
from wardmesh.streams.sources.listing import printable
from wardmesh.streams.sources.sql import Result, SqlSettings, fetch

EXAMINE_S = 30.0

Progress = Callable[[float], None]

log = logging.getLogger(__name__)


class SqlSource(Source):
    name = "sql"

    @classmethod
    def settings(cls, setup: Setup) -> SqlSettings:
        if not setup.config.sql:
            raise InputError(
                f"{setup.folder.config}: it has no [sql] table; add one with a `url` and a `query`"
            )
        cls.require_fit(setup)
        return setup.config.sql

    @classmethod
    def examine(cls, setup: Setup) -> str:
        settings = cls.settings(setup)
        settings = settings.model_copy(update={"timeout": min(EXAMINE_S, settings.timeout)})
        with closing(fetch(settings, setup.folder.path, rows=False)) as result:
            next(chunks_of(result, setup))
        return "the query runs, and has the schema's columns; `wardmesh sql check` looks at its rows"

    async def run(self) -> None:
        settings = self.settings(self.receiving.setup)
        while True:
            began = time.monotonic()
            try:
                await self.poll()
            except StorageError:
                raise
            except Exception as error:
                self.report(f"no records come by SQL: {printable(_cause(error))}")
            else:
                self.report(None)
            # A slow query leaves the database alone for half of the time.
            await asyncio.sleep(max(settings.every, min(time.monotonic() - began, settings.timeout)))

    async def poll(self) -> None:
        """Recent rows come first, so that a fault in them is not lost among years of good ones."""
        try:
            due = await self._read(recent=True)
        except NeedsAllRows:
            due = True
        if due:
            await self._read(recent=False)

    async def _read(self, *, recent: bool) -> bool:
        """Returns whether it is time to read all rows."""
        node, cursor = self.receiving, await self.cursor() if recent else None
        setup, intake = node.setup, node.intake
        settings, reading = self.settings(setup), await node.call(intake.reading)
        # Not on the thread that stores, where a slow database would hold up every other source.
        fetching = partial(fetch, settings, setup.folder.path, cursor, reading, stopping=node.stopping)
        with closing(await asyncio.to_thread(fetching)) as result:
            chunks = partial(chunks_of, result, setup, partial(_require_running, node.stopping))
            store = partial(intake.store_polled, whole=result.whole)
            if receipt := await node.store(store, chunks, self.name, result.cursor, time.time()):
                log.info("sql: %s", receipt)
        return not (result.whole or 0 <= time.time() - result.cursor["read_all"] < settings.read_all)


def fetch_all(setup: Setup, intake: Intake | None = None) -> closing[Result]:
    """With `intake`, a node that stores these rows goes on from their watermark."""
    return closing(
        fetch(SqlSource.settings(setup), setup.folder.path, None, intake.reading() if intake else "")
    )


def store_all(result: Result, intake: Intake, setup: Setup, progress: Progress) -> Receipt:
    """As history."""
    chunks = partial(chunks_of, result, setup, progress)
    stored = intake.store_polled(chunks, SqlSource.name, result.cursor, time.time(), whole=True, history=True)
    return stored or Receipt()


def chunks_of(result: Result, setup: Setup, progress: Progress = lambda _: None) -> Iterator[Checked]:
    # It loads Arrow, which a node without a query may never need.
    from wardmesh.streams.sources.results import read_result

    absent, distinct = setup.config.intake.absent, setup.config.privacy.distinct_patients
    for chunk in read_result(result, setup.schema, absent, distinct):
        yield refusing_blank_ids(chunk, setup.schema)
        progress(chunk.progress)


def _cause(error: Exception) -> str:
    """Only our own messages are free of records."""
    if isinstance(error, OSError):
        return f"the rows could not be stored ({error.strerror}); mend that"
    return (
        str(error) if isinstance(error, InputError) else f"the rows are unreadable ({type(error).__name__})"
    )


def _require_running(stopping: threading.Event, _: float) -> None:
    if stopping.is_set():
        raise InterruptedError
