"""The conditions that a patient's earlier admissions were billed for."""

from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardmesh.streams.mimic.layout import by_value
from wardmesh.streams.mimic.stays import DAY, NEVER, Columns, Definitions, Stays, Timeline
from wardmesh.streams.parsing.codes import Groups
from wardmesh.streams.schema.comorbidities import CONDITIONS, prefixes_in

QUAN = list(CONDITIONS)[:35]
"""Xie et al. take Charlson's conditions, and the 18 of Elixhauser's that add to them."""

# Where the tables behind the published benchmark depart from Quan: what they lack, and what they add.
_XIE_LACKS = {
    ("cci_CHF", 10): "I130",
    ("cci_Paralysis", 9): "3440-3446 3449",
    ("cci_Cancer1", 9): "195",
    ("eci_FluidsLytes", 10): "E222",
    ("eci_Alcohol", 9): "2912",
}
_XIE_ADDS = {("cci_Paralysis", 9): "3340-3346 3349"}


@cache
def prefixes(flag: str, version: int, corrected: bool = True) -> frozenset[str]:
    """The starts of the ICD-9 or ICD-10 codes that set a flag."""
    listed = CONDITIONS[flag].prefixes(version)
    if corrected:
        return listed
    lacks, adds = (prefixes_in(table.get((flag, version), "")) for table in (_XIE_LACKS, _XIE_ADDS))
    return listed - lacks | adds


Conditions = NDArray[np.int64]
"""A bit for each flag of `QUAN`, in its order."""


def comorbidities(stays: Stays, definitions: Definitions) -> Columns:
    admissions = stays.tables["admissions"]
    billed = _billed(stays, definitions)
    delay = np.timedelta64(round(definitions.coding_delay), "s")
    start = stays.arrival - (1825 if definitions.corrected else 1780) * DAY
    end = np.maximum(stays.arrival - delay, start)

    discharges = Timeline(stays.patient_of(admissions), admissions["dischtime"].to_numpy())
    first, last = discharges.before(stays.patient, start), discharges.before(stays.patient, end)
    earlier = billed[stays.admission_of(admissions)[discharges.events]]
    # The stay's own admission can be stamped as over before the stay began.
    own_end = stays.admission_row["dischtime"].to_numpy() if definitions.corrected else NEVER
    own = np.where((start <= own_end) & (own_end < end), billed[stays.admission], 0)

    columns: Columns = {}
    for bit, flag in enumerate(QUAN):
        running = np.concatenate([[0], np.cumsum(earlier >> bit & 1)])
        columns[flag] = (running[last] - running[first] > (own >> bit & 1)).astype(np.int8)
    return columns


def _billed(stays: Stays, definitions: Definitions) -> Conditions:
    """The conditions of each admission, and a last place for rows that belong to none."""
    diagnoses = stays.tables["diagnoses_icd"]
    billed = np.zeros(stays.admission_count + 1, np.int64)
    for version in (9, 10):
        conditions = _conditions(diagnoses["icd_code"], version, definitions)
        rows = np.flatnonzero((conditions != 0) & (diagnoses["icd_version"].to_numpy() == version))
        admission = stays.admission_of(diagnoses[["subject_id", "hadm_id"]].take(rows))
        np.bitwise_or.at(billed, admission, conditions[rows])
    return billed


def _conditions(codes: "pd.Series[str]", version: int, definitions: Definitions) -> Conditions:
    groups = Groups.of_prefixes(prefixes(flag, version, definitions.corrected) for flag in QUAN)
    return by_value(codes, lambda distinct: np.array(list(map(groups, distinct.tolist())), np.int64), 0)
