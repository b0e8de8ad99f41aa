"""The append-only copy of the ledger, which keeps a restored node from spending twice.

A release is committed to the database, then copied here, and only then sent. So whatever was sent is in the
journal, and a node whose database is older takes the missing entries back from it before it does anything.
"""

import hashlib
import time

from wardmesh.node.folder import Folder
from wardmesh.node.store import audit, tables
from wardmesh.node.store.database import Damaged, Database, StorageError, create, existing

LOST = "the journal is missing or damaged, so this node cannot tell what it has already released"


def begin(folder: Folder) -> None:
    create(folder.journal, f"{tables.JOURNAL} PRAGMA application_id = {_owner(folder)};")


def reconcile(database: Database, folder: Folder) -> None:
    """Give each of the two the entries that it lacks, or stop releases if the journal is lost."""
    try:
        database.execute("ATTACH ? AS journal", (existing(folder.journal),))
        usable = database.value("PRAGMA journal.application_id") == _owner(folder) and _agree(database)
    except StorageError as error:
        # A journal that is there but cannot be read just now is no reason to give up on it.
        if folder.journal.exists() and not isinstance(error, Damaged):
            _detach(database)
            raise StorageError(str(error).replace(str(database.path), str(folder.journal), 1)) from None
        usable = False
    if not usable:
        _detach(database)
        halt(database, LOST)
        return
    try:
        database.execute("PRAGMA journal.synchronous = EXTRA")
        with database.transaction():
            ours, theirs = _last(database, "main"), _last(database, "journal")
            source, target = ("main", "journal") if ours > theirs else ("journal", "main")
            for table in ("ledger", "spent"):
                database.execute(
                    f"INSERT INTO {target}.{table} SELECT * FROM {source}.{table} WHERE entry > ?",
                    (min(ours, theirs),),
                )
            if theirs > ours:
                audit.record(database, "ledger recovered", first=ours + 1, last=theirs)
            if database.fact("halted") == LOST:
                database.note(halted=None)
                audit.record(database, "journal found")
    finally:
        _detach(database)


def halt(database: Database, reason: str, epoch_seen: int = 0) -> None:
    """Stop releases until the operator opens a new epoch."""
    with database.transaction():
        database.note(epoch_seen=max(epoch_seen, database.fact("epoch_seen", 0)))
        if not database.fact("halted"):
            database.note(halted=reason)
            audit.record(database, "releases stopped", reason=reason)


def open_epoch(database: Database, folder: Folder) -> int:
    """Let releases go on. Waiting records may have been released already, so they never will be."""
    path = folder.journal
    if database.fact("halted") == LOST and path.exists():
        path.rename(path.with_name(f"{path.name}.damaged-{time.time_ns()}"))
    if not path.exists():
        begin(folder)
    with database.transaction():
        epoch = 1 + int(max(current_epoch(database), database.fact("epoch_seen", 0)))
        database.execute("UPDATE OR FAIL records SET releasable = 0")
        database.note(epoch=epoch, halted=None)
        audit.record(database, "epoch opened", epoch=epoch)
    reconcile(database, folder)
    return epoch


def current_epoch(database: Database) -> int:
    last = database.value("SELECT epoch FROM ledger ORDER BY entry DESC LIMIT 1")
    return int(max(database.fact("epoch", 1), last or 1))


def _owner(folder: Folder) -> int:
    """Under another hash key, every patient in the journal would look new."""
    return int.from_bytes(hashlib.sha256(b"journal" + folder.secret()).digest()[:4], signed=True)


def _agree(database: Database) -> bool:
    """Whether one of the two ledgers is the beginning of the other."""
    shared = (min(_last(database, "main"), _last(database, "journal")),)
    ours, theirs = (
        database.rows(f"SELECT * FROM {n}.ledger WHERE entry = ?", shared) for n in ("main", "journal")
    )
    return ours == theirs


def _last(database: Database, name: str) -> int:
    return int(database.value(f"SELECT coalesce(max(entry), 0) FROM {name}.ledger"))


def _detach(database: Database) -> None:
    if any(row[1] == "journal" for row in database.rows("PRAGMA database_list")):
        database.execute("DETACH journal")
