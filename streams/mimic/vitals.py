"""Vital signs, pain and acuity, with impossible values removed. Nothing is imputed."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardmesh.streams.mimic.account import Account
from wardmesh.streams.mimic.definitions import Definitions
from wardmesh.streams.mimic.layout import VITALS
from wardmesh.streams.mimic.stays import Columns, Stays
from wardmesh.streams.mimic.tables import by_value

Numbers = NDArray[np.float64]


class Limits(NamedTuple):
    """A value beyond an outer limit is missing; one between the limits moves to the valid one."""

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


def triage_vitals(stays: Stays, definitions: Definitions, account: Account) -> Columns:
    triage = stays.triage_row
    pain = by_value(triage["pain"], pain_scores, np.nan)
    words = np.isnan(pain) & triage["pain"].notna().to_numpy()
    account.add("Cleaned", words.sum(), "triage_pain: not a score, now missing")
    raw = {**{name: triage[name].to_numpy() for name in VITALS}, "pain": pain}
    raw["acuity"] = triage["acuity"].to_numpy()
    return {
        f"triage_{name}": clean(values, name, f"triage_{name}", definitions, account)
        for name, values in raw.items()
    }


def pain_scores(text: "pd.Series[Any]") -> Numbers:
    """A leading whole number (8/10 is 8) or the middle of a span (3-4 is 3.5)."""
    parts = text.str.extract(r"^\s*([0-9]+)(?:-([0-9]+))?(?![0-9A-Za-z-])")
    return parts.astype(float).mean(axis=1).to_numpy()


def clean(values: Numbers, vital: str, column: str, definitions: Definitions, account: Account) -> Numbers:
    if vital == "temperature":
        values = _celsius(values, column, definitions, account)
    limits = LIMITS[vital]
    impossible = (values < limits.outer_low) | (values > limits.outer_high)
    values = np.where(impossible, np.nan, values)
    span = f"{limits.low:g} to {limits.high:g}"
    account.add("Cleaned", impossible.sum(), f"{column}: far outside {span}, now missing")
    near = (values < limits.low) | (values > limits.high)
    account.add("Cleaned", near.sum(), f"{column}: just outside {span}, moved to the limit")
    return np.clip(values, limits.low, limits.high)


def _celsius(entered: Numbers, column: str, definitions: Definitions, account: Account) -> Numbers:
    converted = (entered - 32) * (5 / 9)
    if not definitions.corrected:
        return converted
    already = (entered >= 25) & (entered <= 45)
    account.add("Cleaned", already.sum(), f"{column}: 25 to 45, taken as °C")
    # Unrounded, 100.4 °F is a hair over 38 °C and crosses a clinical threshold.
    return np.where(already, entered, converted.round(10))
