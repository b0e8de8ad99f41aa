"""A node's inbox, driven by hand."""

import threading

from wardmesh.node.live import Live, SourceState
from wardmesh.node.runtime.inbox import reader
from wardmesh.streams.sources.inbox import Inbox


class Clerk:
    def __init__(self, desk):
        self.desk, self.root = desk, desk.node.path
        self.inbox, self.done, self.quarantine = (self.root / n for n in ("inbox", "done", "quarantine"))
        self.restart()

    def restart(self):
        self.live = Live(started=0, links={}, dropped={})
        self.reader = reader.InboxReader(
            Inbox(self.root, 0), self.desk.database, self.live, threading.Event()
        )

    def work(self):
        """Returns the alarm."""
        for _ in range(3):
            for path in self.reader.poll(self.desk.setup):
                self.reader.take(path, self.desk.intake, self.desk.setup)
        return (
            Live.model_validate_json(self.live.model_dump_json()).sources.get("inbox", SourceState()).problem
        )

    def count(self, name="stored"):
        return self.desk.database.counts().get(name, 0)
