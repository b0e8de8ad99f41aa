"""A strategy that only writes down the `serial` of each record it is given, to show what a node did.

It claims the guarantee, which makes the node apply every rule of the ledger to it, and has none. So it is
known only to a process with `plugin/` on its path. It needs no torch.
"""

from collections.abc import Mapping
from typing import Self

import numpy as np

from wardmesh.models.classifier import Classifier, Model, Probabilities, State
from wardmesh.models.strategy import (
    RELEASE,
    RELEASED,
    Context,
    Effects,
    Message,
    Rejected,
    Send,
    Strategy,
    Window,
)
from wardmesh.streams.records import Records, Values
from wardmesh.streams.schema import Schema

Pairs = list[list[int]]
"""Each record's serial and label."""


class Prevalence(Classifier):
    kind = "prevalence"

    def __init__(self, share: float) -> None:
        self.share = share

    def predict(self, values: Values) -> Probabilities:
        return np.tile(np.array([1 - self.share, self.share], np.float32), (len(values), 1))

    def state(self) -> State:
        return {"share": self.share}

    @classmethod
    def from_state(cls, schema: Schema, state: State) -> Self:
        return cls(state["share"])


class Tally(Strategy):
    name = "tally"
    private = True
    discloses = "Every record's serial number."
    keeps = "For ever."

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.learned: Pairs = []
        self.windows: list[Pairs] = []
        self.peers: dict[str, list[int]] = {}
        self._model: Model | None = None

    def _pairs(self, records: Records) -> Pairs:
        serials = records.values[:, list(self.context.schema.columns).index("serial")]
        pairs: Pairs = np.column_stack([serials, records.labels]).astype(int).tolist()
        return pairs

    def learn(self, batch: Records) -> Effects:
        self.learned += self._pairs(batch)
        return ()

    def close_window(self, window: Window) -> Effects:
        self.windows.append([pair for chunk in window.records for pair in self._pairs(chunk)])
        serials = np.array([serial for each in self.windows for serial, _ in each], np.int64)
        return [Send(RELEASE, {"serials": serials})]

    def receive(self, message: Message) -> Effects:
        if not isinstance(message.body.get("serials"), np.ndarray):
            raise Rejected("no serials")
        self.peers[message.sender] = message.body["serials"].tolist()
        assert "explode" not in message.body  # stands in for a bug that a peer can trigger
        return ()

    def change_members(self, members: tuple[str, ...]) -> Effects:
        self.peers = {name: serials for name, serials in self.peers.items() if name in members}
        return ()

    def settle(self) -> None:
        if self.learned:
            alone = Prevalence(float(np.mean([label for _, label in self.learned])))
            self._model = Model(alone, alone)

    def model(self) -> Model | None:
        return self._model

    def state(self) -> dict[str, State]:
        return {"local": {"learned": self.learned}, RELEASED: {"windows": self.windows}, "peers": self.peers}

    def restore(self, state: Mapping[str, State], schema: Schema) -> None:
        self.learned, self.peers = state["local"]["learned"], dict(state["peers"])
        self.windows = state[RELEASED]["windows"]
