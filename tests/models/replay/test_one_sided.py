"""Streams that begin with one class, and nodes whose memory such a stream once made diverge.

diverged-1.zip holds a state and its model in format 1, after 3,000 negatives and then 10,000 ordinary visits,
all made up. Its memory's intercept is 1e12. Never regenerate it.
"""

import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.models.replay.wards import SCHEMA, TEST, member, quality, release, risks, visits
from tests.node import cluster
from wardmesh.models.metrics import auroc, calibration_error
from wardmesh.models.strategy import RELEASED
from wardmesh.protocol.messages.codec import unpack
from wardmesh.streams.files import read_file
from wardmesh.streams.parsing.validation import check_frame
from wardmesh.streams.records import Records
from wardmesh.streams.schema import Schema

ORDINARY, SPARE = visits(8000, 1), visits(12_000, 2)


def diverged(name):
    return zipfile.Path(Path(__file__).with_name("diverged-1.zip"), name).read_bytes()


def pieces(records, size):
    return [records[start : start + size] for start in range(0, len(records), size)]


def streamed(batches, schema=SCHEMA):
    strategy = member(schema=schema)
    for batch in batches:
        strategy.learn(batch)
    return strategy


def shuffled(*tables):
    records = Records.concat(tables)
    return pieces(records[np.random.default_rng(0).permutation(len(records))], 1000)


@cache
def usual_quality():
    return quality(streamed(pieces(ORDINARY, 1000)))


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize(("count", "size"), [(3000, 1000), (1000, 100), (30, 1)])
def test_a_run_of_one_class_at_the_start_leaves_no_mark(label, count, size):
    us = streamed([*pieces(SPARE[SPARE.labels == label][:count], size), *pieces(ORDINARY, 1000)])
    assert quality(us) > usual_quality() - 0.005
    assert calibration_error(TEST.labels == 1, risks(us)) < 0.03


def test_on_nhamcs_negatives_first_end_level_with_the_shuffled_stream(data):
    schema = Schema.load(Path(__file__).parents[3] / "examples" / "nhamcs-admitted.toml")
    records = read_file(data / "nhamcs" / "ed_visits.parquet", schema, purpose="learn").records
    records = records[np.random.default_rng(0).permutation(len(records))]
    rest, test, spare = records[:20_000], records[20_000:35_000], records[35_000:]
    negatives = spare[spare.labels == 0][:3000]
    ordered = streamed(pieces(Records.concat([negatives, rest]), 1000), schema)
    assert (
        quality(ordered, records=test)
        > quality(streamed(shuffled(negatives, rest), schema), records=test) - 0.005
    )


def separable(rows, seed):
    """Four classes, each decided by its own number, and columns that never vary."""
    numbers = np.random.default_rng(seed).normal(size=(rows, 4)).clip(-4, 4)
    return Records(np.hstack([numbers, np.ones((rows, 10))], dtype=np.float32), numbers.argmax(axis=1))


@pytest.mark.parametrize("first", [(0,), (0, 1, 2)], ids=["one class first", "one class late"])
def test_classes_that_come_late_are_learned_from_separable_and_constant_columns(first):
    columns = {f"n{n}": {"type": "number", "range": [-4, 4]} for n in range(4)}
    columns |= {f"always{n}": {"type": "flag"} for n in range(10)}
    schema = Schema(name="separable", label="y", classes=list("abcd"), columns=columns)
    early, test = separable(6000, 0), separable(2000, 1)
    early = early[np.isin(early.labels, first)][:1200]
    us = streamed([*pieces(early, 100), *pieces(separable(5000, 2), 1000)], schema)
    us.settle()
    assert (us.model().mesh.predict(test.values).argmax(axis=1) == test.labels).mean() > 0.96


def test_a_class_that_has_become_rare_is_not_taken_to_have_stopped():
    rare = ORDINARY[(ORDINARY.labels == 0) | (np.arange(len(ORDINARY)) % 25 == 0)]
    us, means = streamed(pieces(SPARE[SPARE.labels == 1][:3000], 1000)), []
    for batch in pieces(rare[:3000], 50):
        us.learn(batch)
        means.append(risks(us, records=rare[3000:]).mean())
    assert max(means[30:]) < 3 * rare.labels.mean()


def test_a_head_that_began_on_one_class_learns_from_later_windows():
    peer, us = member("peer"), member()
    for index, window in enumerate([SPARE[SPARE.labels == 0][:3000], *pieces(ORDINARY, 4000)]):
        us.receive(release(peer, window, index))
    assert quality(us) > usual_quality() - 0.01


def test_a_diverged_state_recovers_what_it_had_learned_and_keeps_its_noised_sums():
    def records(start, count):
        frame = cluster.visits(start, count).assign(serial=5000)
        return check_frame(frame, cluster.SCHEMA, purpose="learn").records

    state, test = unpack(diverged("state"), trusted=True), records(50_000, 4000)
    best = auroc(test.labels == 1, test.values[:, 1] / 20 + 1.5 * test.values[:, 3])
    us = member(schema=cluster.SCHEMA)
    us.restore(state, cluster.SCHEMA)
    assert quality(us, records=test) > best - 0.015
    kept, stored = us.state()[RELEASED], state[RELEASED]
    np.testing.assert_equal({key: kept["generator"][key] for key in stored["generator"]}, stored["generator"])
    np.testing.assert_equal([kept["moments"], kept["history"]], [stored["moments"], stored["history"]])
    for start in range(20_000, 26_000, 1000):
        us.learn(records(start, 1000))
    assert quality(us, records=test) > best - 0.005
    assert calibration_error(test.labels == 1, risks(us, records=test)) < 0.04
