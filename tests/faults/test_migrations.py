"""A folder, its journal and an older backup, all written by real daemons in format 1.

Release 1 has left, release 2 was refused and release 3 awaits approval. The backup was made between the first
two, before the patient p6000 was forgotten. Ten records wait for their labels, past their window.
"""

import io
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from tests.node.cluster import Node, visits
from tests.node.desk import Desk
from tests.node.web.ward import command
from wardmesh.node.store.sharing import releases
from wardmesh.node.store.tables import FORMAT
from wardmesh.streams.errors import InputError

KILLED = """
import os, signal, sqlite3, sys
from pathlib import Path
from wardmesh.node.store import migrations

connect, left = sqlite3.connect, int(sys.argv[3])

def doomed(*arguments, **options):
    def step(_):
        global left
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
    connection = connect(*arguments, **options)
    connection.execute("PRAGMA cache_size = 1")  # so that changed pages reach the disk before the commit
    connection.set_trace_callback(step)
    return connection

sqlite3.connect = doomed
migrations.migrate(Path(sys.argv[1]).as_uri(), getattr(migrations, sys.argv[2]))
"""


@pytest.fixture
def old(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1-releases.zip"), tmp_path / "old")
    (tmp_path / "old/north/node.key").chmod(0o600)
    return Node(tmp_path / "old/north", None)


def read(path, query):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(query).fetchall()


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return [*connection.iterdump(), *connection.execute("PRAGMA user_version")]


def layout(path):
    """Every table's columns, and every index and trigger, whatever their comments and spacing."""
    found = {}
    for name, kind, sql in read(path, "SELECT name, type, sql FROM sqlite_master"):
        spelt = re.sub(r"--.*|\s", "", sql or "")
        found[name] = (
            (read(path, f"PRAGMA table_info({name})"), "WITHOUTROWID" in spelt) if kind == "table" else spelt
        )
    return found


def states(desk):
    return [(each.state, each.confirmed_by) for each in releases.entries(desk.database)]


def test_a_migrated_folder_has_the_layout_of_a_new_one(old, cluster):
    (new,) = cluster.make("new")
    Desk(old, time.time()).stop()
    assert layout(old.folder.database) == layout(new.folder.database)
    assert layout(old.folder.journal) == layout(new.folder.journal)


def test_it_predicts_as_it_did_and_each_release_goes_on_from_its_state(old, tmp_path):
    visits(9000, 20).to_csv(tmp_path / "new.csv", index=False)
    predicted = pd.read_csv(io.StringIO(command("predict", old.path, tmp_path / "new.csv").stdout))
    predicted = predicted.drop(columns="visit")
    pd.testing.assert_frame_equal(predicted, pd.read_csv(tmp_path / "old/expected.csv"), atol=1e-4)
    desk = Desk(old, time.time())
    assert states(desk) == [("left", ("south",)), ("refused", ()), ("awaiting approval", ())]
    counts = old.status().counts
    assert (counts["released"], counts["local_only"], counts["not_yet_released"]) == (600, 400, 300)

    def history():
        return desk.engine.strategy.state()["released"]["history"]

    assert history() == pytest.approx(900, abs=100)
    command("releases", "refuse", old.path, 3)
    desk.engine.act_on_decisions(desk.now)
    assert history() == pytest.approx(600, abs=70)
    desk.store(visits(5000, 10)[["visit", "admitted"]])
    desk.engine.close_window(10**10, desk.now + 1, desk.now, desk.now)
    assert old.status().counts["not_yet_released"] == 10
    command("audit", "verify", old.path)
    desk.stop()


@pytest.mark.parametrize("upgraded_first", [True, False])
def test_an_old_backup_is_restored_with_all_that_came_after_it(old, tmp_path, upgraded_first):
    if upgraded_first:
        Desk(old, time.time()).stop()
        old.folder.database.write_bytes(b"x" * 5000)
    command("restore", old.path, tmp_path / "old/north.backup")
    desk = Desk(old, time.time())
    assert [state for state, _ in states(desk)] == ["left", "refused", "awaiting approval"]
    assert desk.engine.strategy.state()["released"]["history"] == pytest.approx(900, abs=100)
    assert old.status().records_awaiting_label == 10
    assert desk.store(visits(6000, 1)).kept_out == 1
    desk.stop()


def test_an_old_journal_alone_counts_what_it_cannot_account_for_as_having_left(old, tmp_path):
    old.folder.database.write_bytes(b"x" * 5000)
    command("restore", old.path, tmp_path / "old/north.backup")
    assert command("releases", "list", old.path).stdout.count("left, or may have") == 3
    assert old.rows("SELECT count(*) FROM spent") == [(1300,)]


@pytest.mark.parametrize(("name", "steps"), [("database", "DATABASE"), ("journal", "JOURNAL")])
def test_a_kill_during_a_migration_loses_nothing(old, name, steps):
    path = getattr(old.folder, name)
    before, kills = dump(path), 0
    while subprocess.run([sys.executable, "-c", KILLED, path, steps, str(5 + 6 * kills)]).returncode == -9:
        assert dump(path) == before
        kills += 1
    assert kills >= 2 and dump(path)[-1] == (FORMAT,)
    assert old.status().counts["released"] == 600


def test_a_folder_that_an_older_daemon_has_open_is_left_alone(old, monkeypatch):
    monkeypatch.setattr("wardmesh.node.store.migrations._PATIENCE_S", 0.05)
    with closing(sqlite3.connect(old.folder.database)) as daemon:
        daemon.execute("SELECT * FROM ledger").fetchall()
        with pytest.raises(InputError, match="earlier version"):
            old.status()
    assert old.status().epsilon == 3


def test_a_later_format_is_refused(old):
    read(old.folder.database, "PRAGMA user_version = 99")
    with pytest.raises(InputError, match="upgrade wardmesh"):
        old.status()
