"""Split learning (Gupta and Raskar, 2018): a perceptron that is cut after its first layer.

    guest -> host:  a = relu(first(x))        host -> guest:  z = top(a)
    guest -> host:  dL/dz                     host -> guest:  dL/da

L is the mean cross-entropy. By the chain rule, each side gets the gradient of the uncut network.

Only the top is shared, so a member learns from its peers only as far as their first layers agree with its
own. All therefore start from one random projection, into a cut that is wide enough to keep the features, and
a member departs from it only as far as its own records warrant. With n records, its first layer w descends

    n / (n + _HALF_RATE_RECORDS) dL/dw  +  _PULL (w - start)
"""

import zlib
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from wardmesh.models.encoding import Encoding, Floats
from wardmesh.models.nn.mlp import MLP, Layers, Weights
from wardmesh.models.preprocessing.pipeline import Steps
from wardmesh.models.strategies.presets import Presets, PresetSettings
from wardmesh.streams.documents import Duration
from wardmesh.streams.schema import Category, Schema

_MOMENTUM = 0.8
_MAX_GRADIENT_NORM = 2.0
_MAX_CENTRED_NORM = 50.0  # the biases make up for the centring, which honest activations keep below this
_MIN_RATE_FACTOR = 0.1  # of the first rate, so that a node that runs for years still learns
_PENALTY = 10.0  # over the number of records, as for the pooled DSN
_MAX_PENALTY = 0.01  # more, in a small first window, silences hidden units for good
_ALONE_PENALTY, _MAX_ALONE_PENALTY = 30.0, 0.1  # with the mesh's, a few hundred records are overfitted
_PULL = 0.03  # the penalty on a first layer's squared distance from its start
_HALF_RATE_RECORDS = 20_000  # with fewer, large members' first layers leave the small ones' behind
_RAMP_SHARED, _RAMP_OWN = 0.6, 0.6  # a number's ramps share a direction, so that its trend survives the cut
_UNITS_A_COLUMN = 4  # at 2, a table of 120 flags lost 0.02 AUROC
_TOP_UNITS = 16

OFFSET = 10.0
"""The length of the first layer's biases: about twice a record's, so that ReLU seldom cuts anything."""
CUTS = (128, 256, 512)
"""The default widths. They are few, so that an edit of the schema seldom changes it."""

PRESETS: Presets = {"walia": {"rounds": 20, "preprocessing": ("impute", "winsorise", "scale")}}

_Width = Annotated[int, Field(ge=1, le=1024)]


class SplitSettings(PresetSettings):
    presets = PRESETS
    preset: Literal["walia"] | None = None
    hidden: tuple[_Width, ...] | None = Field(None, min_length=1, max_length=8)
    """By default the cut, which is the first, grows with the schema."""
    rounds: int | None = Field(None, ge=1, le=1000)
    """How many turns a closed window asks for. By default more, the greater its share of all records."""
    history: int = Field(2000, ge=0, le=5_000_000)
    """A window with fewer records is filled up to this many with the newest earlier ones."""
    steps: int = Field(8, ge=1, le=1000)
    """How many each member takes in a turn. Each costs four messages."""
    rate: float = Field(0.3, gt=0, le=10)
    decay: float = Field(0.99, gt=0, le=1)
    """What each turn multiplies the rate by."""
    penalty: float | None = Field(None, ge=0, le=1)
    """On the top's squared weights. By default it falls with the records of a turn."""
    preprocessing: Steps = ()
    deadline: Duration = Field(60.0, gt=0)

    def hidden_for(self, schema: Schema) -> tuple[int, ...]:
        return self.hidden or (_default_cut(schema), _TOP_UNITS)

    def rate_after(self, turns: int) -> float:
        return self.rate * max(self.decay**turns, _MIN_RATE_FACTOR)

    def penalty_for(self, records: float, *, alone: bool = False) -> float:
        scale, most = (_ALONE_PENALTY, _MAX_ALONE_PENALTY) if alone else (_PENALTY, _MAX_PENALTY)
        return min(most, scale / records) if self.penalty is None else self.penalty


def _default_cut(schema: Schema) -> int:
    values = (len(each.values) if isinstance(each, Category) else 0 for each in schema.columns.values())
    needed = sum(max(_UNITS_A_COLUMN, count) for count in values)
    return next((cut for cut in CUTS if cut >= needed), CUTS[-1])


def _projection(encoding: Encoding, cut: int, seed: int) -> Floats:
    """A first layer's start. Rows are seeded by name, so that revisions of a schema agree on a feature."""

    def direction(*names: str) -> Floats:
        rng = np.random.default_rng([seed, zlib.crc32("\0".join(names).encode())])
        return rng.standard_normal(cut).astype(np.float32)

    rows = [
        _RAMP_SHARED * direction(column) + _RAMP_OWN * direction(column, name)
        if is_ramp
        else direction(column, name)
        for (column, name), is_ramp in zip(encoding.feature_keys, encoding.ramps, strict=True)
    ]
    return np.vstack([*rows, np.full(cut, OFFSET)], dtype=np.float32) / np.float32(cut**0.5)


class Segment(NamedTuple):
    """Some layers' weights, with the momentum of their SGD."""

    weights: Weights
    velocity: Weights

    @classmethod
    def at(cls, weights: Weights) -> Self:
        return cls(weights, np.zeros_like(weights))

    def descend(self, direction: Weights, rate: float) -> Self:
        velocity: Weights = _MOMENTUM * self.velocity + direction
        return type(self)(self.weights - np.float32(rate) * velocity, velocity)


def _clipped(direction: Weights, most: float) -> Weights:
    """So that neither a setting nor a peer can make the weights overflow."""
    return direction / max(1.0, float(np.linalg.norm(direction.astype(np.float64))) / most)


class SplitNetwork:
    """The first layer's weights followed by the top's are those of the `whole` perceptron."""

    def __init__(self, encoding: Encoding, hidden: tuple[int, ...], seed: int = 0) -> None:
        self.whole = MLP.shape(encoding, hidden)
        self.first, self.top = Layers(*self.whole.sizes[:2]), Layers(*self.whole.sizes[1:])
        first, top = _projection(encoding, hidden[0], seed), self.top.initial(np.random.default_rng(seed))
        lowest = self.top.matrices(top)[0]
        lowest[-1] = -first[-1] @ lowest[:-1]
        self.initial: Weights = np.concatenate([first, top], axis=None)
        # A cut that is set narrower than the default loses features unless the first layer learns sooner.
        room = min(1.0, hidden[0] / _default_cut(encoding.schema))
        self._half_rate_records = _HALF_RATE_RECORDS * room**3

    def activations(self, first: Weights, features: Floats) -> Floats:
        return np.maximum(self.first.forward(first, features)[-1], 0)

    def logits(self, top: Weights, activations: Floats) -> Floats:
        return self.top.forward(top, activations)[-1]

    def top_gradients(self, top: Weights, activations: Floats, upstream: Floats) -> tuple[Weights, Floats]:
        """dL/dtop and dL/da, given `upstream` = dL/dz."""
        trace = self.top.forward(top, activations)
        return self.top.gradient(top, trace, upstream), self.top.input_gradient(top, trace, upstream)

    def first_gradient(self, first: Weights, features: Floats, upstream: Floats) -> Weights:
        """dL/dfirst, given `upstream` = dL/da."""
        trace = self.first.forward(first, features)
        return self.first.gradient(first, trace, upstream * (trace[-1] > 0))

    def first_direction(self, first: Weights, gradient: Weights, records: int) -> Weights:
        """What the first layer of a member with so many records descends along."""
        share = records / (records + self._half_rate_records)
        return _clipped(share * gradient + _PULL * (first - self.initial[: len(first)]), _MAX_GRADIENT_NORM)

    def top_direction(self, top: Weights, gradient: Weights, centre: Floats, penalty: float) -> Weights:
        """What the top descends along: the gradient as if `centre` were taken off the activations.

        Their mean is far longer than their differences, and would allow only a rate too low to learn those.
        """
        direction = gradient.copy()
        for matrix, weights in zip(*map(self.top.matrices, (direction, top)), strict=True):
            matrix[:-1] += penalty * weights[:-1]
        lowest = self.top.matrices(direction)[0]
        lowest[:-1] -= np.outer(centre, lowest[-1])
        direction[:] = _clipped(direction, _MAX_GRADIENT_NORM)
        lowest[-1] -= centre @ lowest[:-1]
        return _clipped(direction, _MAX_CENTRED_NORM)
