"""The cohort as a hospital would chart it: MIMIC's tables, with shifted dates and untidy entries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardmesh.streams.cohort.catalogue import COMPLAINTS
from wardmesh.streams.cohort.model import DAY, Indices, Mask, chance, draw_patients, draw_visits
from wardmesh.streams.mimic.calendar import new_year
from wardmesh.streams.mimic.layout import SYNTHETIC_MARK

_PAIN = [*map(str, range(11)), "unable", "13"]
RACES = ["WHITE", "BLACK/AFRICAN AMERICAN", "HISPANIC OR LATINO", "ASIAN", "OTHER"]


def text(values: Sequence[str], codes: NDArray[Any]) -> "pd.Categorical[str]":
    """A text column. The code -1 is a blank."""
    return pd.Categorical.from_codes(codes.astype(np.int32), pd.Index(list(values)))


def positions(counts: Indices) -> Indices:
    """0, 1, 2, ... within each of some consecutive groups."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


class Charts:
    """One drawn cohort with the ids and private clocks that its tables share."""

    def __init__(self, visits: int, hospitals: int, seed: int) -> None:
        self.rng = rng = np.random.default_rng(seed)
        self.hospitals = hospitals
        self.patients = draw_patients(rng, visits, hospitals)
        self.visits = draw_visits(rng, self.patients)
        people = len(self.patients.visits)
        self.subject_id = 10_000_000 + np.arange(people)
        self.stay_id = 30_000_000 + rng.permutation(visits)
        self.hadm_id = 20_000_000 + np.cumsum(self.visits.admitted)
        self.race = rng.choice(len(RACES), people, p=[0.58, 0.22, 0.08, 0.05, 0.07])

        first = self.visits.arrival[np.cumsum(self.patients.visits) - self.patients.visits]
        self._real_year = first.astype("datetime64[s]").astype("datetime64[Y]").astype(np.int64) + 1970
        self._anchor_year = rng.integers(2110, 2190, people)
        self._shift = (new_year(self._anchor_year) - new_year(self._real_year)) * DAY

    def clock(self, patient: Indices, seconds: Indices, where: Mask | bool = True) -> NDArray[np.datetime64]:
        """Real seconds as the patient's chart shows them."""
        return np.where(
            where, (seconds + self._shift[patient]).astype("datetime64[s]"), np.datetime64("NaT", "s")
        )

    def any_of(self, values: Sequence[str], rows: int) -> "pd.Categorical[str]":
        """A column that nothing depends on."""
        return text(values, self.rng.integers(len(values), size=rows))

    def stay_keys(self, visit: Indices) -> dict[str, Indices]:
        return {"subject_id": self.subject_id[self.visits.patient[visit]], "stay_id": self.stay_id[visit]}

    def patient_table(self) -> pd.DataFrame:
        patients, visits = self.patients, self.visits
        last = np.cumsum(patients.visits) - 1
        bands = [f"{year} - {year + 2}" for year in range(2008, 2020, 3)]
        return pd.DataFrame(
            {
                "subject_id": self.subject_id,
                "gender": text("FM", patients.male),
                "anchor_age": np.where(patients.age >= 90, 91, patients.age.astype(np.int64)),
                "anchor_year": self._anchor_year,
                "anchor_year_group": text(bands, (self._real_year - 2008) // 3),
                "dod": self.clock(
                    visits.patient[last], visits.discharge[last] // DAY * DAY, visits.died[last]
                ),
            }
        )

    def stay_table(self) -> pd.DataFrame:
        visits, patient = self.visits, self.visits.patient
        sites = [f"site{number + 1}" for number in range(self.hospitals)]
        return pd.DataFrame(
            {
                "subject_id": self.subject_id[patient],
                "hadm_id": pd.arrays.IntegerArray(self.hadm_id, ~visits.admitted),
                "stay_id": self.stay_id,
                "intime": self.clock(patient, visits.arrival),
                "outtime": self.clock(patient, visits.departure),
                "gender": text("FM", self.patients.male[patient]),
                "race": text(RACES, self.race[patient]),
                "arrival_transport": text(["WALK IN", "AMBULANCE"], chance(self.rng, visits.severity - 0.6)),
                "disposition": text(["HOME", "ADMITTED"], visits.admitted),
                SYNTHETIC_MARK: text(sites, self.patients.hospital[patient]),
            }
        )

    def triage_table(self, untriaged: float) -> pd.DataFrame:
        visits, rng, n = self.visits, self.rng, len(self.stay_id)
        fahrenheit = visits.vitals["temperature"]
        endings = ["", *(f", {name}" for name in COMPLAINTS)]
        second = np.where(rng.random(n) < 0.2, 1 + rng.permutation(visits.complaint), 0)
        second[second == visits.complaint + 1] = 0
        wordings = [name + ending for name in COMPLAINTS for ending in endings]
        return pd.DataFrame(
            {
                **self.stay_keys(np.arange(n)),
                **visits.vitals,
                "temperature": np.where(
                    rng.random(n) < 0.001, ((fahrenheit - 32) / 1.8).round(1), fahrenheit
                ),
                "pain": text(
                    _PAIN, np.where(np.isnan(visits.pain), rng.choice([-1, 11, 12], n), visits.pain)
                ),
                "acuity": np.where(rng.random(n) < untriaged, np.nan, visits.acuity),
                "chiefcomplaint": text(wordings, visits.complaint * len(endings) + second),
            }
        )
