"""What members learn from each other's sums: small readings added up, repeat visits, and interactions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.models.replay.wards import SCHEMA, TEST, member, quality, release, restarted, visits
from wardmesh.experiments.plan.plan import RunOptions, make_plan
from wardmesh.experiments.simulator import Simulator
from wardmesh.models.strategy import RELEASED, Rejected
from wardmesh.protocol.messages.codec import pack
from wardmesh.streams.records import Records
from wardmesh.streams.schema import Schema


def test_readings_that_say_little_alone_say_much_together():
    releases = [release(member(f"peer{n}"), visits(60, n)) for n in range(30)]
    each, together = [], member()
    for message in releases:
        together.receive(message)
    for message in releases[:5]:
        (us := member()).learn(visits(2, 99))
        us.receive(message)
        each.append(quality(us))
    assert quality(together) > max(0.8, np.mean(each) + 0.08)


def test_small_peers_together_show_a_change_of_outcomes_in_one_window():
    peers, us = [member(f"peer{n}") for n in range(12)], member()
    for index, sign in enumerate([1, 1, 1, -1]):
        for number, peer in enumerate(peers):
            us.receive(release(peer, visits(200, 100 * index + number, sign=sign), index))
    assert quality(us, records=visits(3000, 999, sign=-1)) > 0.75


def returning(patients, seed):
    """The frail come back, and have more prior admissions and worse outcomes when they do."""
    rng = np.random.default_rng(seed)
    frail = rng.random(patients) < 0.2
    counts = np.where(frail, rng.geometric(0.3, patients), rng.geometric(0.9, patients))
    patient = np.repeat(np.arange(patients), counts)
    table = pd.DataFrame(
        {"patient": patient, "age": (50 + 20 * frail + rng.normal(0, 12, patients))[patient]}
    )
    table = table.sample(frac=1, random_state=seed)
    table["prior"] = (table.groupby("patient").cumcount() > 0).astype(int)
    table["readmitted"] = (rng.random(len(table)) < 0.06 + 0.16 * table["prior"]).astype(int)
    return table.assign(visit=np.arange(len(table)), age=table["age"].clip(0, 100))


@pytest.mark.parametrize("calendar", [{}, {"backfill": True}], ids=["stream", "backfill"])
def test_samples_have_the_true_rates_where_patients_return(calendar):
    columns = {"age": {"type": "number", "range": [0, 100]}, "prior": {"type": "flag"}}
    names = {"label": "readmitted", "id": "visit", "patient": "patient"}
    schema, table = Schema(name="returns", classes=["0", "1"], columns=columns, **names), returning(4000, 0)
    options = RunOptions(
        schema=schema, sites={"a": table, "b": table[:50]}, test=table[:50], batches=4, **calendar
    )
    simulator = Simulator(make_plan(options), keep=())
    simulator.run()
    drawn = simulator.members["b"].strategy.sample("a", 20_000, np.random.default_rng(0))
    assert table["prior"].mean() > 0.3
    assert (drawn.values[:, 1] == 1).mean() == pytest.approx(table["prior"].mean(), rel=0.2)
    assert drawn.labels.mean() == pytest.approx(table["readmitted"].mean(), rel=0.2)


def interacting(rows, seed):
    """A flag protects the well, and harms the sick."""
    records, rng = visits(rows, seed), np.random.default_rng(seed + 1000)
    age, pulse, flags = records.values[:, 0], records.values[:, 1], records.values[:, 7:]
    risk = (age - 50) / 30 + (pulse - 90) / 30
    risk = risk * (0.6 + 1.5 * flags.sum(axis=1)) - 1
    return Records(records.values, (rng.random(rows) < 1 / (1 + np.exp(-risk))).astype(np.int64))


@pytest.fixture(scope="module")
def large():
    peer = member("large")
    return peer, release(peer, interacting(20_000, 1))


def test_a_large_peer_teaches_interactions_and_a_small_one_does_not_spend_on_them(large):
    assert "interactions" not in release(member("small"), interacting(500, 1)).body
    message, test, found = large[1], interacting(8000, 2), []
    for body in (message.body, {key: part for key, part in message.body.items() if key != "interactions"}):
        (us := member()).learn(interacting(1000, 3))
        us.receive(replace(message, body=body))
        found.append(quality(us, records=test))
    assert found[0] > found[1] + 0.002


def test_samples_have_the_interactions(large):
    drawn = large[0].sample("large", 20_000, np.random.default_rng(0))
    flagged, old = drawn.values[:, 7:].sum(axis=1) > 0, drawn.values[:, 0] > 50
    steep, flat = (
        drawn.labels[rows & old].mean() - drawn.labels[rows & ~old].mean() for rows in (flagged, ~flagged)
    )
    assert steep > flat + 0.08


def test_interactions_survive_a_restart_and_a_new_column(large):
    columns = {"fever": {"type": "flag"}, **SCHEMA.model_dump()["columns"]}
    wider = Schema(**{**SCHEMA.model_dump(), "columns": columns})
    before, again, after = (
        each.state()[RELEASED]["generator"]["interactions"]
        for each in (large[0], restarted(large[0]), restarted(large[0], wider))
    )
    assert pack(again) == pack(before)
    assert np.linalg.norm(after["gradient"]) == pytest.approx(np.linalg.norm(before["gradient"]))


@pytest.mark.parametrize("scale", [0.01, 1, 1e4])
def test_made_up_sums_do_no_harm(large, scale):
    rng, body = np.random.default_rng(0), large[1].body

    def spoiled(arrays, *names):
        return arrays | {
            name: rng.choice([-scale, scale], arrays[name].shape).astype(np.float32) for name in names
        }

    sums = body["sums"] | {"readings": spoiled(body["sums"]["readings"], "gradient", "anchor")}
    interactions = spoiled(body["interactions"], "gradient", "anchor", "gates", "weights")
    for change in ({"sums": sums}, {"interactions": interactions}):
        (us := member()).learn(interacting(1000, 3))
        us.receive(replace(large[1], body=body | change))
        test = interacting(len(TEST), 2)
        assert quality(us, records=test) > quality(us, "alone", test) - 0.003
        assert len(us.sample("large", 10, rng)) == 10


@pytest.mark.parametrize("part", ["sums", "interactions"])
@pytest.mark.parametrize("junk", [None, [], {}, {"shares": 1, "readings": 1}])
def test_malformed_sums_are_rejected(large, part, junk):
    with pytest.raises(Rejected):
        member().receive(replace(large[1], body=large[1].body | {part: junk}))
