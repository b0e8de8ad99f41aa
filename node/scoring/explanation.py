"""Which of a record's values most raised or lowered its risk, for any classifier.

Each value in turn gives way to the one that is typical at this hospital; the change in risk is its effect.
Effects describe the model, not causes, and need not add up where columns interact.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.classifier import Classifier, Probabilities
from wardmesh.models.dsn import DSN, forward, softmax
from wardmesh.models.encoding import Encoding, Floats
from wardmesh.node.scoring.drift import Profile
from wardmesh.streams.records import OTHER, Values
from wardmesh.streams.schema import Category, Column, Flag, Number

_CELLS_AT_ONCE = 1 << 18
_DSN_CELLS = 50
"""Altering one value's sums takes about as long as predicting from this many cells."""

_Altered = tuple[NDArray[np.intp], NDArray[np.intp], Probabilities]
"""The row and column of each altered value, and the answers: the records' own, then one for each of these."""


def typical_values(profile: Profile, encoding: Encoding) -> Values:
    """The middle of a number's median bin, or the commonest value; missing where most records lack it."""
    columns, counts = encoding.schema.columns, profile.by_column(profile.overall)
    cells = encoding.starts + [_typical_cell(column, counts[name]) for name, column in columns.items()]
    drawn = encoding.values(np.tile(cells, (201, 1)), np.random.default_rng(0))
    middles = np.sort(drawn, axis=0)[len(drawn) // 2]
    # Rounded, so that it can be shown as it is used. A category's code is no quantity.
    kept = zip(columns.values(), middles.tolist(), strict=True)
    return np.array([float(f"{each:.3g}") if isinstance(c, Number) else each for c, each in kept], np.float32)


def _typical_cell(column: Column, counts: Floats) -> int:
    given, missing = counts[:-1], len(counts) - 1
    if not counts.any():  # a node that has only heard from peers
        return missing // 2 if isinstance(column, Number) else 0 if isinstance(column, Flag) else missing
    if counts[missing] > given.sum():
        return missing
    if isinstance(column, Number):
        return int(np.searchsorted(np.cumsum(given), given.sum() / 2))
    return int(given.argmax())


def explain(
    classifier: Classifier, values: Values, typical: Values
) -> tuple[Probabilities, NDArray[np.intp], Floats]:
    """The probabilities, each record's explained class, and each value's effect on that class.

    The class is the last of two, else the likeliest.
    """
    parts = list(_in_parts(classifier, values, typical))
    probabilities, classes, effects = (np.concatenate(same) for same in zip(*parts, strict=True))
    return probabilities, classes, effects


def cells_to_explain(classifier: Classifier, columns: int) -> int:
    """The work of explaining one record, as the number of cells that could be predicted for it."""
    return columns * (_DSN_CELLS if isinstance(classifier, DSN) else columns)


def _in_parts(
    classifier: Classifier, values: Values, typical: Values
) -> Iterator[tuple[Probabilities, NDArray[np.intp], Floats]]:
    step = max(1, _CELLS_AT_ONCE // cells_to_explain(classifier, values.shape[1]))
    for start in range(0, len(values), step):
        part = values[start : start + step]
        if isinstance(classifier, DSN):
            rows, columns, answers = _alter_sums(classifier, part, typical)
        else:
            rows, columns, answers = _alter_records(classifier, part, typical)
        own, without = answers[: len(part)], answers[len(part) :]
        classes = own.argmax(axis=1) if own.shape[1] > 2 else np.ones(len(part), np.intp)
        effects = np.zeros_like(part)
        effects[rows, columns] = own[rows, classes[rows]] - without[np.arange(len(rows)), classes[rows]]
        yield own, classes, effects


def _alter_records(classifier: Classifier, values: Values, typical: Values) -> _Altered:
    # Most values are the typical one, as flags are, and those have no effect to work out.
    rows, columns = np.nonzero((values != typical) & ~(np.isnan(values) & np.isnan(typical)))
    altered = values[rows]
    altered[np.arange(len(rows)), columns] = typical[columns]
    return rows, columns, classifier.predict(np.concatenate([values, altered]))


def _alter_sums(network: DSN, values: Values, typical: Values) -> _Altered:
    """The same answers in linear time: a value changes only its own features' part of the first sums."""
    encoding, first = network.encoding, network.weights["input"]
    features = encoding.features(np.vstack([values, typical]))
    changes = features[-1] - features[:-1]
    rows, changed = np.nonzero(changes)
    columns = encoding.feature_columns[changed]
    starts = np.flatnonzero(np.diff(rows * values.shape[1] + columns, prepend=-1))
    sums = features[:-1] @ first
    altered, lengths = sums[rows[starts]], np.diff(starts, append=len(rows))
    for step in range(lengths.max(initial=0)):  # each value's first changed feature, its second, and so on
        longer = np.flatnonzero(lengths > step)
        at = starts[longer] + step
        altered[longer] += first[changed[at]] * changes[rows[at], changed[at], None]
    past_first = network.weights | {"input": np.eye(first.shape[1], dtype=np.float32)}
    scores = forward(past_first, np.vstack([sums, altered]).T)[0][-1]
    return rows[starts], columns[starts], softmax(scores.T)


def spell_value(column: Column, value: float) -> float | bool | str | None:
    """A cell of `Values` as JSON would give it."""
    if value != value:
        return None
    if isinstance(column, Category):
        return "other" if value == OTHER else column.values[int(value)]
    return float(f"{value:.7g}") if isinstance(column, Number) else bool(value)
