import numpy as np
import pytest

from tests.models.wards import GROWN, SCHEMA, Wards, accuracy, visits
from wardmesh.models.encoding import Encoding
from wardmesh.models.strategies.gan.generator import CellFeatures
from wardmesh.models.strategy import Message, Rejected
from wardmesh.protocol.messages.codec import pack, unpack
from wardmesh.streams.errors import InputError
from wardmesh.streams.records import Records, translate


@pytest.fixture(scope="module")
def release():
    wards = Wards("gan", "ab")
    wards.close(1, {"b": visits(400, 0)})
    return wards.bodies("release")[0]


def test_cell_features_are_the_encodings_and_backward_is_their_transpose():
    encoding, values = Encoding(SCHEMA), visits(40, 0).values
    view, cells = CellFeatures(encoding), encoding.cells(values)
    np.testing.assert_allclose(view.features(cells), encoding.features(values), atol=0.7)  # within a bin
    upstream = np.random.default_rng(0).standard_normal((40, encoding.width), np.float32)
    assert (view.backward(upstream).T * encoding.one_hot(cells)).sum() == pytest.approx(
        (view.features(cells) * upstream).sum(), rel=1e-4
    )
    frequencies = encoding.one_hot(cells).mean(axis=0, keepdims=True)
    np.testing.assert_allclose(view.means(frequencies)[0], view.features(cells).mean(axis=0), atol=1e-5)


def frequencies(records):
    encoding = Encoding(SCHEMA)
    cells = encoding.one_hot(encoding.cells(records.values))
    return np.array([cells[records.labels == label].mean(axis=0) for label in (0, 1)])


@pytest.mark.parametrize("stored_without_moments", [False, True])
def test_tiny_batches_leave_each_classs_cells_as_frequent_as_in_the_records(stored_without_moments):
    wards, records = Wards("gan", "a"), visits(200, 5)
    for start in range(0, 200, 10):
        wards["a"].learn(records[start : start + 10])
        if start == 100 and stored_without_moments:
            state = unpack(pack(wards["a"].state()), trusted=True)
            del state["local"]["moments"]
            wards["a"].restore(state, SCHEMA)
    rows = wards["a"].sample("a", 10_000, np.random.default_rng(0))
    np.testing.assert_allclose(frequencies(rows), frequencies(records), atol=0.04)


def test_past_records_count_as_missing_in_a_new_column():
    wards = Wards("gan", "a")
    wards["a"].learn(visits(150, 0))
    wards.schema, new = GROWN, visits(50, 1)
    wards.restart("a")
    values = translate(new.values, SCHEMA, GROWN)
    values[:, 0] = 1
    wards["a"].learn(Records(values, new.labels))
    fever = wards["a"].sample("a", 4000, np.random.default_rng(0)).values[:, 0]
    assert np.isnan(fever).mean() == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize("schema", [SCHEMA, GROWN])
def test_a_peers_rows_resemble_its_records_under_any_revision(release, schema):
    member = Wards("gan", "ab", schema)["a"]
    member.receive(Message("b", "release", release))
    rows = member.sample("b", 2000, np.random.default_rng(0))
    ages = rows.values[:, list(schema.columns).index("age")]
    assert rows.labels.mean() == pytest.approx(0.6, abs=0.06)
    assert ((ages >= 40) == rows.labels).mean() > 0.85
    assert schema is SCHEMA or np.isnan(rows.values[:, 0]).mean() > 0.98
    with pytest.raises(InputError, match="no generator of 'a'"):
        member.sample("a", 1, np.random.default_rng(0))


@pytest.mark.parametrize("replay", [True, False])
def test_only_with_replay_does_the_generator_remember(replay):
    member = Wards("gan", "a", replay=replay, effort=2)["a"]
    for seed, ages in enumerate([(0, 60), (0, 60), (60, 100), (60, 100)]):
        member.learn(visits(300, seed, ages=ages))
    young = (member.sample("a", 2000, np.random.default_rng(0)).values[:, 0] < 60).mean()
    assert young == pytest.approx(0.5 if replay else 0, abs=0.12)


@pytest.mark.parametrize("settings", [{"peers": False}, {"synthetic_share": 0}])
def test_without_peers_or_synthetic_rows_the_mesh_is_alone(release, settings):
    member = Wards("gan", "ab", **settings)["a"]
    member.learn(visits(30, 1))
    member.receive(Message("b", "release", release))
    member.settle()
    assert member.model().mesh is member.model().alone


def test_a_removed_peer_is_forgotten(release):
    member, old = Wards("gan", "ab")["a"], visits(100, 2, ages=(60, 100))
    member.learn(visits(100, 1, ages=(0, 30)))
    member.receive(Message("b", "release", release))
    member.settle()
    assert accuracy(member.model().mesh, old) > 0.9
    member.change_members(("a",))
    member.settle()
    assert accuracy(member.model().mesh, old) < 0.1
    assert not member.peer_weights()


def test_a_malformed_release_is_rejected_and_changes_nothing(release):
    member = Wards("gan", "ab")["a"]
    before, weights = pack(member.state()), release["weights"]
    faults = {
        "weights": [None, weights[1:], weights * np.nan, weights * 1e9, "x"],
        "counts": [None, [0, 0], [1], [-1, 5], [1.5, 2], [1, 2**63], np.zeros((2, 2))],
        "cells": [None, [], release["cells"][1:], [[1, 2]], "x"],
        "extra": [1],
    }
    for body in [{}, *({**release, key: value} for key, values in faults.items() for value in values)]:
        with pytest.raises(Rejected):
            member.receive(Message("b", "release", body))
    assert pack(member.state()) == before
