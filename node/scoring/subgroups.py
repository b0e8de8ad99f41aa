"""Mesh and alone in each subgroup of a file's patients, and where the mesh model falls short."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from wardmesh.models.classifier import Probabilities
from wardmesh.models.encoding import MISSING
from wardmesh.models.metrics import Truth
from wardmesh.node.scoring import clustered
from wardmesh.node.scoring.clustered import Patients
from wardmesh.node.scoring.delong import FEWEST_EVENTS, Comparison, Interval, evaluated_classes
from wardmesh.node.scoring.monitoring.monitor import MOST_GROUPS, band_names, grouped
from wardmesh.streams.parsing.cells import Blanks, parse_number, spelling
from wardmesh.streams.records import Values
from wardmesh.streams.schema import Schema, fold

Texts = NDArray[np.object_]
Shortfall = Literal["auroc", "brier", "sensitivity", "too low", "too high", "misses more"]
"""The first three are the mesh model against alone. The next two are its risks against the outcomes, and the
last is its sensitivity against that among all other patients."""

_OTHERS = "all others"


class ModelMeasures(BaseModel):
    predicted: float
    """The mean risk."""
    observed_over_expected: Interval | None
    sensitivity: Interval | None
    ppv: Interval | None
    """Each is None where no row is there to count: no outcome, or no alert."""


class ClassMeasures(BaseModel):
    """One class against the rest. An alert is the node's decision for that class."""

    name: str
    outcomes: int
    observed: Interval
    models: dict[str, ModelMeasures]
    auroc: Comparison | None = None
    brier_gain: Interval | None = None
    """How much lower the mesh model's Brier score is."""
    sensitivity_gain: Interval | None = None
    """These three need ten rows with the outcome and ten without, and so do the shortfalls."""
    shortfalls: list[Shortfall] = []


class Subgroup(BaseModel):
    name: str
    records: int
    classes: list[ClassMeasures]
    """The last of two classes, else all."""


class Breakdown(BaseModel):
    column: str
    title: str
    groups: list[Subgroup]


@dataclass(frozen=True, eq=False)
class Answers:
    """What the models say of the labelled rows, by "mesh" and "alone"."""

    schema: Schema
    labels: NDArray[np.int64]
    patients: Patients
    probabilities: Mapping[str, Probabilities]
    decisions: Mapping[str, NDArray[np.intp]]


@dataclass(frozen=True)
class Grouping:
    """By a column of the schema, read as the models read it, or else by any other column of the file."""

    schema: Schema
    column: str

    @classmethod
    def named(cls, schema: Schema, column: str) -> "Grouping":
        return cls(schema, next((name for name in schema.columns if fold(name) == fold(column)), column))

    @property
    def is_known(self) -> bool:
        return self.column in self.schema.columns

    def cells(self, values: Values, extra: Mapping[str, Texts]) -> NDArray[np.generic]:
        return (
            values[:, list(self.schema.columns).index(self.column)] if self.is_known else extra[self.column]
        )

    def groups(self, cells: NDArray[np.generic]) -> Iterator[tuple[str, Truth]]:
        """Those that have rows. Past `MOST_GROUPS`, the smallest are taken together."""
        if self.is_known:
            names, codes = grouped(self.schema, self.column, cells.astype(np.float32))
        else:
            names, codes = _by_text(self.schema, cells)
        sizes = np.bincount(codes, minlength=len(names))
        kept = np.flatnonzero(sizes)
        if len(kept) > MOST_GROUPS:
            kept = np.sort(np.argsort(-sizes, kind="stable")[: MOST_GROUPS - 1])
        for code in kept.tolist():
            yield names[code], codes == code
        if (rest := ~np.isin(codes, kept)).any():
            yield _OTHERS, rest


def _by_text(schema: Schema, cells: NDArray[np.generic]) -> tuple[list[str], NDArray[np.intp]]:
    """A group for each value, whatever its letter case, or quartiles where the values are many numbers."""
    texts, places = np.unique(cells, return_inverse=True)
    blanks, spelt = Blanks(schema.missing), [spelling(text) for text in texts.tolist()]
    blank = np.array([each in blanks for each in spelt], np.bool_)
    numbers = np.array([number_in(each, blanks, schema.decimal) for each in spelt])
    if np.isfinite(numbers[~blank]).all() and len(np.unique(numbers[~blank])) > MOST_GROUPS:
        rows = numbers[places]
        edges = np.unique(np.nanquantile(rows, [0.25, 0.5, 0.75], method="higher"))
        codes = np.where(np.isnan(rows), len(edges) + 1, np.searchsorted(edges, rows, "right"))
        return band_names(edges.tolist()), codes
    order = sorted(
        np.flatnonzero(~blank).tolist(), key=lambda n: (np.nan_to_num(numbers[n], nan=np.inf), spelt[n])
    )
    names: dict[str, str] = {}
    for place in order:
        names.setdefault(spelt[place], "".join(c if c.isprintable() else "?" for c in texts[place].strip()))
    known = {each: code for code, each in enumerate(names)}
    return [*names.values(), MISSING], np.array([known.get(each, len(known)) for each in spelt], np.intp)[
        places
    ]


def number_in(text: str, blanks: Blanks, decimal: str | None) -> float:
    return math.nan if text in blanks else parse_number(text, decimal or ("," if "," in text else "."))


def break_down(answers: Answers, grouping: Grouping, cells: NDArray[np.generic]) -> Breakdown:
    classes = evaluated_classes(len(answers.schema.classes))
    groups = [
        Subgroup(name=name, records=int(rows.sum()), classes=[_measures(answers, rows, n) for n in classes])
        for name, rows in grouping.groups(cells)
    ]
    return Breakdown(column=grouping.column, title=answers.schema.title_of(grouping.column), groups=groups)


def _measures(answers: Answers, rows: Truth, number: int) -> ClassMeasures:
    schema, patients, truth = answers.schema, answers.patients[rows], answers.labels[rows] == number
    risks = {name: each[rows, number] for name, each in answers.probabilities.items()}
    alerts = {name: each[rows] == number for name, each in answers.decisions.items()}
    everyone = np.ones(len(truth), np.bool_)
    observed = clustered.proportion(truth, everyone, patients)
    assert observed, "a group has rows"
    models = {
        name: ModelMeasures(
            predicted=(predicted := float(risks[name].mean(dtype=np.float64))),
            observed_over_expected=clustered.ratio(observed, predicted),
            sensitivity=clustered.proportion(alerts[name], truth, patients),
            ppv=clustered.proportion(truth, alerts[name], patients),
        )
        for name in risks
    }
    title = schema.value_title(schema.label, schema.classes[number])
    found = ClassMeasures(name=title, outcomes=int(truth.sum()), observed=observed, models=models)
    if not clustered.scored_classes(truth.astype(np.int64), 2):
        return found
    mesh, alone = (clustered.auroc(truth, risks[name]) for name in ("mesh", "alone"))
    found.auroc = Comparison.of(
        mesh.interval(patients), alone.interval(patients), (mesh - alone).interval(patients, -1.0)
    )
    lowered = (risks["alone"] - truth) ** 2 - (risks["mesh"] - truth) ** 2
    found.brier_gain = clustered.mean(lowered, everyone).interval(patients, -1.0)
    gained = alerts["mesh"].astype(np.int64) - alerts["alone"]
    found.sensitivity_gain = clustered.mean(gained, truth).interval(patients, -1.0)
    ratio = models["mesh"].observed_over_expected
    tests: dict[Shortfall, bool] = {
        "auroc": found.auroc.verdict == "worse",
        "brier": found.brier_gain.high < 0,
        "sensitivity": found.sensitivity_gain.high < 0,
        "too low": ratio is None or ratio.low > 1,
        "too high": ratio is not None and ratio.high < 1,
        "misses more": _misses_more(answers, rows, number),
    }
    found.shortfalls = [name for name, holds in tests.items() if holds]
    return found


def _misses_more(answers: Answers, rows: Truth, number: int) -> bool:
    truth, alerts = answers.labels == number, answers.decisions["mesh"] == number
    if (truth & ~rows).sum() < FEWEST_EVENTS:
        return False
    difference = clustered.mean(alerts, truth & rows) - clustered.mean(alerts, truth & ~rows)
    return difference.interval(answers.patients, -1.0).high < 0
