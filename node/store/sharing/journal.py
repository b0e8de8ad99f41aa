"""The journal: a second copy of all that must outlive a restore.

It holds the ledger and what each patient has spent, what became of each release, the forgotten patients, and
the noised sums with the latest release. A release is committed to the database, then copied here, and only
then sent. So a node whose database is older takes all that it lacks from here before it does anything.
"""

import hashlib
import time

from wardmesh.node.setup.folder import Folder
from wardmesh.node.store import aliases, audit, facts, migrations, tables
from wardmesh.node.store.database import Damaged, Database, StorageError, bring_up_to_date, create, existing
from wardmesh.node.store.learning.state import WITHOUT_NOISE, adopt_noised
from wardmesh.node.store.sharing import joint
from wardmesh.node.store.sharing.releases import OPEN, having, progress
from wardmesh.node.store.sharing.windows import count_anew
from wardmesh.streams.durable import sync_folder

LOST = "the journal is missing or damaged, so this node cannot tell what it has already released"


def begin(folder: Folder) -> None:
    create(folder.journal, f"{tables.JOURNAL} PRAGMA application_id = {_owner(folder)};")
    sync_folder(folder.path)


def reconcile(database: Database, folder: Folder) -> None:
    """Give the database and the journal each what it lacks, or stop releases if the journal is lost."""
    try:
        bring_up_to_date(folder.journal, migrations.JOURNAL)
        database.execute("ATTACH ? AS journal", (existing(folder.journal),))
        usable = database.value("PRAGMA journal.application_id") == _owner(folder) and _ledgers_agree(
            database
        )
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
            _synchronise(database)
            if facts.HALTED.get(database) == LOST:
                facts.HALTED.set(database, None)
                audit.record(database, "journal found")
    finally:
        _detach(database)


def _synchronise(database: Database) -> None:
    ours, theirs = progress(database), progress(database, "journal")
    source, target = ("main", "journal") if ours >= theirs else ("journal", "main")
    for table in ("ledger", "spent", "windows", "shares"):
        database.execute(
            f"INSERT OR IGNORE INTO {target}.{table} SELECT * FROM {source}.{table}"
            " WHERE entry > ? AND entry <= ?",
            sorted((ours[0], theirs[0])),
        )
    # A window's counts are charged period by period, before it has an entry in the ledger.
    for one, other in (("main", "journal"), ("journal", "main")):
        latest = database.value(f"SELECT coalesce(max(entry), 0) FROM {other}.counted")
        database.execute(
            f"INSERT OR IGNORE INTO {other}.counted SELECT * FROM {one}.counted WHERE entry >= ?", (latest,)
        )
    if ours[0] != theirs[0]:
        _copy_sources(database, source, target)
    if lost := database.execute(
        "INSERT OR IGNORE INTO main.forgotten SELECT * FROM journal.forgotten"
    ).rowcount:
        database.execute("DELETE FROM records WHERE patient IN main.forgotten")
        audit.record(database, "forgetting recovered", patients=lost)
    if database.execute("INSERT OR IGNORE INTO main.merges SELECT * FROM journal.merges").rowcount:
        aliases.recover(database)
    if database.execute("INSERT OR IGNORE INTO main.epochs SELECT * FROM journal.epochs").rowcount:
        _begin_epoch(database)
    for table in ("fates", "confirmed"):
        database.execute(f"INSERT OR IGNORE INTO main.{table} SELECT * FROM journal.{table}")
    if theirs > ours:
        _recover(database, ours[0], theirs[0])
    for table in ("fates", "confirmed", "forgotten", "merges", "epochs"):
        database.execute(f"INSERT OR IGNORE INTO journal.{table} SELECT * FROM main.{table}")
    if ours != theirs:
        _mirror(database)


def _copy_sources(database: Database, source: str, target: str) -> None:
    """Rows without ids get their keys from these, and `spent` can tell them only by the same keys.

    A source gives way only to one that extends it, since a backup from any earlier time may be restored.
    """
    columns = "schema, head, rows, first_key, latest_key, spent, hashes, keys"
    database.execute(
        f"INSERT INTO {target}.sources ({columns}) SELECT {columns} FROM {source}.sources"
        f" WHERE (first_key, rows, spent) NOT IN (SELECT first_key, rows, spent FROM {target}.sources)"
    )
    database.execute(
        f"DELETE FROM {target}.sources WHERE NOT spent AND number NOT IN"
        f" (SELECT number FROM (SELECT number, max(rows) FROM {target}.sources"
        "  WHERE NOT spent GROUP BY first_key))"
    )


def _mirror(database: Database) -> None:
    """Copy the outbox and the sums. Messages of a strategy without sums are large, and are left out."""
    for table in ("outbox", "noised", "rollbacks"):
        database.execute(f"DELETE FROM journal.{table}")
    database.execute("INSERT INTO journal.noised SELECT * FROM main.noised")
    database.execute("INSERT INTO journal.rollbacks SELECT * FROM main.rollbacks")
    database.execute(
        "INSERT INTO journal.outbox SELECT outbox.* FROM main.outbox CROSS JOIN main.ledger USING (entry)"
        " WHERE rho IS NOT NULL OR strategy || ? IN (SELECT strategy FROM main.noised)",
        (WITHOUT_NOISE,),
    )


def _recover(database: Database, ours: int, theirs: int) -> None:
    """Bring a database that is older than the journal level with it."""
    for table in ("outbox", "noised", "rollbacks"):
        database.execute(f"INSERT OR REPLACE INTO main.{table} SELECT * FROM journal.{table}")
    adopt_noised(database)
    database.execute(
        f"DELETE FROM main.outbox WHERE entry IN (SELECT entry FROM main.outbox AS this"
        f" WHERE {having('shelved', 'withdrawn')} AND entry NOT IN (SELECT entry FROM journal.outbox))"
    )
    # Format 1's journal did not record departures.
    database.execute(
        f"INSERT INTO main.fates SELECT entry, 'left', NULL FROM main.ledger AS this"
        f" WHERE {OPEN} AND entry NOT IN (SELECT entry FROM main.outbox)"
    )
    if theirs > ours:
        # Its records may have been counted since, and are not counted twice.
        count_anew(database)
        joint.abandon(database)
        audit.record(database, "ledger recovered", first=ours + 1, last=theirs)
    decisions = database.rows(
        "SELECT entry, fate FROM main.fates WHERE fate IN ('approved', 'refused') AND entry NOT IN"
        " (SELECT json_extract(content, '$.details.entry') FROM audit WHERE json_extract(content, '$.event')"
        "  IN ('release approved', 'release refused'))"
    )
    for entry, decision in decisions:
        audit.record(database, f"release {decision}", entry=entry, by="someone, before a restore")


def halt(database: Database, reason: str, epoch_seen: int = 0) -> None:
    """Stop releases until the operator opens a new epoch."""
    with database.transaction():
        facts.EPOCH_SEEN.set(database, max(epoch_seen, facts.EPOCH_SEEN.get(database)))
        if not facts.HALTED.get(database):
            facts.HALTED.set(database, reason)
            audit.record(database, "releases stopped", reason=reason)


def open_epoch(database: Database, folder: Folder) -> int:
    """Let releases go on. Waiting records may have been released already, so they never will be."""
    path = folder.journal
    if facts.HALTED.get(database) == LOST and path.exists():
        path.rename(path.with_name(f"{path.name}.damaged-{time.time_ns()}"))
    if not path.exists():
        begin(folder)
    with database.transaction():
        epoch = 1 + int(max(current_epoch(database), facts.EPOCH_SEEN.get(database)))
        database.execute("INSERT INTO epochs VALUES (?)", (epoch,))
        _begin_epoch(database)
    reconcile(database, folder)
    return epoch


def current_epoch(database: Database) -> int:
    return int(database.value("SELECT coalesce(max(epoch), 1) FROM main.epochs"))


def _begin_epoch(database: Database) -> None:
    database.execute("UPDATE OR FAIL records SET releasable = 0")
    facts.HALTED.set(database, None)
    audit.record(database, "epoch opened", epoch=current_epoch(database))


def _owner(folder: Folder) -> int:
    """Ties the journal to the hash key. Under another key, every patient in it would look new."""
    return int.from_bytes(hashlib.sha256(b"journal" + folder.secret()).digest()[:4], signed=True)


def _ledgers_agree(database: Database) -> bool:
    """Whether one of the two ledgers is the beginning of the other."""
    shared = (min(progress(database)[0], progress(database, "journal")[0]),)
    ours, theirs = (
        database.rows(f"SELECT * FROM {n}.ledger WHERE entry = ?", shared) for n in ("main", "journal")
    )
    return ours == theirs


def _detach(database: Database) -> None:
    if any(row[1] == "journal" for row in database.rows("PRAGMA database_list")):
        database.execute("DETACH journal")
