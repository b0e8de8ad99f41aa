"""The cohort's model: hospitals have patients, patients have visits, and a hidden severity drives each visit.

Triage sees that severity only through noise, so no classifier can be perfect.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from wardmesh.streams.cohort.catalogue import COMPLAINTS, CONDITIONS
from wardmesh.streams.mimic.calendar import ED_YEARS, new_year

Numbers = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

DAY = 86_400
_SIZES = (30, 20, 20, 15, 15)
_MOST_VISITS = 120


@dataclass(frozen=True)
class Patients:
    hospital: Indices
    age: Numbers
    male: Mask
    frailty: Numbers
    hardship: Numbers
    conditions: Mask
    """A column for each of the catalogue's."""
    visits: Indices


@dataclass(frozen=True)
class Visits:
    """In order of patient, then time. Times are real seconds from 1970."""

    patient: Indices
    complaint: Indices
    severity: Numbers
    vitals: dict[str, Numbers]
    pain: Numbers
    acuity: Numbers
    admitted: Mask
    intensive: Mask
    died: Mask
    arrival: Indices
    departure: Indices
    discharge: Indices


def chance(rng: Generator, log_odds: NDArray[Any]) -> Mask:
    return rng.logistic(size=log_odds.shape) < log_odds


def draw_patients(rng: Generator, visits: int, hospitals: int) -> Patients:
    """As many as make exactly `visits` visits."""
    sizes = np.resize(_SIZES, hospitals)
    hospital = rng.choice(hospitals, visits, p=sizes / sizes.sum())
    # The first patients go one to each hospital, with one visit each, so that even a tiny cohort fills all.
    hospital[:hospitals] = np.arange(hospitals)
    age = np.clip(18 + 78 * rng.beta(1.25, 1.75, visits) + 8 * _trait(rng, hospitals)[hospital], 18, 99)
    frailty = rng.normal(size=visits) + 0.3 * _trait(rng, hospitals)[hospital]
    hardship = rng.normal(size=visits) + 0.5 * _trait(rng, hospitals)[hospital]
    rate = np.exp(0.5 * frailty + 0.6 * hardship + rng.normal(-0.85, 1.0, visits))
    counts = np.minimum(1 + rng.poisson(rate), _MOST_VISITS)
    counts[:hospitals] = 1
    n = int(np.searchsorted(np.cumsum(counts), visits)) + 1
    counts[n - 1] -= counts[:n].sum() - visits

    share, ageing, disorder, _ = np.array(list(CONDITIONS.values())).T
    causes = (
        np.outer((age[:n] - 52) / 20, ageing) + np.outer(hardship[:n], disorder) + 0.8 * frailty[:n, None]
    )
    conditions = chance(rng, np.log(share / (1 - share)) + causes - 0.4)
    male = chance(rng, 0.25 * hardship[:n] - 0.25)
    return Patients(hospital[:n], age[:n], male, frailty[:n], hardship[:n], conditions, counts[:n])


def draw_visits(rng: Generator, patients: Patients) -> Visits:
    patient = np.repeat(np.arange(len(patients.visits)), patients.visits)
    n, hospital = len(patient), patients.hospital[patient]
    older, hardship = (patients.age[patient] - 52) / 20, patients.hardship[patient]

    def habit() -> Numbers:
        """Some way in which each visit's hospital differs, from -1 to 1."""
        return _trait(rng, int(hospital.max()) + 1)[hospital]

    share, seriousness, ageing, usual_pain, fever, breathless = np.array(list(COMPLAINTS.values())).T
    local = rng.normal(0, 0.35, (hospital.max() + 1, len(share)))[hospital]
    complaint = np.argmax(
        np.log(share) + np.outer(older, ageing) + local + rng.gumbel(size=local.shape), axis=1
    )
    burden = (patients.conditions @ [condition.burden for condition in CONDITIONS.values()])[patient]
    acute = rng.normal(size=n) + seriousness[complaint] + 0.2 * habit()
    severity = 0.8 * acute + 0.28 * older + 0.6 * np.sqrt(burden) + 0.08 * patients.male[patient] - 0.35

    vitals = _vitals(rng, acute, older, fever[complaint] * rng.exponential(size=n), breathless[complaint])
    vitals["temperature"] = (vitals["temperature"] + 0.2 * habit()).round(1)
    pain = np.clip(np.rint(usual_pain[complaint] + 0.4 * hardship + rng.normal(0, 3.6, n)), 0, 10)
    pain[chance(rng, 0.8 * severity + 1.2 * habit() - 3.2)] = np.nan
    judged = severity + rng.normal(0, 0.75, n) + 0.2 * habit()
    acuity = 5.0 - np.searchsorted([-3.6, -1.95, 0.36, 2.1], judged)
    # The sickest go straight to a bed, before anyone takes their signs.
    unmeasured = chance(rng, np.where(acuity == 1, -0.8, -4.6))
    for values in vitals.values():
        values[unmeasured | (rng.random(n) < 0.008)] = np.nan

    admitted = chance(rng, 1.75 * severity + 0.25 * older + 0.7 * (acuity <= 2) + 0.25 * habit() - 0.45)
    intensive = admitted & chance(rng, 1.35 * severity + 0.9 * (acuity == 1) - 3.75)
    last = np.diff(patient, append=-1) != 0
    died = admitted & last & chance(rng, 1.2 * severity + 0.4 * older - 5.0)

    in_ed = np.rint(rng.lognormal(np.log(300) + 0.3 * admitted - 0.4 * intensive, 0.55)).astype(np.int64) * 60
    on_ward = admitted * _ward_stay(rng, severity)
    returns_soon = ~admitted & chance(rng, 0.45 * hardship + 0.4 * severity - 2.2)
    arrival = _arrivals(rng, patients.visits, in_ed + on_ward, returns_soon)
    departure = arrival + in_ed
    return Visits(
        patient, complaint, severity, vitals, pain, acuity, admitted, intensive, died,
        arrival, departure, departure + on_ward,
    )  # fmt: skip


def _trait(rng: Generator, hospitals: int) -> Numbers:
    """Evenly spread, so that hospitals differ by as much under every seed."""
    return rng.permutation(np.linspace(-1, 1, hospitals)) if hospitals > 1 else np.zeros(1)


def _ward_stay(rng: Generator, severity: Numbers) -> Indices:
    minutes: Numbers = rng.lognormal(np.log(2.2 * 1440) + 0.3 * severity, 0.85)
    return minutes.round().astype(np.int64) * 60


def _vitals(
    rng: Generator, acute: Numbers, older: Numbers, fever: Numbers, breathless: Numbers
) -> dict[str, Numbers]:
    n = len(acute)
    # Signs stay near normal until a patient is quite ill.
    distress = np.logaddexp(0, 2 * (acute - 1)) / 2
    strain = (distress + breathless) * rng.exponential(size=n)
    pressure = rng.normal(size=n)
    signs = {
        "heartrate": np.clip(82 + 11 * distress + 5 * fever - 2 * older + rng.normal(0, 15.5, n), 28, 220),
        "resprate": np.clip(17 + 1.9 * strain + rng.normal(0, 1.6, n), 6, 60),
        "o2sat": np.clip(99.2 - 1.6 * strain - 0.5 * older + rng.normal(0, 1.5, n), 55, 100),
        "sbp": np.clip(137 + 6 * older - 12 * distress + 20 * pressure, 50, 260),
        "dbp": np.clip(79 - 1.5 * older - 7 * distress + 8 * pressure + rng.normal(0, 11, n), 25, 160),
    }
    signs["dbp"] = np.minimum(signs["dbp"], signs["sbp"] - 15)
    temperature = np.clip(97.95 + fever + 0.25 * distress + rng.normal(0, 0.75, n), 90, 106)
    return {"temperature": temperature, **{name: np.rint(values) for name, values in signs.items()}}


def _arrivals(rng: Generator, counts: Indices, occupied: Indices, returns_soon: Mask) -> Indices:
    """Whole days apart, with more by day than by night, and each after the visit before it is over."""
    n, first = len(occupied), np.cumsum(counts) - counts
    minute = np.rint(rng.normal(14.5 * 60, 330, n)).astype(np.int64) % 1440 * 60
    start, end = new_year([ED_YEARS[0], ED_YEARS[1] + 1])
    room = np.repeat((end - start) / (counts + 1), counts)
    away = np.where(returns_soon, rng.integers(0, 3, n), 3 + room * rng.beta(0.6, 1.4, n)).astype(np.int64)
    step = (minute + occupied) // DAY + 1 + away
    day = np.cumsum(step) - step
    day -= np.repeat(day[first], counts)
    slack = np.maximum(end - start - day[first + counts - 1], 0)
    arrivals: Indices = (
        np.repeat(start + (slack * rng.random(len(counts))).astype(np.int64), counts) + day
    ) * DAY
    return arrivals + minute
