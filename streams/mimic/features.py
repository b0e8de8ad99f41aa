"""The features at triage and at departure, and the bedside scores that a model is compared with."""

from math import inf, nextafter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardmesh.streams.mimic.comorbidities import comorbidities
from wardmesh.streams.mimic.layout import VITALS, Report, by_value
from wardmesh.streams.mimic.stays import DAY, Columns, Definitions, Stays, Timeline
from wardmesh.streams.parsing.terms import Terms

Numbers = NDArray[np.float64]


class Limits(NamedTuple):
    """A value beyond an outer limit is missing. Any other is clipped to `low` and `high`."""

    outer_low: float
    low: float
    high: float
    outer_high: float


LIMITS = {
    "temperature": Limits(14.2, 26, 45, 47),
    "heartrate": Limits(0, 0, 350, 390),
    "resprate": Limits(0, 0, 300, 330),
    "o2sat": Limits(0, 0, 100, 150),
    "sbp": Limits(0, 0, 375, 375),
    "dbp": Limits(0, 0, 375, 375),
    "pain": Limits(0, 0, 10, 10),
    "acuity": Limits(1, 1, 5, 5),
}


def triage_vitals(stays: Stays, definitions: Definitions, report: Report) -> Columns:
    triage = stays.triage_row
    pain = by_value(triage["pain"], pain_scores, np.nan)
    words = np.isnan(pain) & triage["pain"].notna().to_numpy()
    report.add("Cleaned", words.sum(), "triage_pain: not a score, now missing")
    raw = {name: pain if name == "pain" else triage[name].to_numpy() for name in LIMITS}
    return {
        f"triage_{name}": clean(values, name, f"triage_{name}", definitions, report)
        for name, values in raw.items()
    }


def pain_scores(text: "pd.Series[Any]") -> Numbers:
    """A leading whole number (8/10 is 8) or the middle of a span (3-4 is 3.5)."""
    parts = text.str.extract(r"^\s*([0-9]+)(?:-([0-9]+))?(?![0-9A-Za-z-])")
    return parts.astype(float).mean(axis=1).to_numpy()


def clean(values: Numbers, vital: str, column: str, definitions: Definitions, report: Report) -> Numbers:
    """Remove impossible values. Nothing is imputed."""
    if vital == "temperature":
        values = _celsius(values, column, definitions, report)
    limits = LIMITS[vital]
    impossible = (values < limits.outer_low) | (values > limits.outer_high)
    values = np.where(impossible, np.nan, values)
    span = f"{limits.low:g} to {limits.high:g}"
    report.add("Cleaned", impossible.sum(), f"{column}: far outside {span}, now missing")
    near = (values < limits.low) | (values > limits.high)
    report.add("Cleaned", near.sum(), f"{column}: just outside {span}, moved to the limit")
    return np.clip(values, limits.low, limits.high)


def _celsius(entered: Numbers, column: str, definitions: Definitions, report: Report) -> Numbers:
    converted = (entered - 32) * (5 / 9)
    if not definitions.corrected:
        return converted
    already = (entered >= 25) & (entered <= 45)
    report.add("Cleaned", already.sum(), f"{column}: 25 to 45, taken as °C")
    # Unrounded, 100.4 °F is just over 38 °C and crosses a clinical threshold.
    return np.where(already, entered, converted.round(10))


class Complaint(NamedTuple):
    title: str
    xie2022: str
    """A regular expression over lower-case text."""
    terms: str
    """The corrected definition: the terms of a `text` column, with commas between."""


COMPLAINTS = {
    "chiefcom_chest_pain": Complaint(
        "Chest pain", "chest pain", "chest pain*, chest pressure, chest tightness, chest discomfort, cp"
    ),
    "chiefcom_abdominal_pain": Complaint(
        "Abdominal pain",
        "abdominal pain|abd pain",
        "abd pain*, abdo pain*, abdomen pain*, *abdominal pain*, *epigastric pain*, "
        "luq pain*, llq pain*, ruq pain*, rlq pain*",
    ),
    "chiefcom_headache": Complaint("Headache", "headache|lightheaded", "headache*, migraine*, ha, h/a"),
    "chiefcom_shortness_of_breath": Complaint(
        "Shortness of breath", "breath", "breath*, dyspn*, sob, doe, resp* distress"
    ),
    "chiefcom_back_pain": Complaint("Back pain", "back pain", "*back pain*, lbp"),
    "chiefcom_cough": Complaint("Cough", "cough", "cough*"),
    "chiefcom_nausea_vomiting": Complaint(
        "Nausea or vomiting", "nausea|vomit", "nausea*, vomit*, *emesis, n/v, nv, nvd, n/vd"
    ),
    "chiefcom_fever_chills": Complaint("Fever or chills", "fever|chill", "fever*, chill*, febrile"),
    "chiefcom_syncope": Complaint("Syncope", "syncope", "syncop*, faint*"),
    "chiefcom_dizziness": Complaint("Dizziness", "dizz", "dizz*, lightheaded*, light headed*, vertigo"),
}
_NEARLY_FAINTED = r"\b(?:pre|near)[ -]*syncop"


def complaints(text: "pd.Series[str]", definitions: Definitions) -> Columns:
    def match(distinct: "pd.Series[str]") -> NDArray[np.int16]:
        words = distinct.str.lower()
        if definitions.corrected:
            terms = Terms(each.terms.split(",") for each in COMPLAINTS.values())
            words = words.str.replace(_NEARLY_FAINTED, "dizz", regex=True)
            return np.array(list(map(terms, words.tolist())), np.int16)
        bits = np.zeros(len(words), np.int16)
        for bit, each in enumerate(COMPLAINTS.values()):
            bits[words.str.contains(each.xie2022).to_numpy()] |= 1 << bit
        return bits

    found = by_value(text, match, 0)
    return {name: (found >> bit & 1).astype(np.int8) for bit, name in enumerate(COMPLAINTS)}


WINDOW_DAYS = (30, 90, 365)


def history(stays: Stays, definitions: Definitions) -> Columns:
    """How often the patient came to the ED, the hospital and the ICU before each stay."""
    visits = Timeline(stays.patient, stays.arrival)
    columns: Columns = {
        f"n_ed_{days}d": np.arange(len(stays)) - visits.before(stays.patient, stays.arrival - days * DAY)
        for days in WINDOW_DAYS
    }
    for family, name, time in (("hosp", "admissions", "admittime"), ("icu", "icustays", "intime")):
        table = stays.tables[name]
        times = table[time].to_numpy()
        events = Timeline(stays.patient_of(table), times)
        own = Timeline(stays.admission_of(table), times)
        end, own_end = events.before(stays.patient, stays.arrival), own.before(stays.admission, stays.arrival)
        # The stay's own admission can be stamped before its arrival, and would give the label away.
        leaky = np.flatnonzero((own_end > 0) & definitions.corrected)
        for days in WINDOW_DAYS:
            start = stays.arrival - days * DAY
            count = end - events.before(stays.patient, start)
            count[leaky] -= own_end[leaky] - own.before(stays.admission[leaky], start[leaky])
            columns[f"n_{family}_{days}d"] = count
    return {name: count.astype(np.int32) for name, count in columns.items()}


def triage_features(stays: Stays, definitions: Definitions, report: Report) -> Columns:
    def male(distinct: "pd.Series[str]") -> "pd.Series[float]":
        return distinct.str.strip().str.upper().map({"F": 0.0, "M": 1.0}).astype(float)

    patients = stays.patient_row
    at_arrival, on_file = (by_value(table["gender"], male, np.nan) for table in (stays.rows, patients))
    return {
        "age": (patients["anchor_age"] + stays.rows["intime"].dt.year - patients["anchor_year"]).to_numpy(),
        "gender": np.where(np.isnan(at_arrival), on_file, at_arrival),
        **history(stays, definitions),
        **triage_vitals(stays, definitions, report),
        **complaints(stays.triage_row["chiefcomplaint"], definitions),
        **comorbidities(stays, definitions),
    }


def departure(stays: Stays, definitions: Definitions, report: Report) -> Columns:
    """The further features of the revisit task, which are known when the patient leaves the ED."""
    return {
        **_last_vitals(stays, definitions, report),
        "ed_los": _length_of_stay(stays, definitions, report),
        "n_med": _distinct_drugs(stays, "pyxis", definitions, by_name=True),
        "n_medrecon": _distinct_drugs(stays, "medrecon", definitions, by_name=definitions.corrected),
    }


def _last_vitals(stays: Stays, definitions: Definitions, report: Report) -> Columns:
    table = stays.tables["vitalsign"]
    stay = stays.stay_of(table)
    in_order = Timeline(stay, table["charttime"].to_numpy()).events
    columns: Columns = {}
    for vital in VITALS:
        values = table[vital].to_numpy()
        charted = in_order[~np.isnan(values)[in_order]]
        latest = charted[np.diff(stay[charted], append=-1) != 0]
        last = np.full(len(stays), np.nan)
        last[stay[latest]] = values[latest]
        columns[f"ed_{vital}_last"] = clean(last, vital, f"ed_{vital}_last", definitions, report)
    return columns


def _length_of_stay(stays: Stays, definitions: Definitions, report: Report) -> Numbers:
    minutes = (stays.departure - stays.arrival) / np.timedelta64(60, "s")
    if not definitions.corrected:
        return minutes % (24 * 60)
    report.add("Cleaned", (minutes < 0).sum(), "ed_los: outtime before intime, now missing")
    return np.where(minutes < 0, np.nan, minutes)


def _distinct_drugs(stays: Stays, name: str, definitions: Definitions, *, by_name: bool) -> NDArray[np.int32]:
    table = stays.tables[name]
    drug, names = (table[column].cat.codes.to_numpy().astype(np.int64) for column in ("gsn", "name"))
    codes = len(table["gsn"].cat.categories)
    if definitions.corrected:
        # MIMIC gives every drug that it could not code the code 0.
        drug[by_value(table["gsn"], lambda gsn: gsn.str.fullmatch(r"0+(?:\.0)?"), False)] = -1
    if by_name:
        drug = np.where((drug < 0) & (names >= 0), codes + names, drug)
    stay = stays.stay_of(table)
    drugs = codes + len(table["name"].cat.categories)
    pairs = np.sort((stay * drugs + drug)[(stay >= 0) & (drug >= 0)])
    distinct = pairs[np.diff(pairs, prepend=-1) != 0]
    return np.bincount(distinct // max(drugs, 1), minlength=len(stays)).astype(np.int32)


Bands = dict[str, list[tuple[float, float, int]]]
"""For each vital sign, the inclusive spans that earn points."""


def _above(limit: float) -> float:
    return nextafter(limit, inf)


_NEWS: Bands = {
    "resprate": [(-inf, 8, 3), (9, 11, 1), (21, 24, 2), (25, inf, 3)],
    "o2sat": [(-inf, 91, 3), (92, 93, 2), (94, 95, 1)],
    "temperature": [(-inf, 35, 3), (_above(35), 36, 1), (_above(38), 39, 1), (_above(39), inf, 2)],
    "sbp": [(-inf, 90, 3), (91, 100, 2), (101, 110, 1), (_above(219), inf, 3)],
    "heartrate": [(-inf, 40, 3), (41, 50, 1), (91, 110, 1), (111, 130, 2), (_above(130), inf, 3)],
}
_MEWS: Bands = {
    "sbp": [(-inf, 70, 3), (71, 80, 2), (81, 100, 1), (_above(199), inf, 2)],
    "heartrate": [(-inf, 40, 2), (41, 50, 1), (101, 110, 1), (111, 129, 2), (130, inf, 3)],
    "resprate": [(-inf, nextafter(9, 0), 2), (15, 20, 1), (21, 29, 2), (30, inf, 3)],
    "temperature": [(-inf, nextafter(35, 0), 2), (38.5, inf, 2)],
}
# A missing sign scores as a usual one. These are constants, so that every hospital scores alike.
_USUAL = {"resprate": 18, "o2sat": 99, "temperature": 36.7, "sbp": 133, "heartrate": 84}


def scores(triage: Columns) -> Columns:
    """Higher is sicker. NEWS and MEWS are partial: MIMIC's triage lacks consciousness and oxygen given."""
    return {
        "score_ESI": -triage["triage_acuity"],
        "score_NEWS": _points(triage, _NEWS),
        "score_MEWS": _points(triage, _MEWS),
    }


def _points(triage: Columns, bands: Bands) -> NDArray[np.int8]:
    total = np.zeros(len(triage["triage_acuity"]), np.int8)
    for vital, spans in bands.items():
        values = np.nan_to_num(triage[f"triage_{vital}"], nan=_USUAL[vital])
        for low, high, points in spans:
            total += ((low <= values) & (values <= high)) * np.int8(points)
    return total
