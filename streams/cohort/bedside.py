"""What the cohort's EDs chart during a stay: repeated signs, drugs given and drugs taken at home."""

import numpy as np
import pandas as pd

from wardmesh.streams.cohort.charts import Charts, positions, text
from wardmesh.streams.cohort.model import Indices, Numbers

_DRUGS = 3_000
# The usual value of each sign, and how much it wanders between two readings.
_RESTING = {
    "temperature": (98.1, 0.5),
    "heartrate": (76, 8),
    "resprate": (17, 1.5),
    "o2sat": (98, 1),
    "sbp": (126, 12),
    "dbp": (73, 9),
}


def bedside_tables(charts: Charts) -> dict[str, pd.DataFrame]:
    return {"vitalsign": _signs(charts), "pyxis": _dispensed(charts), "medrecon": _home_drugs(charts)}


def _events(charts: Charts, rate: Numbers) -> tuple[Indices, Indices, pd.DataFrame]:
    """Some events in each visit: the visit, the event's number in it from 1, and its keys and time."""
    visits = charts.visits
    counts = charts.rng.poisson(rate)
    visit, number = np.repeat(np.arange(len(counts)), counts), 1 + positions(counts)
    elapsed = (visits.departure - visits.arrival)[visit] * number // (counts[visit] + 1) // 60 * 60
    time = charts.clock(visits.patient[visit], visits.arrival[visit] + elapsed)
    return visit, number, pd.DataFrame({**charts.stay_keys(visit), "charttime": time})


def _signs(charts: Charts) -> pd.DataFrame:
    rng, visits = charts.rng, charts.visits
    visit, number, table = _events(charts, 1.4 + (visits.departure - visits.arrival) / 10_400)
    for name, (usual, wander) in _RESTING.items():
        # Signs settle after triage.
        values = usual + np.nan_to_num(visits.vitals[name] - usual)[visit] * (0.4 + 0.4 / number)
        values = (values + rng.normal(0, wander, len(visit))).round(1 if name == "temperature" else 0)
        values[rng.random(len(visit)) < (0.35 if name == "temperature" else 0.05)] = np.nan
        table[name] = np.minimum(values, 100) if name == "o2sat" else values
    table["rhythm"] = text(["Sinus Rhythm"], np.where(rng.random(len(visit)) < 0.04, 0, -1))
    table["pain"] = text([str(score) for score in range(11)], np.nan_to_num(visits.pain[visit] // 2, nan=-1))
    return table


def _dispensed(charts: Charts) -> pd.DataFrame:
    visit, number, table = _events(charts, 3.45 * np.exp(0.4 * charts.visits.severity))
    drug = (_DRUGS * charts.rng.random(len(visit)) ** 5).astype(np.int64)
    coded = np.where(drug % 40 == 39, -1, drug)
    return table.assign(
        med_rn=number, name=_named("Drug {} 10mg TAB", drug), gsn_rn=1, gsn=_named("{:06}", coded)
    )


def _home_drugs(charts: Charts) -> pd.DataFrame:
    patient = charts.visits.patient
    visit, number, table = _events(charts, 2 + 1.6 * charts.patients.conditions.sum(axis=1)[patient])
    drug = (patient[visit] * 31 + number * 97) % _DRUGS
    return table.assign(
        name=_named("home drug {} [Brand]", drug),
        gsn=_named("{:06}", drug),
        ndc=10_000_000_000 + 7_919 * drug,
        etc_rn=1,
        etccode=_named("{:08}", drug // 5),
        etcdescription=_named("Made-up Therapeutic Class - Group {}", drug // 5),
    )


def _named(pattern: str, drug: Indices) -> "pd.Categorical[str]":
    return text([pattern.format(number + 1) for number in range(_DRUGS)], drug)
