"""A strategy that only writes down the `serial` of each record it is given, so tests can see what a node did.

It claims the guarantee, which makes the node apply every rule of the ledger to it. It needs no torch.
"""

import numpy as np

from wardmesh.models.classifier import Classifier, Model
from wardmesh.models.strategy import RELEASE, RELEASED, Rejected, Send, Strategy


class Prevalence(Classifier):
    kind = "prevalence"

    def __init__(self, share):
        self.share = share

    def predict(self, values):
        return np.tile(np.float32([1 - self.share, self.share]), (len(values), 1))

    def state(self):
        return {"share": self.share}

    @classmethod
    def from_state(cls, schema, state):
        return cls(state["share"])


class Tally(Strategy):
    name = "tally"
    private = True
    discloses = "Every record's serial number."
    keeps = "For ever."

    def __init__(self, context):
        super().__init__(context)
        self.learned, self.windows, self.peers, self._model = [], [], {}, None

    def _pairs(self, records):
        serials = records.values[:, list(self.context.schema.columns).index("serial")]
        return np.column_stack([serials, records.labels]).astype(int).tolist()

    def learn(self, batch):
        self.learned += self._pairs(batch)
        return ()

    def close_window(self, window):
        self.windows.append([pair for chunk in window.records for pair in self._pairs(chunk)])
        return [Send(RELEASE, {"serials": np.int64([s for each in self.windows for s, _ in each])})]

    def receive(self, message):
        if not isinstance(message.body.get("serials"), np.ndarray):
            raise Rejected("no serials")
        self.peers[message.sender] = message.body["serials"].tolist()
        assert "explode" not in message.body
        return ()

    def change_members(self, members):
        self.peers = {name: serials for name, serials in self.peers.items() if name in members}
        return ()

    def settle(self):
        if self.learned:
            alone = Prevalence(float(np.mean([label for _, label in self.learned])))
            self._model = Model(alone, alone)

    def model(self):
        return self._model

    def state(self):
        return {"local": {"learned": self.learned}, RELEASED: {"windows": self.windows}, "peers": self.peers}

    def restore(self, state, schema):
        self.learned, self.peers = state["local"]["learned"], state["peers"]
        self.windows = state[RELEASED]["windows"]
