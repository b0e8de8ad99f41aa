"""Undoing MIMIC's date shift, to within a few years.

Each patient's dates are moved by a private number of days, so sorting by them mixes real years at random.
The one clue is the band of three real years in which the patient's anchor year lies.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from wardmesh.streams.errors import InputError
from wardmesh.streams.mimic.stays import DAY, Stays
from wardmesh.streams.mimic.tables import by_value

ED_YEARS = (2011, 2019)


def new_year(years: ArrayLike) -> NDArray[np.int64]:
    """1 January, in days from 1970."""
    return (
        (np.asarray(years).astype(np.int64) - 1970)
        .astype("datetime64[Y]")
        .astype("datetime64[D]")
        .view(np.int64)
    )


def real_time_offsets(stays: Stays) -> NDArray[np.timedelta64]:
    """Whole days to add to each stay's times. All the stays of one patient get the same."""
    patients = stays.patient_row
    anchor = new_year(patients["anchor_year"].fillna(1970))
    least, most = (new_year(_band_year(patients["anchor_year_group"], end)) - anchor for end in (0, 1))

    days = pd.Series(stays.arrival.astype("datetime64[D]").view(np.int64)).groupby(stays.patient)
    # The band always holds; the years that the ED's records cover hold as far as the band allows.
    low = np.clip(new_year(ED_YEARS[0]) - days.transform("min").to_numpy(), least, most)
    high = np.clip(new_year(ED_YEARS[1] + 1) - 1 - days.transform("max").to_numpy(), least, most)
    # A hash of the id stands in for a seed: the draw then does not depend on who else is in the files.
    draw = pd.util.hash_array(stays.rows["subject_id"].to_numpy(np.int64)) / 2.0**64
    offsets: NDArray[np.timedelta64] = np.rint(low + draw * (high - low)).astype(np.int64) * DAY
    return offsets


def _band_year(groups: "pd.Series[str]", end: int) -> NDArray[np.float64]:
    def parse(distinct: "pd.Series[str]") -> "pd.Series[float]":
        return distinct.str.extract(r"^\s*([0-9]{4})\s*-\s*([0-9]{4})\s*$")[end].astype(float)

    years = by_value(groups, parse, ED_YEARS[end])
    if np.isnan(years).any():
        raise InputError(
            "the table patients, column anchor_year_group: expected years such as 2008 - 2010; "
            "use the file as PhysioNet ships it"
        )
    return years
