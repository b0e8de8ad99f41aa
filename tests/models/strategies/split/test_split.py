import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.models.autograd import forward
from tests.models.restarts import assert_restarts_change_nothing
from tests.models.wards import GROWN, SCHEMA, THREE_CLASSES, Wards, accuracy, visits
from wardmesh.models.encoding import Encoding, places
from wardmesh.models.nn.mlp import logit_gradient
from wardmesh.models.strategies.split.network import SplitNetwork
from wardmesh.models.strategy import Message, Rejected
from wardmesh.protocol.messages.codec import pack, unpack
from wardmesh.streams.records import Records, translate
from wardmesh.streams.schema import Schema

TEST = visits(300, 99)


class Splits(Wards):
    def __init__(self, names="abc", **settings):
        super().__init__("split", names, **settings)

    def expire(self, names):
        """A host's deadline is the shorter."""
        hosts = [name for name in names if self[name].state()["standing"]["host"]]
        for name in hosts or names:
            self.apply(name, self[name].timer("host" if hosts else "guest"))

    def window(self, index, rows=100):
        self.close(
            index, {name: visits(rows, [index, ord(name)]) for name in self.roster if name not in self.dead}
        )

    def hosts(self):
        return "".join(name for name, send in self.sent if send.kind == "top")

    def top(self, name):
        return self[name].state()["standing"]["top"]


def unsplit_gradient(layers, weights, features, labels):
    flat = torch.tensor(weights, requires_grad=True)
    cross_entropy(forward(layers, flat, torch.tensor(features)), torch.tensor(labels)).backward()
    return flat.grad.numpy()


@pytest.mark.parametrize("hidden", [(8,), (32, 16), (8, 8, 8)])
def test_gradients_equal_the_unsplit_networks(hidden):
    encoding, records = Encoding(THREE_CLASSES), visits(50, 0, classes=3)
    network, features = SplitNetwork(encoding, hidden), encoding.features(records.values)
    weights = np.random.default_rng(0).normal(0, 0.4, network.whole.size).astype(np.float32)
    first, top = np.split(weights, [network.first.size])
    activations = network.activations(first, features)
    upper, returned = network.top_gradients(
        top, activations, logit_gradient(network.logits(top, activations), records.labels)
    )
    found = np.concatenate([network.first_gradient(first, features, returned), upper])
    np.testing.assert_allclose(
        found, unsplit_gradient(network.whole, weights, features, records.labels), atol=1e-5
    )


def test_a_step_across_the_network_is_the_unsplit_networks_step():
    wards, records = Splits("ab", rounds=1, steps=1, penalty=0, rate=0.1), visits(20, 0)
    network, features = SplitNetwork(Encoding(SCHEMA), (128, 16)), Encoding(SCHEMA).features(records.values)
    start = np.concatenate([wards["b"].state()["first"]["part"][0], wards.top("b")["tensor"]])
    wards.close(1, {"a": Records.empty(SCHEMA), "b": records})
    wards.finish()
    gradient = unsplit_gradient(network.whole, start, features, records.labels)
    (first, top), (lower, upper) = (np.split(each, [network.first.size]) for each in (start, gradient))
    centre = network.activations(first, features).mean(axis=0)
    step = [network.first_direction(first, lower, 20), network.top_direction(top, upper, centre, 0)]
    assert wards.hosts() == "a"
    np.testing.assert_allclose(wards["b"].model().mesh.weights, start - 0.1 * np.concatenate(step), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_all_learn_in_any_order_of_messages_as_the_host_rotates(seed):
    wards = Splits(schema=THREE_CLASSES, order=np.random.default_rng(seed))
    wards.close(1, {name: visits(200, ord(name), classes=3) for name in "abc"})
    assert wards.finish() == 0
    assert wards.hosts() == "abcabcabca"
    assert len({pack(wards.top(name)) for name in "abc"}) == 1
    assert min(accuracy(wards[name].model().mesh, visits(300, 9, classes=3)) for name in "abc") > 0.85


def test_only_the_cut_is_sent_and_labels_do_not_shape_the_activations():
    records, sent = visits(20, 0), []
    for labels in (records.labels, 1 - records.labels):
        wards = Splits("ab", rounds=1, steps=1)
        wards.close(1, {"a": Records.empty(SCHEMA), "b": Records(records.values, labels)})
        wards.finish()
        sent.append([(send.kind, send.to, send.body) for name, send in wards.sent if name == "b"])
    assert [(kind, to, body["tensor"].shape) for kind, to, body in sent[0]] == [
        ("activations", "a", (20, 128)),
        ("slope", "a", (20, 2)),
    ]
    assert pack(sent[0][0]) == pack(sent[1][0])


@pytest.mark.parametrize("victim", "ab")
@pytest.mark.parametrize("after", [0, 1, 7, 30, 63])
def test_a_death_at_any_point_is_survived_and_the_member_comes_back(victim, after):
    wards = Splits(rounds=6)
    wards.window(1)
    wards.deliver(after)
    wards.dead = {victim}
    assert 1 <= wards.finish() <= 3
    for name in set("abc") - {victim}:
        assert wards.top(name)["turn"] >= 6
        assert accuracy(wards[name].model().mesh, TEST) > 0.85
    wards.dead = set()
    wards.restart(victim)
    wards.finish()
    wards.window(2)
    assert wards.finish() == 0
    assert {tuple(wards.top(name)["guests"]) for name in "abc"} == {("a", "b", "c")}
    assert accuracy(wards[victim].model().mesh, TEST) > 0.85


def test_a_removed_host_is_replaced_at_once():
    wards = Splits(rounds=2)
    wards.window(1)
    wards.deliver(5)
    wards.change("bc")
    assert (wards.finish(), wards.hosts()) == (0, "bc")


def test_a_restart_after_every_message_changes_nothing():
    assert_restarts_change_nothing(lambda: Splits(rounds=2, steps=2, preprocessing=["scale"]), Splits.window)


def test_a_column_may_come_during_a_turn():
    wards = Splits()
    wards.window(1)
    wards.deliver(9)
    wards.schema = GROWN
    wards.restart("b")
    assert wards.finish() == 0
    assert (
        accuracy(wards["b"].model().mesh, Records(translate(TEST.values, SCHEMA, GROWN), TEST.labels)) > 0.9
    )


def test_tiny_tables_and_none():
    wards = Splits(history=0)
    wards.close(1, {"a": Records.empty(SCHEMA), "b": visits(1, 0), "c": visits(3, 0)})
    assert wards.finish() == 0
    assert wards["a"].model() is None
    assert np.isfinite(wards["b"].model().mesh.predict(TEST.values)).all()
    assert not len(wards["c"].state()["records"]["records"][1])


def test_malformed_messages_leave_no_trace():
    wards = Splits("ab", rounds=1, steps=1)
    wards.window(1)
    for kind in wards.kind.kinds:
        sender, receiver = "ba" if kind in ("activations", "slope") else "ab"
        body, before = wards.bodies(kind)[0], pack(wards[receiver].state())
        tensors = [
            None,
            body["tensor"][..., 1:],
            body["tensor"] + np.nan,
            body["tensor"] + 1e9,
            np.array(1.0),
        ]
        tensors += [np.zeros((5000, 128))] if kind == "activations" else [body["tensor"][1:]]
        for wrong in [{}, body | {"turn": -1}, body | {"step": 1}, *(body | {"tensor": t} for t in tensors)]:
            with pytest.raises(Rejected):
                wards[receiver].receive(Message(sender, kind, wrong))
        assert pack(wards[receiver].state()) == before
        wards.deliver(1)


def test_no_gradient_moves_the_weights_far():
    network = SplitNetwork(Encoding(SCHEMA), (8,))
    first, top = np.split(network.initial, [network.first.size])
    assert np.linalg.norm(network.first_direction(first, first + 1e30, 100)) < 2.01
    assert np.linalg.norm(network.top_direction(top, top + 1e20, np.full(8, 1e4, np.float32), 0)) < 50.01


def test_members_with_different_revisions_start_alike_on_the_features_that_both_have():
    before, grown = Encoding(SCHEMA), Encoding(GROWN)
    old, new = (SplitNetwork(each, (128, 16), seed=3) for each in (before, grown))
    shared = np.append(places(before.feature_keys, grown.feature_keys), -1)
    np.testing.assert_array_equal(
        old.whole.matrices(old.initial)[0], new.whole.matrices(new.initial)[0][shared]
    )


@pytest.mark.parametrize("delivered", [9, 10**6])
def test_a_consortium_with_the_earlier_narrow_cut_is_widened_and_goes_on(delivered):
    wards = Splits(hidden=[32, 16])
    wards.window(1)
    wards.finish()
    wards.window(2)
    wards.deliver(delivered)
    wards.settings, wards.due = {}, {}
    for name in "abc":
        wards[name].settle()
        before = wards[name].model()
        wards.members[name], state = wards.make(name), unpack(pack(wards[name].state()), trusted=True)
        wards[name].restore(state, SCHEMA)
        assert wards[name].model().mesh.layers.sizes[1] == 128
        np.testing.assert_allclose(
            wards[name].model().alone.predict(TEST.values), before.alone.predict(TEST.values), atol=1e-5
        )
    wards.change("abc")
    assert wards.finish() == 0
    for index in range(3, 8):
        wards.window(index)
        wards.finish()
        assert min(accuracy(wards[name].model().mesh, TEST) for name in "abc") > 0.9


def test_an_edit_that_changes_the_default_cut_resizes_the_network_and_it_goes_on():
    wards, document = Splits("ab"), SCHEMA.model_dump()
    added = {f"flag{number}": {"type": "flag"} for number in range(40)}
    wide = Schema.model_validate(document | {"columns": document["columns"] | added})
    wards.window(1)
    wards.finish()
    for index, (schema, cut) in enumerate([(wide, 256), (SCHEMA, 128)], 2):
        wards.schema, test = schema, Records(translate(TEST.values, SCHEMA, schema), TEST.labels)
        for name in "ab":
            wards.restart(name)
        assert wards["a"].model().mesh.layers.sizes[1] == cut
        assert accuracy(wards["a"].model().mesh, test) > 0.9
        new = visits(100, index)
        wards.close(index, dict.fromkeys("ab", Records(translate(new.values, SCHEMA, schema), new.labels)))
        assert wards.finish() == 0
        assert accuracy(wards["a"].model().mesh, test) > 0.9


def test_a_peer_weighs_as_much_as_its_share_of_the_turns_rows():
    wards = Splits(rounds=1)
    wards.close(1, {"a": visits(40, 0), "b": visits(120, 1), "c": visits(640, 2)})
    wards.finish()
    assert wards["a"].peer_weights() == pytest.approx({"b": 0.15, "c": 0.8})
    with pytest.raises(Rejected, match="for each guest"):
        wards["a"].receive(Message("b", "top", wards.top("a") | {"rows": (1, 2)}))


def test_a_member_whose_first_window_had_one_class_starts_again_when_another_comes():
    wards, fresh, first = Splits("ab"), Splits("ab"), visits(400, 1)
    wards.close(1, {"a": first[first.labels == 1], "b": first})
    wards.finish()
    wards.restart("a")
    for each in (wards, fresh):
        each.window(2)
        each.finish()
    assert wards["a"].state()["first"]["turns"] == fresh["a"].state()["first"]["turns"]
    assert accuracy(wards["a"].model().mesh, TEST) > 0.85
