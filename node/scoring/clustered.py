"""Measures with 95% intervals that take a patient, not a visit, as the unit.

To first order, a measure's error is a sum of one term for each row. The terms of a patient's rows are added
first, since those are alike, and with T for each patient's total (Obuchowski 1997; Rao and Scott 1992)

    variance = sum of T²

Two measures on the same rows are compared by subtracting their terms, which pairs them. Where every patient
comes once, an AUROC's variance is DeLong's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wardmesh.models.classifier import Probabilities
from wardmesh.models.metrics import Risks, Truth, placements
from wardmesh.node.scoring.delong import FEWEST_EVENTS, Interval, evaluated_classes
from wardmesh.node.scoring.performance import wilson

Patients = NDArray[np.intp]
"""For each row, a number from 0 that only the same patient's rows share."""


@dataclass(frozen=True, eq=False)
class Measure:
    value: float
    terms: NDArray[np.float64]

    def __sub__(self, other: Self) -> Self:
        return type(self)(self.value - other.value, self.terms - other.terms)

    @classmethod
    def mean(cls, several: Sequence[Self]) -> Self:
        terms = np.mean([each.terms for each in several], axis=0)
        return cls(float(np.mean([each.value for each in several])), terms)

    def error(self, patients: Patients) -> float:
        return float(np.linalg.norm(np.bincount(patients, self.terms)))

    def interval(self, patients: Patients, least: float = 0.0) -> Interval:
        return Interval.around(self.value, self.error(patients), least)


def mean(values: NDArray[Any], among: Truth) -> Measure:
    """Over some of the rows, of which there is at least one."""
    count, value = int(among.sum()), float(values[among].mean(dtype=np.float64))
    return Measure(value, among * (values.astype(np.float64) - value) / np.sqrt(count * max(1, count - 1)))


def proportion(hits: Truth, among: Truth, patients: Patients) -> Interval | None:
    """Wilson's interval, for as many independent rows as these are worth."""
    if not (count := int(among.sum())):
        return None
    found = mean(hits, among)
    if 0 < found.value < 1:
        independent = found.value * (1 - found.value) / (count - 1)
        worth = count / max(1.0, found.error(patients) ** 2 / independent)
    else:
        worth = len(np.unique(patients[among]))
    return wilson(found.value * worth, worth)


def auroc(truth: Truth, risks: Risks) -> Measure:
    """Both outcomes must occur."""
    values = placements(truth, np.unique(risks, return_inverse=True)[1], np.ones(len(truth), np.int64))
    positives, negatives = mean(values, truth), mean(values, ~truth)
    return Measure(positives.value, positives.terms + negatives.terms)


def scored_classes(labels: NDArray[np.int64], classes: int, fewest: int = FEWEST_EVENTS) -> list[int]:
    """Those of `evaluated_classes` that at least `fewest` rows have, and as many lack."""
    counts = np.bincount(labels, minlength=classes)
    return [n for n in evaluated_classes(classes) if fewest <= counts[n] <= len(labels) - fewest]


def mean_auroc(labels: NDArray[np.int64], probabilities: Probabilities, classes: Sequence[int]) -> Measure:
    """Over these classes, each against the rest."""
    return Measure.mean([auroc(labels == n, probabilities[:, n]) for n in classes])


def ratio(observed: Interval, expected: float) -> Interval | None:
    """Observed over expected outcomes. The expected share is the models' own, and has no error."""
    if expected < 1e-9:
        return None
    return Interval(**{name: each / expected for name, each in observed})
