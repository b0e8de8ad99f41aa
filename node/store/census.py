"""The stored census, and a copy of it beside each checkpoint, which keeps it exact through an undo.

Its content is defined by `node/scoring/census.py`. Call whatever writes inside a transaction.
"""

from typing import Any

from wardmesh.node.store import monitoring
from wardmesh.node.store.database import Database

_NAME, _COPY = "census", "census at "


def load(database: Database) -> Any:
    return monitoring.summary(database, _NAME)


def save(database: Database, content: list[Any], learned_before: int) -> None:
    """`learned_before` is how many records had been learned when it was last saved."""
    wanted = {f"{_COPY}{each}" for each in database.column("SELECT learned FROM checkpoints")}
    copies = database.column("SELECT name FROM summaries WHERE name GLOB ?", (f"{_COPY}*",))
    monitoring.drop_summaries(database, set(copies) - wanted)
    if (copy := f"{_COPY}{learned_before}") in wanted:
        _put(database, copy, load(database))
    _put(database, _NAME, content)


def rewind(database: Database, learned: int) -> None:
    """To the checkpoint at which so many records had been learned."""
    _put(database, _NAME, monitoring.summary(database, f"{_COPY}{learned}"))


def _put(database: Database, name: str, content: list[Any] | None) -> None:
    if content is None:
        monitoring.drop_summaries(database, [name])
    else:
        monitoring.save_summary(database, name, content)
