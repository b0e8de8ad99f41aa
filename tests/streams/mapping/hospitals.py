"""NHAMCS as five hospitals would export it, each with the mapping that reads it."""

import json

import pandas as pd
import pyreadstat

PAYERS = ["private", "medicare", "medicaid", "workers_comp", "self_pay", "no_charge", "other"]


def _renamed(frame, name):
    names = {column: name(column) for column in frame}
    return frame.rename(columns=names), {ours: f'from = "{theirs}"' for ours, theirs in names.items()}


def _coded(values):
    return "values = { " + ", ".join(f'{raw} = "{value}"' for raw, value in values.items()) + " }"


def _flags(frame):
    return [name for name in frame if name.startswith("hx_")]


def north(frame, folder):
    """A spreadsheet's CSV, with semicolons, decimal commas, °C and one column for the blood pressure."""
    pressure = frame.sbp.astype("string").fillna("") + "/" + frame.dbp.astype("string").fillna("")
    theirs = frame.drop(columns=["sbp", "dbp", "temp_f"])
    theirs = theirs.assign(**{"Temp (°C)": ((frame.temp_f - 32) / 1.8).round(4), "BP": pressure})
    theirs.to_csv(path := folder / "north.csv", sep=";", decimal=",", index=False, encoding="cp1252")
    entries = {"temp_f": 'from = "Temp (°C)", unit = "degC"'}
    return path, entries | {"sbp": 'from = "BP", part = 1', "dbp": 'from = "BP", part = 2'}


def south(frame, folder):
    """A registry's numeric codes: 1 for yes, 2 for no, -9 for unknown, and tenths of a degree."""
    codes = {"sex": {1: "F", 2: "M"}, "payer": dict(enumerate(PAYERS, 1))}
    codes |= {name: {1: 1, 2: 0} for name in [*_flags(frame), "admitted"]}
    theirs = frame.assign(temp_f=(frame.temp_f * 10).round().astype("Int16").fillna(-9))
    for name, values in codes.items():
        theirs[name] = (
            frame[name].map({value: raw for raw, value in values.items()}).astype("Int16").fillna(-9)
        )
    theirs, entries = _renamed(theirs, lambda name: f"ED_{name.upper()}")
    theirs.to_csv(path := folder / "south.csv", index=False)
    entries["temp_f"] += ', factor = 0.1, missing = ["-9"]'
    for name, values in codes.items():
        entries[name] += f', {_coded(values)}, missing = ["-9"]'
    return path, entries


def east(frame, folder):
    """JSON Lines, with ages in months, saturation as a fraction, kPa and words for the outcome."""
    theirs = frame.assign(
        age=frame.age * 12,
        spo2=frame.spo2 / 100,
        sbp=(frame.sbp * 0.133322387).round(6),
        admitted=frame.admitted.map({0: "Discharged", 1: "Ward"}),
    ).rename(columns={"admitted": "disposition", "pulse": "heartRate"})
    rows = json.loads(theirs.to_json(orient="records"))
    (path := folder / "east.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    entries = {"age": 'unit = "months"', "spo2": 'unit = "fraction"', "sbp": 'unit = "kPa"'}
    outcome = f'from = "disposition", {_coded({"Discharged": 0, "Ward": 1})}'
    return path, entries | {"pulse": 'from = "heartRate"', "admitted": outcome}


def west(frame, folder):
    """Stata, with value labels."""
    theirs = frame.assign(sex=frame.sex.map({"M": 1, "F": 2}), temp_f=(frame.temp_f - 32) / 1.8)
    theirs = theirs.astype({name: float if theirs[name].dtype.kind in "if" else object for name in theirs})
    theirs, entries = _renamed(theirs, lambda name: {"sex": "gender", "temp_f": "temp"}.get(name, name))
    labels = {"gender": {1: "Male", 2: "Female"}}
    pyreadstat.write_dta(theirs, path := folder / "west.dta", variable_value_labels=labels)
    return path, {
        "sex": f"{entries['sex']}, {_coded({1: 'M', 2: 'F'})}",
        "temp_f": f'{entries["temp_f"]}, unit = "°C"',
    }


def central(frame, _):
    """A table for PostgreSQL, with booleans and OMOP's concepts for sex."""
    theirs = frame.astype(dict.fromkeys(_flags(frame), "boolean"))
    theirs = theirs.assign(sex=frame.sex.map({"M": 8507, "F": 8532}), temp_f=(frame.temp_f - 32) / 1.8)
    theirs, entries = _renamed(theirs, lambda name: f"visit_{name}")
    entries["sex"] += f", {_coded({8507: 'M', 8532: 'F'})}"
    entries["temp_f"] += ', unit = "Cel"'
    return theirs, entries


def exports(visits: pd.DataFrame, folder):
    """For each hospital: its clean rows, its export, and its mapping's file."""
    made = {}
    for place, export in enumerate([north, south, east, west, central]):
        clean = visits[place::5].reset_index(drop=True)
        theirs, entries = export(clean, folder)
        lines = "".join(f"{name} = {{ {entry} }}\n" for name, entry in entries.items())
        decimal = 'decimal = ","\n' * (export is north)
        (mapping := folder / f"{export.__name__}.toml").write_text(f"{decimal}[columns]\n{lines}")
        made[export.__name__] = clean, theirs, mapping
    return made
