"""A log of what left the node and who changed what, in which each line's hash covers all before it."""

import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from wardmesh.node.store.database import Database
from wardmesh.streams.errors import InputError


@dataclass(frozen=True)
class Event:
    seq: int
    at: float
    event: str
    details: dict[str, Any]
    hash: str


def record(database: Database, event: str, **details: Any) -> None:
    """Append one line, as part of the transaction that it describes. Details never name a patient."""
    content = json.dumps({"at": time.time(), "event": event, "details": details}, sort_keys=True)
    with database.transaction():
        seq, previous = head(database)
        database.execute("INSERT INTO audit VALUES (?, ?, ?)", (seq + 1, content, _link(previous, content)))


def head(database: Database) -> tuple[int, str]:
    """The last line's number and hash. Kept elsewhere, it shows if the log is later cut or rewritten."""
    found = database.rows("SELECT seq, hash FROM audit ORDER BY seq DESC LIMIT 1")
    return found[0] if found else (0, "")


def events(database: Database) -> Iterator[Event]:
    """Every line in order, each checked against the chain."""
    previous = ""
    for expected, (seq, content, link) in enumerate(database.execute("SELECT * FROM audit ORDER BY seq"), 1):
        if seq != expected or link != _link(previous, content):
            raise InputError(f"{database.path}: the audit log was altered at line {expected}")
        previous = link
        yield Event(seq=seq, hash=link, **json.loads(content))


def _link(previous: str, content: str) -> str:
    return hashlib.sha256((previous + content).encode()).hexdigest()
