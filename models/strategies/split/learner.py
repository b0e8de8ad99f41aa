"""What never leaves a member in split learning: its records, its first layer, and its alone model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from wardmesh.models.classifier import Classifier, State
from wardmesh.models.encoding import Floats, Indices, places
from wardmesh.models.nn.mlp import MLP, Layers, Weights, logit_gradient
from wardmesh.models.preprocessing.pipeline import Preprocessor
from wardmesh.models.strategies.kept import PendingRecords
from wardmesh.models.strategies.split.messages import MAX_ROWS
from wardmesh.models.strategies.split.network import Segment, SplitNetwork, SplitSettings
from wardmesh.models.strategy import Context
from wardmesh.streams.records import Records
from wardmesh.streams.schema import Schema

_MIN_ALONE_ROWS = 32  # with no peers, a step's own rows must give the activations' mean
_FIRST_TURNS = 10


class SplitLearner:
    def __init__(self, context: Context, settings: SplitSettings) -> None:
        self._context, self._settings = context, settings
        self._preprocessor = Preprocessor(context.schema, settings.preprocessing)
        self._encoding = self._preprocessor.encoding(context.schema)
        self._hidden = settings.hidden_for(context.schema)
        self.network = self.network_under(context.schema)
        self.initial = self.network.initial
        self.first = Segment.at(self.initial[: self.network.first.size])
        self.alone: Segment | None = None
        self._held = PendingRecords.empty(context.schema)
        self._seen = 0
        self._only_class: int | None = None
        """The class of all its records so far, if they have but one."""
        self.idle = True
        """Whether its latest window was empty."""
        self.turns = 0
        """How many turns it has learned in."""

    def network_under(self, schema: Schema) -> SplitNetwork:
        """With today's widths, for the features of any revision."""
        return SplitNetwork(self._preprocessor.encoding(schema), self._hidden, self._context.seed)

    def warm_start(self, batch: Records) -> None:
        """Train the alone model on a first batch, to be served until a window closes."""
        self._preprocessor.observe(batch)
        self.alone = self._train_alone(Segment.at(self.initial), batch, _FIRST_TURNS)

    def take(self, chunks: Iterable[Records]) -> None:
        self._held = self._held.enqueue(chunks)

    def begin(self) -> int:
        """Start on the queued records, train the alone model, and return how many turns to take."""
        fresh = self._held.queued
        self.idle = not len(fresh)
        if self.idle:
            return 1
        classes = np.unique(fresh.labels).tolist()
        if self._only_class is not None and classes != [self._only_class]:
            # Training on one class learns nothing and kills ReLU units, so start again.
            self.first, self.turns, self._seen = Segment.at(self.initial[: self.network.first.size]), 0, 0
            self._only_class = None
        elif not self._seen and len(classes) == 1:
            self._only_class = classes[0]
        self._seen += len(fresh)
        records = self._held.all()[-max(len(fresh), self._settings.history) :]
        self._held = PendingRecords(records, Records.empty(self._context.schema))
        self._preprocessor.observe(records)
        turns = self._settings.rounds or max(1, round(_FIRST_TURNS * len(fresh) / self._seen))
        start = self.alone if self.alone and self.turns else Segment.at(self.initial)
        self.alone = self._train_alone(start, records, turns)
        return turns

    def end(self) -> None:
        if (extra := len(self._held.current) - self._settings.history) > 0:
            self._held = replace(self._held, current=Records.concat([self._held.current[extra:]]))

    def rows(self, step: int) -> Indices:
        return self._rows(0 if self.idle else len(self._held.current), self.turns, step)

    def activations(self, step: int) -> Floats:
        features = self._features(self._held.current, self.rows(step))
        return self.network.activations(self.first.weights, features)

    def logit_gradient(self, step: int, logits: Floats) -> Floats:
        return logit_gradient(logits, self._held.current.labels[self.rows(step)])

    def descend(self, step: int, gradient: Floats) -> None:
        features, settings = self._features(self._held.current, self.rows(step)), self._settings
        gradient = self.network.first_gradient(self.first.weights, features, gradient)
        direction = self.network.first_direction(self.first.weights, gradient, self._seen)
        self.first = self.first.descend(direction, settings.rate_after(self.turns))

    def classifier(self, weights: Weights) -> Classifier:
        return self._preprocessor.serve(MLP(self._encoding, self._hidden, weights))

    def state(self) -> dict[str, State]:
        return {
            "records": self._held.state,
            "preprocessing": self._preprocessor.state(),
            "first": {
                "part": tuple(self.first),
                "turns": self.turns,
                "seen": self._seen,
                "idle": self.idle,
                "only_class": self._only_class,
            },
            "alone": {"part": self.alone and tuple(self.alone)},
        }

    def restore(self, state: Mapping[str, State], schema: Schema) -> None:
        self._held = PendingRecords.from_state(state["records"], schema, self._context.schema)
        self._preprocessor.restore(state["preprocessing"], schema)
        before = self._preprocessor.encoding(schema)
        whole = MLP.shape(before, self._hidden)
        first = Layers(*whole.sizes[:2])
        sources = places(self._encoding.feature_keys, before.feature_keys)
        self.first = Segment(*(first.carry_inputs(each, sources) for each in state["first"]["part"]))
        self.turns, self._seen, self.idle = (state["first"][key] for key in ("turns", "seen", "idle"))
        self._only_class = state["first"].get("only_class")
        alone = state["alone"]["part"]
        self.alone = alone and Segment(*(whole.carry_inputs(each, sources) for each in alone))

    def _train_alone(self, part: Segment, records: Records, turns: int) -> Segment:
        network, settings, seen = self.network, self._settings, max(self._seen, len(records))
        size, penalty = network.first.size, settings.penalty_for(len(records), alone=True)
        for turn in range(self.turns, self.turns + turns):
            for step in range(settings.steps):
                rows = self._rows(len(records), turn, step, _MIN_ALONE_ROWS)
                features, labels = self._features(records, rows), records.labels[rows]
                trace = network.whole.forward(part.weights, features)
                gradient = network.whole.gradient(part.weights, trace, logit_gradient(trace[-1], labels))
                first = network.first_direction(part.weights[:size], gradient[:size], seen)
                top = network.top_direction(part.weights[size:], gradient[size:], trace[1].mean(0), penalty)
                part = part.descend(np.concatenate([first, top]), settings.rate_after(turn))
        return part

    def _rows(self, records: int, turn: int, step: int, fewest: int = 1) -> Indices:
        """A turn passes over all the records once, so the host can weigh a member by a step's rows."""
        count = min(records, MAX_ROWS, max(fewest, -(-records // self._settings.steps)))
        return _order(self._context.seed, turn, records).take(np.arange(count) + step * count, mode="wrap")

    def _features(self, records: Records, rows: Indices) -> Floats:
        return self._encoding.features(self._preprocessor.apply(records).values[rows])


@lru_cache(maxsize=1)
def _order(seed: int, turn: int, records: int) -> Indices:
    """Cached, since every step of a turn asks for it several times."""
    return np.random.default_rng([seed, turn]).permutation(records)
