"""Decision trees as plain arrays, and predictions from them with numpy alone.

P(class | x) = sum over trees of (the tree's weight) * (the class's share in the leaf that x reaches)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.classifier import Classifier, Probabilities, State
from wardmesh.models.encoding import Floats, Indices
from wardmesh.models.preprocessing.variables import Variable, Variables
from wardmesh.streams.records import Values
from wardmesh.streams.schema import Schema

LEAF = -1
MAX_TREES = 1000
MAX_DEPTH = 64
ARRAYS = {
    "sizes": (np.int32, 1),
    "tests": (np.int32, 1),
    "thresholds": (np.float32, 1),
    "missing_right": (np.bool_, 1),
    "leaves": (np.float32, 2),
}
"""The type and dimensions of each array of a `Grove`, by its key in states and messages."""
_CELLS_AT_ONCE = 1 << 18
_WALKS_AT_ONCE = 12_000  # each temporary array then stays small enough for the allocator to reuse
_LEVELS_AT_ONCE = 4


@dataclass(frozen=True, eq=False)
class Grove:
    """Trees end to end, in breadth-first order. A tree's k-th split leads to its nodes 2k+1 and 2k+2."""

    variables: Sequence[Variable]
    sizes: NDArray[np.int32]
    """How many nodes each tree has."""
    tests: NDArray[np.int32]
    """For each node, the place of the variable that it splits on, or `LEAF`."""
    thresholds: Floats
    """For each split. A value above it goes right."""
    missing_right: NDArray[np.bool_]
    leaves: Floats
    """For each leaf, the classes' shares."""

    @classmethod
    def undecided(cls, classes: int) -> Self:
        """One leaf that favours no class."""
        size, leaf = np.array([[1], [LEAF]], np.int32)
        shares = np.full((1, classes), 1 / classes, np.float32)
        return cls([], size, leaf, np.empty(0, np.float32), np.empty(0, np.bool_), shares)

    @classmethod
    def join(cls, several: Sequence[Self]) -> Self:
        variables = list(dict.fromkeys(key for grove in several for key in grove.variables))
        places = {key: place for place, key in enumerate(variables)}
        renumbered = [
            replace(each, tests=np.array([*map(places.get, each.variables), LEAF], np.int32)[each.tests])
            for each in several
        ]
        return cls(variables, **{n: np.concatenate([getattr(g, n) for g in renumbered]) for n in ARRAYS})

    def first(self, trees: int) -> Self:
        """Its first trees, naming only the variables that they test."""
        sizes = self.sizes[:trees]
        tests, splits = self.tests[: sizes.sum()], (sizes // 2).sum()
        used = np.unique(tests[tests != LEAF])
        return type(self)(
            [self.variables[place] for place in used],
            sizes,
            np.where(tests == LEAF, LEAF, np.searchsorted(used, tests)).astype(np.int32),
            self.thresholds[:splits],
            self.missing_right[:splits],
            self.leaves[: splits + len(sizes)],
        )

    @property
    def roots(self) -> Indices:
        return np.cumsum(self.sizes, dtype=np.intp) - self.sizes

    @property
    def children(self) -> Indices:
        """Each split's left child; the right one follows it. For a leaf, the leaf itself."""
        splits = self.tests != LEAF
        # A tree has one more node than twice its splits, so each earlier tree shifts the count by one.
        lefts = 2 * np.cumsum(splits) - 1 + np.repeat(np.arange(len(self.sizes)), self.sizes)
        return np.where(splits, lefts, np.arange(len(splits)))

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in ARRAYS)

    def state(self) -> State:
        return {"variables": [list(key) for key in self.variables], **{n: getattr(self, n) for n in ARRAYS}}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls([tuple(key) for key in state["variables"]], **{name: state[name] for name in ARRAYS})


class _Walker:
    """Takes many rows down many trees, a level at a time."""

    def __init__(self, grove: Grove) -> None:
        self._splits = splits = grove.tests != LEAF
        self._children, self.roots = grove.children, grove.roots
        self._thresholds = np.full(len(splits), np.inf, np.float32)
        self._thresholds[splits] = grove.thresholds
        # `lay_out` gives each variable twice: with missing values as -inf, and as +inf.
        self._tests = np.zeros(len(splits), np.intp)
        self._tests[splits] = 2 * grove.tests[splits] + grove.missing_right
        self._leaves = np.cumsum(~splits) - 1

    @staticmethod
    def lay_out(matrix: Floats) -> Floats:
        cells = np.empty((*matrix.shape, 2), np.float32)
        np.fmax(matrix, -np.inf, out=cells[..., 0])
        np.fmin(matrix, np.inf, out=cells[..., 1])
        return cells

    def leaves(self, cells: Floats, roots: Indices) -> Indices:
        """The leaf of each row, for each of some trees."""
        rows = len(cells)
        ends = np.repeat(roots, rows)
        starts = np.tile(np.arange(rows) * cells[0].size, len(roots))
        walking = np.flatnonzero(self._splits[ends])
        while len(walking):
            nodes, offsets = ends[walking], starts[walking]
            for _ in range(_LEVELS_AT_ONCE):
                right = cells.take(offsets + self._tests.take(nodes)) > self._thresholds.take(nodes)
                nodes = self._children.take(nodes) + right
            ends[walking] = nodes
            walking = walking[self._splits.take(nodes)]
        return np.asarray(self._leaves.take(ends).reshape(len(roots), rows))


class Trees(Classifier):
    """The weighted mean of some trees' predictions."""

    kind = "trees"

    def __init__(self, schema: Schema, grove: Grove, weights: Floats) -> None:
        self.grove, self.weights = grove, weights
        self.variables = Variables(schema, grove.variables)

    @classmethod
    def of(cls, schema: Schema, groves: Sequence[Grove], weights: Sequence[float]) -> Self:
        """The trees of a grove share its weight equally."""
        counts = np.array([len(grove.sizes) for grove in groves])
        each = np.repeat(np.array(weights) / sum(weights) / counts, counts)
        return cls(schema, Grove.join(groves), each.astype(np.float32))

    @cached_property
    def _walker(self) -> _Walker:
        return _Walker(self.grove)

    def predict(self, values: Values) -> Probabilities:
        walker, result = self._walker, np.zeros((len(values), self.grove.leaves.shape[1]), np.float32)
        rows = max(16, _CELLS_AT_ONCE // (2 * len(self.grove.variables) + 32))
        for start in range(0, len(values), rows):
            cells = walker.lay_out(self.variables.matrix(values[start : start + rows]))
            together = max(1, _WALKS_AT_ONCE // len(cells))
            for first in range(0, len(self.weights), together):
                trees = slice(first, first + together)
                shares = self.grove.leaves.take(walker.leaves(cells, walker.roots[trees]), axis=0)
                result[start : start + rows] += np.tensordot(self.weights[trees], shares, 1)
        normalised: Probabilities = result / result.sum(axis=1, keepdims=True)
        return normalised

    def state(self) -> State:
        return {"grove": self.grove.state(), "weights": self.weights}

    @classmethod
    def from_state(cls, schema: Schema, state: State) -> Self:
        return cls(schema, Grove.from_state(state["grove"]), state["weights"])
