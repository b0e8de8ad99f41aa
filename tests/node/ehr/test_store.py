"""A visit's life in the store, and merged patients in the ledger."""

import math
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.node.ehr.ward import LATER
from tests.streams.ehr.kit import ANN, BOB, MAPPING, line, rows
from wardmesh.models.privacy.ledger import epsilon_of
from wardmesh.node.oversight.forgetting import forget
from wardmesh.node.runtime import undoing
from wardmesh.node.store import aliases, backup
from wardmesh.node.store.events.log import StoredChart
from wardmesh.node.store.pseudonyms import Pseudonyms
from wardmesh.streams.parsing.validation import check_rows

OPEN, RESULTS, DISCHARGE = ANN.messages()
MERGE = BOB.message("ADT^A40", 300, "MRG|7001^^^NORTH^MR")


def key(ward, patient):
    return Pseudonyms(ward.node.folder.secret()).of("patient", [patient])[0]


def values_kept(ward):
    events = StoredChart(ward.desk.database, key(ward, "7001")).events.values()
    return [name for each in events for name in getattr(each, "cells", ()) if name[0] != "\0"]


def test_the_row_comes_at_the_prediction_time_and_the_label_once_settled(ward):
    assert ward.hear(OPEN, RESULTS, at=29) == {}
    assert ward.hear(at=30) == {"501": (80, -1)}
    assert ward.hear(ANN.results({"heartrate": 150}, 5, 40, "C"), DISCHARGE, at=539) == {"501": (80, -1)}
    assert "heartrate" in values_kept(ward)
    assert ward.hear(at=540) == {"501": (80, 0)}
    assert not values_kept(ward)
    assert ward.hear(OPEN, RESULTS, DISCHARGE, at=600) == {"501": (80, 0)} and not values_kept(ward)
    assert ward.hear(ANN.message("ADT^A08", 700, pv1={36: "09"}), at=700) == {"501": (80, 1)}
    ward.events.expire(ANN.at(50_000).timestamp())
    assert ward.count("events") == 0
    assert ward.hear(DISCHARGE, at=50_000) == {"501": (80, 1)}
    assert ward.node.count("stored") == 1
    kept = b"".join(path.read_bytes() for path in ward.node.path.glob("node.db*"))
    assert not any(each in kept for each in (b"Example", b"Chest", b"19600415", b"7001"))


@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(st.randoms())
def test_the_store_and_check_agree_in_any_order(make_ward, random):
    told = [*ANN.messages(), *BOB.messages(), ANN.results({"heartrate": 90}, 5, 20, "C"), MERGE, RESULTS]
    random.shuffle(told)
    ward = make_ward()
    for each in told:
        ward.hear(each, at=200)
    assert ward.hear() == {name: (row["heartrate"], int(row["admitted"])) for name, row in rows(told).items()}
    assert {*ward.desk.database.column("SELECT patient FROM records")} == {key(ward, "7002")}


@pytest.mark.parametrize("news", [ANN.message("ADT^A11", 600), ANN.results({"heartrate": '""'}, 5, 600, "W")])
@pytest.mark.parametrize("learned", [False, True])
def test_a_row_is_withdrawn_until_its_release(ward, news, learned):
    ward.hear(*ANN.messages(), *BOB.messages())
    if learned:
        ward.learn()
    assert ward.hear(news) == ward.hear(*ANN.messages()) == {"502": (130, 1)}
    assert ward.node.count("visits_withdrawn_too_late" if learned else "visits_withdrawn") == 1


def test_an_export_may_come_file_by_file(ward):
    person, encounter, *observations = ANN.resources()
    assert ward.hear(encounter) == {}
    assert ward.hear(person) == {"501": (None, -1)}
    assert ward.hear(*observations) == {"501": (80, 0)}
    assert ward.desk.database.column("SELECT patient FROM records") == [key(ward, "7001")]
    assert ward.count("merges") == 0
    ward.events.expire(ANN.at(2 * LATER).timestamp())
    again = replace(ANN, number="503", values={})
    assert ward.hear(again.encounter(), at=2 * LATER)["503"] == (None, -1)
    assert ward.hear(at=2 * LATER + 60)["503"] == (None, 0)


def test_history_outlives_its_own_visit(make_ward):
    ward = make_ward(
        MAPPING.replace(
            "[hl7.columns]", '[hl7.columns]\nheartrate = { from = "prior_visits", within = "100d" }'
        )
    )
    ward.hear(*ANN.messages(), at=1000)
    ward.events.expire(ANN.at(LATER).timestamp())
    assert ward.hear(*replace(ANN, number="503", arrived=ANN.at(LATER - 1000)).messages())["503"] == (1, 0)


def test_a_visit_moves_to_another_patient(ward):
    ward.hear(*ANN.messages())
    assert ward.hear(replace(ANN, patient="7002").message("ADT^A45", 600, "MRG|7001")) == {"501": (80, 0)}
    assert ward.desk.database.column("SELECT patient FROM records") == [key(ward, "7002")]


def test_an_import_is_undone_and_sent_again(ward):
    ward.hear(*ANN.messages())
    undoing.undo(ward.desk.database, ward.desk.setup, 1, "test", with_others=False)
    assert ward.hear() == {} and ward.count("events") == 0
    assert ward.hear(*replace(ANN, values={"heartrate": 81}).messages()) == {"501": (81, 0)}


@pytest.mark.parametrize("order", ["merged first", "forgotten first"])
def test_forgetting_covers_aliases_events_and_files(ward, order):
    ward.hear(*ANN.messages(), *BOB.messages()[:2], *[MERGE] * (order == "merged first"))
    ward.hear(*replace(ANN, number="503").resources())
    (ward.node.path / "done" / "a.ndjson").write_bytes(b"".join(map(line, ANN.resources()[1:])))
    ward.events.store_messages([RESULTS.replace(b"202403011005", b"?")], 0)
    done = forget(ward.desk.setup, ward.desk.database, "7002", "test", erase_files=True)
    assert done.known and done.events and not done.incomplete
    assert sum(each.erased for each in done.files) == 5 * (order == "merged first")
    assert (
        ward.hear(MERGE, *ANN.messages(), *BOB.messages())
        == ward.hear(*replace(ANN, number="504").resources())
        == {}
    )
    assert ward.count("events") == 0


def released(ward, *visits):
    """Which of them the next release takes. They come as rows of a file."""
    given = [{"stay_id": visit, "subject_id": patient, "age": 50, "admitted": 1} for visit, patient in visits]
    ward.desk.intake.store_checked(
        [check_rows(given, ward.desk.setup.schema, purpose="learn")], "test", b"", -(10**6)
    )
    ward.learn()
    before = ward.count("spent")
    ward.desk.end_period()
    ward.desk.depart()
    return ward.count("spent") - before


def test_a_merged_patient_has_one_budget_even_after_a_restore(make_ward, tmp_path):
    ward = make_ward(privacy={"releases_per_patient": 2})
    backup.back_up(ward.node.folder, tmp_path / "before.zip")
    assert released(ward, (1, 7001), (2, 7003)) == 2 and released(ward, (3, 7002)) == 1
    ward.events.store_messages([MERGE], 0)
    assert not aliases.overspent(ward.desk.database)
    assert released(ward, (4, 7001), (5, 7002), (6, 7003)) == 1
    ward.desk.stop()
    backup.restore(ward.node.folder, tmp_path / "before.zip")
    ward.restart()
    assert released(ward, (7, 7001), (8, 7002), (9, 7004)) == 1


def test_a_visit_that_moves_after_its_release_is_charged_to_its_new_patient(make_ward):
    ward = make_ward(privacy={"releases_per_patient": 1})
    ward.hear(*ANN.messages())
    ward.desk.database.execute("UPDATE records SET due = 0")
    assert released(ward) == 1
    ward.hear(replace(ANN, patient="7002").message("ADT^A45", 600, "MRG|7001"))
    assert released(ward, (2, 7002), (3, 7003)) == 1


def test_two_ids_in_one_release_cost_four_times_one(make_ward):
    ward = make_ward(privacy={"releases_per_patient": 3})
    database = ward.desk.database
    assert released(ward, (1, 7001), (2, 7002)) == 2
    ward.events.store_messages([MERGE, MERGE], 0)
    [(cost, delta)] = database.rows("SELECT cost, delta FROM ledger WHERE cost IS NOT NULL")
    counts = database.value("SELECT total(cost) FROM counted WHERE patient = ?", (key(ward, "7001"),))
    [epsilon] = aliases.overspent(database)
    assert epsilon > 3 and math.isclose(epsilon, epsilon_of(4 * (cost + counts), delta))
    assert ward.node.count("merges_overspent") == 1 and released(ward, (3, 7002)) == 0
