"""A strategy that takes no time, for testing what drives strategies: naive Bayes from shared counts."""

import numpy as np

from wardmesh.models import registry
from wardmesh.models.classifier import Classifier, Model
from wardmesh.models.dsn import softmax
from wardmesh.models.encoding import Encoding
from wardmesh.models.strategy import RELEASE, Send, Strategy
from wardmesh.models.tensors import checked


class Bayes(Classifier):
    kind = "bayes"

    def __init__(self, encoding, counts):
        self.encoding, self.counts = encoding, counts

    def predict(self, values):
        records = self.counts[-1] + 2
        rates = (self.counts[:-1] + 1) / records
        features = self.encoding.features(values)
        return softmax(features @ np.log(rates) + (1 - features) @ np.log1p(-rates) + np.log(records))

    def state(self):
        return {"counts": self.counts}

    @classmethod
    def from_state(cls, schema, state):
        return cls(Encoding(schema), state["counts"])


class Tally(Strategy):
    name = "tally"
    private = True  # Only so that a driver applies its ledger.
    discloses = "Counts."
    keeps = "Nothing."

    def __init__(self, context):
        super().__init__(context)
        self.encoding = Encoding(context.schema)
        self.counts = np.zeros((self.encoding.width + 1, len(context.schema.classes)), np.float32)
        self.peers, self.batches, self.windows, self.heard = {}, [], [], []

    def learn(self, batch):
        self.batches.append(batch)
        features = np.column_stack([self.encoding.features(batch.values).clip(0, 1), np.ones(len(batch))])
        fresh = features.T @ np.eye(self.counts.shape[1])[batch.labels]
        self.counts = (self.counts * self.context.settings.get("replay", True) + fresh).astype(np.float32)
        return ()

    def close_window(self, window):
        self.windows.append(window)
        return [Send(RELEASE, {"window": window.index, "tensors": {"counts": self.counts}})]

    def receive(self, message):
        self.peers[message.sender] = checked(message.body["tensors"], {"counts": self.counts.shape})["counts"]
        self.heard.append((message.sender, message.body["window"]))
        return ()

    def change_members(self, members):
        self.peers = {name: counts for name, counts in self.peers.items() if name in members}
        return ()

    def model(self):
        heard = sum(self.peers.values()) * self.context.settings.get("peers", True)
        return Model(Bayes(self.encoding, self.counts + heard), Bayes(self.encoding, self.counts))

    def state(self):
        return {"own": {"counts": self.counts}, "peers": self.peers}

    def restore(self, state, schema):
        self.counts, self.peers = state["own"]["counts"], state["peers"]


class OpenTally(Tally):
    name = "counts"
    private = False


def stand_ins():
    """The registry, with every strategy replaced."""
    return {
        name: f"{__name__}:{'Tally' if name == registry.DEFAULT_STRATEGY else 'OpenTally'}"
        for name in registry.STRATEGIES
    }


def stand_in():
    registry.STRATEGIES.update(stand_ins())


def install(entry_points, folder):
    """Leave in `folder` what pip would for a package with these entry points."""
    (about := folder / "plugin-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    groups = [
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in entry_points.items()
    ]
    (about / "entry_points.txt").write_text("".join(groups))
