"""Years of history, learned in batches and released as one window."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

from wardmesh.node.runtime import schedule
from wardmesh.node.runtime.engine import Engine
from wardmesh.node.runtime.sources import sql
from wardmesh.node.setup.configuration import Setup, require_reviewed
from wardmesh.node.setup.folder import InUse
from wardmesh.node.store import clock, facts
from wardmesh.node.store.adoption import require_same_schema
from wardmesh.node.store.database import Database
from wardmesh.node.store.intake.imports import Receipt
from wardmesh.node.store.intake.intake import HISTORY, Arrival, Intake
from wardmesh.node.store.learning.backlog import count_to_learn
from wardmesh.streams.records import Records

WATCH_S = 0.5
"""Counting a long backlog reads its whole index."""

Progress = Callable[[float], None]


def store_history(
    database: Database, setup: Setup, history: Path | Records | None, progress: Progress
) -> Receipt:
    """From a file, from records that have been read already or, with neither, from the node's query."""
    require_reviewed(setup.schema, setup.folder.schema)
    require_same_schema(database, setup)
    if setup.guaranteed:
        setup.require_patients()
    if not setup.folder.running():
        clock.resume(database, time.time())
    intake = Intake(database, setup)
    # A query is fetched before the transaction, so that a slow database holds no lock.
    with (
        sql.fetch_all(setup, intake) if history is None else nullcontext(history) as source,
        database.transaction(),
    ):
        if isinstance(source, Path):
            receipt: Receipt = intake.store_file(source, time.time(), progress, history=True)
        elif isinstance(source, Records):
            receipt = intake.store([Arrival(source, source[:0], HISTORY)], b"history", time.time())
        else:
            receipt = sql.store_all(source, intake, setup, progress)
        # Even with nothing new: whether a release comes must not depend on the records.
        facts.BACKFILLING.set(database, True)
    return receipt


def learn_history(database: Database, setup: Setup, progress: Progress) -> None:
    """If a daemon runs, it does the work. If none does, the release leaves when one next starts."""
    left = total = count_to_learn(database)
    while True:
        if setup.folder.running():
            time.sleep(WATCH_S)
        with suppress(InUse), setup.folder.lock():
            engine = Engine(database, setup, time.time())
            while learned := engine.learn(time.time()):
                left = max(0, left - learned)
                progress(1 - left / max(1, total))
            if facts.BACKFILLING.get(database) and engine.may_release():
                schedule.close_backfill(engine, time.time())
            engine.settle(time.time())
        left = count_to_learn(database)
        progress(max(0.0, 1 - left / max(1, total)))
        if not left:
            return
