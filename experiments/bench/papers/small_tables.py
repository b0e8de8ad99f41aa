"""The tables of `bench small-member`: yes/no columns, clinical numbers, and several classes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas import DataFrame
from sklearn import datasets

from wardmesh.experiments.bench.open_data import data_file, example, heart_sites
from wardmesh.experiments.plan.options import RunOptions
from wardmesh.streams.schema import Schema

Source = Callable[[RunOptions], RunOptions]
"""Gives a run its schema and its data."""

_VISITS = "nhamcs/ed_visits.parquet"
_STAY = "patientunitstayid"
_FLAGS, _NUMBERS, _MADE_UP_ROWS = 18, 3, 15_000


def _files(schema: str, file: str) -> Source:
    return lambda options: replace(options, schema=example(schema), data=data_file(file))


def _described(options: RunOptions, frame: DataFrame, outcome: "pd.Series[int]") -> RunOptions:
    """With a schema in which a column of 0 and 1 is a flag, and any other a number over its range."""
    columns = {
        name: {"type": "flag"}
        if values.dropna().isin([0, 1]).all()
        else {"type": "number", "range": [float(values.min()), float(values.max())]}
        for name, values in frame.items()
    }
    classes = [str(each) for each in sorted(set(outcome))]
    schema = Schema.model_validate({"name": "table", "label": "y", "classes": classes, "columns": columns})
    return replace(options, schema=schema, data=frame.assign(y=outcome))


def _made_up(options: RunOptions) -> RunOptions:
    """Flags and a few numbers, which all rise with one frailty. About 8% have the outcome."""
    rng = np.random.default_rng(options.seed)
    frailty = rng.normal(size=(_MADE_UP_ROWS, 1))
    odds = rng.uniform(-3, 0, _FLAGS) + rng.uniform(0, 1, _FLAGS) * frailty
    flags = (rng.logistic(size=odds.shape) < odds).astype(int)
    numbers = (0.4 * frailty + rng.normal(size=(_MADE_UP_ROWS, _NUMBERS))).clip(-4, 4)
    risk = flags @ rng.normal(0.3, 0.6, _FLAGS) + numbers @ rng.normal(0, 0.5, _NUMBERS)
    outcome = rng.logistic(size=len(risk)) < 1.5 * (risk - risk.mean()) / risk.std() - 3.3
    frame = DataFrame(flags).add_prefix("flag").join(DataFrame(numbers).add_prefix("number"))
    return _described(options, frame, pd.Series(outcome.astype(int)))


def _bundled(name: str) -> Source:
    """A table that comes with scikit-learn."""

    def source(options: RunOptions) -> RunOptions:
        return _described(options, *getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True))

    return source


def _history(options: RunOptions) -> RunOptions:
    """Admission, from 20 chronic conditions and arrival by ambulance."""
    visits = pd.read_parquet(data_file(_VISITS))
    return _described(options, visits.filter(regex="^hx_|^ambulance$"), visits["admitted"].astype(int))


def _triage(options: RunOptions) -> RunOptions:
    """The five levels of triage, from the other columns of the example schema."""
    known = Schema.load(example("nhamcs-admitted")).model_dump()
    del known["columns"]["triage_level"]
    schema = Schema.model_validate(known | {"label": "triage_level", "classes": [*"12345"]})
    visits = pd.read_parquet(data_file(_VISITS)).dropna(subset="triage_level")
    return replace(options, schema=schema, data=visits.astype({"triage_level": int}))


def _intensive_care(options: RunOptions) -> RunOptions:
    """Death in hospital, from age and the first day's worst values, for one stay of each patient."""
    stays, worst = (
        pd.read_csv(data_file(f"eicu-demo-2.0/{name}.csv.gz"), na_values=["-1"]).set_index(_STAY)
        for name in ("patient", "apacheapsvar")
    )
    stays = stays.loc[worst.index].dropna(subset="hospitaldischargestatus").drop_duplicates("uniquepid")
    age = pd.to_numeric(stays["age"].replace("> 89", "90"))
    frame = worst.loc[stays.index].drop(columns="apacheapsvarid").assign(age=age)
    return _described(options, frame, (stays["hospitaldischargestatus"] == "Expired").astype(int))


DEVELOPMENT: dict[str, Source] = {
    "yes-no": _made_up,
    "stroke": _files("stroke", "ist/ist.csv.gz"),
    "nhamcs": _files("nhamcs-admitted", _VISITS),
    "ktas": _files("ktas", "ktas/data.csv"),
    "nhanes": _files("nhanes-hsv2", "nhanes-sti/sti.parquet"),
    "heart": lambda options: replace(options, schema=example("heart-disease"), sites=heart_sites()),
    "cervical": _files("cervical-cancer", "cervical-cancer/risk_factors_cervical_cancer.csv"),
    "breast": _bundled("breast_cancer"),
    "landsat": _files("landsat", "landsat/sat.trn"),
    "anuran": _files("anuran", "anuran/Frogs_MFCCs.csv"),
    "digits": _bundled("digits"),
}
"""Those on which defaults may be chosen."""

HELD_OUT: dict[str, Source] = {
    "history": _history,
    "eicu": _intensive_care,
    "triage": _triage,
    "critical": _files("nhamcs-critical", _VISITS),
    "cohort": lambda options: options,
    "wine": _bundled("wine"),
}
"""No default is chosen on these."""
