"""What is known by the time a patient leaves the ED: the further features of the revisit task."""

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams.mimic.account import Account
from wardmesh.streams.mimic.definitions import Definitions
from wardmesh.streams.mimic.layout import VITALS
from wardmesh.streams.mimic.stays import Columns, Stays, Timeline
from wardmesh.streams.mimic.tables import by_value
from wardmesh.streams.mimic.vitals import Numbers, clean


def departure(stays: Stays, definitions: Definitions, account: Account) -> Columns:
    return {
        **_last_vitals(stays, definitions, account),
        "ed_los": _length_of_stay(stays, definitions, account),
        "n_med": _distinct_drugs(stays, "pyxis", definitions, by_name=True),
        "n_medrecon": _distinct_drugs(stays, "medrecon", definitions, by_name=definitions.corrected),
    }


def _last_vitals(stays: Stays, definitions: Definitions, account: Account) -> Columns:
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
        columns[f"ed_{vital}_last"] = clean(last, vital, f"ed_{vital}_last", definitions, account)
    return columns


def _length_of_stay(stays: Stays, definitions: Definitions, account: Account) -> Numbers:
    minutes = (stays.departure - stays.arrival) / np.timedelta64(60, "s")
    if not definitions.corrected:
        return minutes % (24 * 60)
    account.add("Cleaned", (minutes < 0).sum(), "ed_los: outtime before intime, now missing")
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
