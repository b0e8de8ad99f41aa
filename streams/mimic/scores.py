"""Bedside scores to compare a model with. Higher is sicker.

NEWS and MEWS are partial: MIMIC's triage table records neither consciousness nor oxygen given.
"""

from math import inf, nextafter

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams.mimic.stays import Columns

Bands = dict[str, list[tuple[float, float, int]]]
"""For each vital sign, the inclusive spans that earn points."""


def _over(limit: float) -> float:
    return nextafter(limit, inf)


_NEWS: Bands = {
    "resprate": [(-inf, 8, 3), (9, 11, 1), (21, 24, 2), (25, inf, 3)],
    "o2sat": [(-inf, 91, 3), (92, 93, 2), (94, 95, 1)],
    "temperature": [(-inf, 35, 3), (_over(35), 36, 1), (_over(38), 39, 1), (_over(39), inf, 2)],
    "sbp": [(-inf, 90, 3), (91, 100, 2), (101, 110, 1), (_over(219), inf, 3)],
    "heartrate": [(-inf, 40, 3), (41, 50, 1), (91, 110, 1), (111, 130, 2), (_over(130), inf, 3)],
}
_MEWS: Bands = {
    "sbp": [(-inf, 70, 3), (71, 80, 2), (81, 100, 1), (_over(199), inf, 2)],
    "heartrate": [(-inf, 40, 2), (41, 50, 1), (101, 110, 1), (111, 129, 2), (130, inf, 3)],
    "resprate": [(-inf, nextafter(9, 0), 2), (15, 20, 1), (21, 29, 2), (30, inf, 3)],
    "temperature": [(-inf, nextafter(35, 0), 2), (38.5, inf, 2)],
}
# A missing sign scores as a usual one. These are constants, so that every hospital scores alike.
_USUAL = {"resprate": 18, "o2sat": 99, "temperature": 36.7, "sbp": 133, "heartrate": 84}


def scores(triage: Columns) -> Columns:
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
