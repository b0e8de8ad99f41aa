"""The conditions that a patient's earlier admissions were billed for."""

from collections import defaultdict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardmesh.streams.mimic.definitions import Definitions
from wardmesh.streams.mimic.quan import QUAN, prefixes
from wardmesh.streams.mimic.stays import DAY, NEVER, Columns, Stays, Timeline
from wardmesh.streams.mimic.tables import by_value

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
    bits: defaultdict[str, int] = defaultdict(int)
    for bit, flag in enumerate(QUAN):
        for prefix in prefixes(flag, version, definitions.corrected):
            bits[prefix] |= 1 << bit

    def look_up(distinct: "pd.Series[str]") -> Conditions:
        plain = distinct.str.replace(".", "").str.strip().str.upper().tolist()
        found = [bits.get(code[:3], 0) | bits.get(code[:4], 0) | bits.get(code[:5], 0) for code in plain]
        return np.array(found, np.int64)

    return by_value(codes, look_up, 0)
