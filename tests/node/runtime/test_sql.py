"""A node that polls a query, on SQLite and on a real PostgreSQL."""

import asyncio
import json
import random
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.hospital import Hospital, ago, query_in_this_process
from tests.node.cluster import until
from wardmesh.cli.sql import app
from wardmesh.node.admin import doctor
from wardmesh.node.live import Live
from wardmesh.node.oversight.forgetting import forget
from wardmesh.node.runtime.backfill import learn_history, store_history
from wardmesh.node.runtime.receiving import Receiving
from wardmesh.node.runtime.sources.sql import SqlSource
from wardmesh.node.runtime.undoing import undo
from wardmesh.node.store.intake import imports
from wardmesh.streams.errors import InputError

on_postgres = pytest.mark.parametrize("hospital", ["postgresql"], indirect=True)
on_sqlite = pytest.mark.parametrize("hospital", ["sqlite"], indirect=True)


class Poller:
    """Each poll is that of a node that has just started."""

    def __init__(self, desk):
        self.desk = desk

    def poll(self, *, everything=False):
        """Returns the counts that have grown."""
        if everything and (cursor := self.desk.intake.cursor("sql")):
            self.desk.intake.store_polled(tuple, "sql", cursor | {"read_all": 0}, 0, whole=False)
        receiving = Receiving(self.desk.setup, Live(started=0, links={}, dropped={}), lambda: None)
        before = self.desk.database.counts()
        try:
            asyncio.run(SqlSource(receiving).poll())
        finally:
            receiving.close()
        grown = {name: count - before.get(name, 0) for name, count in self.desk.database.counts().items()}
        return {name: count for name, count in grown.items() if count}

    def learned(self):
        self.desk.learn()
        return sorted(map(tuple, self.desk.engine.strategy.learned))

    def ages(self):
        cells = self.desk.database.column("SELECT cells FROM records ORDER BY seq")
        return [np.frombuffer(each, "<f4")[1] for each in cells]

    def refused(self):
        files = (self.desk.node.path / "quarantine").glob("sql.*")
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]


@pytest.fixture
def node(hospital, make_desk, monkeypatch):
    query_in_this_process(monkeypatch)
    return Poller(make_desk(sql=hospital.settings))


def test_rows_that_come_again_leave_no_trace(hospital, node):
    hospital.add(1, 2, 3)
    hospital.add(4, admitted=7)
    hospital.add(5, age=500)
    assert node.poll() == {"stored": 4, "refused": 1}
    assert node.poll() == node.poll(everything=True) == {}
    hospital.add(6)
    assert node.poll() == {"stored": 1}
    assert [row["serial"] for row in node.refused()] == [4]
    assert node.desk.database.rows("SELECT records, out_of_range FROM quality WHERE name = 'age'") == [(5, 1)]
    hospital.change(4, admitted=1)
    assert node.poll() == {"stored": 1}


def test_long_ids_stay_exact_beside_nulls(hospital, node):
    hospital.add(1, 2, 3)
    hospital.add(4, patient=None)
    hospital.add(5, visit=None)
    assert node.poll() == {"stored": 4, "never_released": 1, "refused": 1}
    assert node.poll(everything=True) == {}
    assert "its id is blank" in node.refused()[0]["#reason"]
    assert forget(node.desk.setup, node.desk.database, str(-(2**62) - 2), "test").erased == 1
    assert [serial for serial, _ in node.learned()] == [1, 3, 4]


def test_a_row_is_learned_once_as_it_last_stood(hospital, node):
    hospital.add(1, 2, 3, admitted=None)
    node.poll()
    for age in (60, 50, 70):
        hospital.change(1, age=age)
        assert node.poll() == {"values_corrected": 1}
    hospital.change(1, admitted=0)
    hospital.change(2, admitted=1, age=80)
    assert node.poll() == {"labels_joined": 2}
    hospital.change(1, admitted=1)
    assert node.poll() == {"labels_corrected": 1}
    assert node.learned() == [(1, 1), (2, 1)] and node.ages() == [70, 80, 50]
    hospital.change(1, age=20)
    hospital.change(2, admitted=0, age=30)
    assert node.poll() == {"values_too_late": 1, "labels_too_late": 1}
    assert node.learned() == [(1, 1), (2, 1)] and node.ages() == [70, 80, 50] and not node.refused()
    node.desk.engine.close_window(10**10, now := time.time(), now, now)
    assert [serial for serial, _ in node.desk.engine.strategy.windows[-1]] == [1, 2]
    hospital.change(1, age=21)
    assert node.poll() == {"values_too_late": 1}


@on_sqlite
def test_rows_that_share_an_id_are_treated_as_in_a_file(hospital, node):
    hospital.add(1, 2)
    hospital.add(1, age=60)
    hospital.add(3, visit=2**62 + 2)
    assert node.poll() == {"stored": 3, "refused": 1}
    hospital.add(4, changed=ago(1))
    node.poll()
    hospital.add(5, visit=2**62 + 1, changed=ago(1))
    assert node.poll() == {"stored": 1}
    assert [serial for serial, _ in node.learned()] == [1, 2, 3, 4, 5]


@on_sqlite
def test_a_row_that_was_doubled_for_a_while_still_brings_its_label(hospital, node):
    hospital.add(1, admitted=None)
    hospital.add(1, admitted=None, age=60)
    assert node.poll() == {"stored": 1, "refused": 1}
    hospital.execute("DELETE FROM visits WHERE age = 50")
    hospital.change(1, admitted=1)
    assert node.poll() == {"labels_joined": 1}
    assert node.learned() == [(1, 1)] and node.ages() == [60]


def test_the_watermark_has_an_overlap_and_all_rows_are_read_now_and_then(hospital, node):
    hospital.add(1)
    hospital.add(2, changed=ago(-3000))
    node.poll()
    hospital.add(3)
    hospital.add(4, changed=ago(5.9))
    hospital.add(5, changed=None)
    hospital.add(6, changed=ago(9))
    assert node.poll() == {"stored": 3}
    assert node.poll(everything=True) == {"stored": 1}


@on_postgres
def test_transactions_may_commit_out_of_order(hospital, node):
    with hospital.engine.begin() as slow:
        slow.execute(hospital.table.insert(), hospital.row(1, changed=ago(0.5)))
        hospital.add(2, changed=ago(0))
        assert node.poll() == {"stored": 1}
    assert node.poll() == {"stored": 1}


@on_sqlite
def test_an_expired_record_comes_back_only_with_its_label(hospital, node):
    hospital.add(1, admitted=None)
    node.poll()
    assert node.desk.intake.expire(1e12) == 1
    assert node.poll(everything=True) == {}
    hospital.change(1, admitted=1)
    assert node.poll() == {"stored": 1}


@on_sqlite
def test_a_forgotten_patient_does_not_come_back(hospital, node):
    hospital.add(1, 2, admitted=None)
    node.poll()
    patient = Hospital.row(1)["patient"]
    forget(node.desk.setup, node.desk.database, str(patient), "test")
    hospital.change(1, admitted=1)
    hospital.add(3, patient=patient)
    hospital.add(4, patient=patient, admitted=7)
    hospital.add(5, patient=patient, visit=None)
    assert node.poll() == {"kept_out": 3}
    for merged_into in (77, 78):
        hospital.change(1, patient=merged_into)
        assert node.poll() == {"kept_out": 1}
        assert node.poll() == node.poll(everything=True) == {}
    assert not node.learned() and not node.refused()
    assert node.desk.database.value("SELECT count(*) FROM polled WHERE digest") == 1


@on_sqlite
def test_a_visit_that_moves_to_another_chart_is_learned_once(hospital, node):
    hospital.add(1, 2)
    node.poll()
    node.learned()
    forget(node.desk.setup, node.desk.database, "78", "test")
    hospital.change(1, patient=77)
    hospital.change(2, patient=78)
    assert node.poll() == {"duplicates": 1, "kept_out": 1}
    assert len(node.learned()) == 2 and len(node.ages()) == 1
    assert forget(node.desk.setup, node.desk.database, "77", "test").erased == 1


@on_sqlite
def test_after_an_undo_the_rows_come_again_as_they_now_stand(hospital, node):
    hospital.add(1, 2, changed=ago(50))
    hospital.add(3)
    node.poll()
    hospital.change(1, admitted=1)
    undo(node.desk.database, node.desk.setup, imports.listed(node.desk.database)[-1].number, "test")
    assert node.poll() == {"stored": 3}
    assert node.learned() == [(1, 1), (2, 0), (3, 0)]


@on_sqlite
def test_recent_rows_in_another_unit_are_held_until_they_are_mended(hospital, node):
    hospital.add(*range(100), changed=ago(50))
    hospital.add(100)
    node.poll()
    hospital.add(*range(101, 111), age=600)
    with pytest.raises(InputError, match="'age': 10 of 11 values are outside"):
        node.poll(everything=True)
    hospital.execute("UPDATE visits SET age = age / 12 WHERE age = 600")
    assert node.poll() == {"stored": 10}


@on_postgres
def test_a_connection_that_is_lost_among_the_rows_stores_none(hospital, make_desk, monkeypatch):
    query_in_this_process(monkeypatch)
    hospital.add(1)
    hospital.execute("INSERT INTO visits SELECT n, n, n, 50, 'F', false, 0 FROM generate_series(2, 5000) n")
    cut = "CASE WHEN serial = 4500 AND age = 50 THEN pg_terminate_backend(pg_backend_pid()) END"
    node = Poller(make_desk(sql=hospital.settings | {"query": f"SELECT *, {cut} FROM visits"}))
    with pytest.raises(InputError, match="the connection was lost"):
        node.poll()
    assert node.desk.intake.cursor("sql") is None and not node.ages()
    hospital.change(4500, age=51)
    assert node.poll() == {"stored": 5000}


@on_sqlite
def test_any_history_of_changes_teaches_each_labelled_visit_once(hospital, node):
    rng, labels = random.Random(0), {}
    for serial in range(150):
        changed, known = rng.choice([None, ago(rng.uniform(-3, 30))]), rng.choice([*labels, None, None])
        if known is None or rng.random() < 0.4:
            labels[serial] = rng.choice([None, 0, 1])
            hospital.add(serial, admitted=labels[serial], changed=changed)
        else:
            labels[known] = rng.choice([None, 0, 1]) if labels[known] is None else labels[known]
            cells = rng.choice([{"age": rng.randrange(99)}, {"patient": serial + 1}, {"sex": None}])
            hospital.change(known, admitted=labels[known], changed=changed, **cells)
        if rng.random() < 0.3:
            rng.choice([node.poll, node.poll, node.learned])()
    node.poll(everything=True)
    assert node.learned() == [(serial, label) for serial, label in labels.items() if label is not None]
    assert not node.refused()


@on_sqlite
def test_the_mapping_applies_and_a_mended_one_brings_old_rows_again(hospital, make_desk, monkeypatch):
    def spell(outcomes):
        mapping = '[columns]\npatient = { from = "MRN" }\nage = { from = "months", factor = 0.5 }\n'
        (node.desk.node.path / "mapping.toml").write_text(f"{mapping}admitted = {{ values = {outcomes} }}")
        node.desk.restart()

    query_in_this_process(monkeypatch)
    query = (
        "SELECT visit, patient AS mrn, serial, age AS months, sex, ambulance, admitted, changed FROM visits"
    )
    node = Poller(make_desk(sql=hospital.settings | {"query": query}))
    spell('{ "8" = "0" }')
    forget(node.desk.setup, node.desk.database, "77", "test")
    hospital.add(1, admitted=8)
    hospital.add(2, admitted=9, changed=ago(50))
    hospital.add(3, admitted=9, patient=77)
    assert node.poll() == {"stored": 1, "refused": 1, "kept_out": 1}
    spell('{ "8" = "0", "9" = "1" }')
    assert node.poll() == {"stored": 1, "kept_out": 1}
    assert node.learned() == [(1, 0), (2, 1)] and node.ages() == [25, 25]


@on_sqlite
def test_history_is_backfilled_as_one_window_and_polls_go_on_from_there(hospital, node):
    hospital.add(*range(30), changed=ago(400))
    hospital.add(30, admitted=None)
    hospital.add(31, visit=None)
    checked = CliRunner().invoke(app, ["sql", "check", str(node.desk.node.path)]).stdout
    assert "the query: 31 records, 1 rows refused" in checked and not node.ages()
    assert store_history(node.desk.database, node.desk.setup, None, lambda _: None).stored == 31
    learn_history(node.desk.database, node.desk.setup, lambda _: None)
    node.desk.restart()
    assert [len(window) for window in node.desk.engine.strategy.windows] == [30]
    hospital.change(30, admitted=1)
    hospital.add(32, changed=ago(400))
    assert node.poll() == {"labels_joined": 1}


@on_sqlite
def test_doctor_tries_the_query(hospital, node):
    def finding():
        return next(each for each in doctor.examine(node.desk.node.path) if each.subject == "sql")

    assert finding().ok
    node.desk.node.edit("node.toml", "SELECT *", "SELECT visit, patient, serial, sex, ambulance, changed")
    assert finding().ok is False and "no column 'age'" in finding().message


@on_postgres
def test_a_daemon_outlives_a_kill_and_an_outage(hospital, cluster):
    def alarms():
        return node.live().sources["sql"].problem

    hospital.add(*range(50))
    (node,) = cluster.run("north", sql=hospital.settings | {"every": 0.1})
    until(lambda: node.live() and len(node.learned()) == 50)
    hospital.postgres.server.stop()
    try:
        assert "no records come by SQL" in until(alarms)
    finally:
        hospital.postgres.server.start()
    until(lambda: not alarms())
    hospital.add(*range(50, 100))
    node.kill()
    node.start()
    until(lambda: node.live() and len(node.learned()) >= 100)
    node.stop()
    assert node.learned() == list(range(100))
    password = hospital.postgres.server.password.encode()
    assert not [path for path in node.path.rglob("*") if path.is_file() and password in path.read_bytes()]
