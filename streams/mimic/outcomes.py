"""The three labels, and the moment at which each could first have been known."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams.mimic.account import Account
from wardmesh.streams.mimic.definitions import Definitions
from wardmesh.streams.mimic.stays import HOUR, NEVER, Stays, Timeline, Times

Mask = NDArray[np.bool_]
_SECOND = np.timedelta64(1, "s")


@dataclass(frozen=True)
class Labels:
    positive: Mask
    blank: Mask
    known: Times
    """On the patient's shifted clock."""


def hospitalization(stays: Stays) -> Labels:
    return Labels(stays.admitted, np.zeros(len(stays), bool), _over(stays))


def critical(stays: Stays, definitions: Definitions) -> Labels:
    """In intensive care by 12 hours after leaving the ED, or dead before leaving the hospital."""
    icu = stays.tables["icustays"]
    first = np.full(stays.admission_count + 1, NEVER)
    np.fmin.at(first, stays.admission_of(icu), icu["intime"].to_numpy())
    first[-1] = NEVER
    transfer = first[stays.admission]
    transfer[transfer > stays.departure + 12 * HOUR] = NEVER

    event = np.fmin(transfer, _death(stays, definitions))
    positive = ~np.isnat(event)
    discharge = stays.admission_row["dischtime"].to_numpy()
    known = np.where(positive, np.maximum(event, stays.arrival), np.fmax(discharge, _over(stays)))
    # With no finished admission to look at, nobody can say that the patient survived it.
    return Labels(positive, stays.admitted & np.isnat(discharge) & ~positive & definitions.corrected, known)


def revisit(stays: Stays, definitions: Definitions, account: Account) -> Labels:
    """Back in under 72 hours. The question is asked only of patients who were not admitted."""
    patients, arrivals = np.append(stays.patient, -1), np.append(stays.arrival, NEVER)
    following = np.arange(1, len(stays) + 1)
    overlaps = (patients[following] == stays.patient) & (arrivals[following] <= stays.departure)
    verdict = "not counted" if definitions.corrected else "counted"
    what = f"stays that the patient's next stay overlaps or adjoins: {verdict} as a revisit"
    account.add("Cleaned", overlaps.sum(), what)
    if definitions.corrected:
        after = Timeline(stays.patient, stays.arrival).before(stays.patient, stays.departure + _SECOND)
        following = np.maximum(following, after)
    returned = (patients[following] == stays.patient) & (arrivals[following] < stays.departure + 72 * HOUR)
    return Labels(returned, stays.admitted, _over(stays) + 72 * HOUR)


def _death(stays: Stays, definitions: Definitions) -> Times:
    admission = stays.admission_row
    discharge = admission["dischtime"].to_numpy()
    if not definitions.corrected:
        return np.where(stays.patient_row["dod"].to_numpy() <= discharge, discharge, NEVER)
    flagged = np.where(admission["hospital_expire_flag"] == 1, np.fmax(discharge, stays.departure), NEVER)
    in_the_ed = np.where(stays.rows["disposition"] == "EXPIRED", stays.departure, NEVER)
    death: Times = np.fmin(np.fmin(admission["deathtime"].to_numpy(), flagged), in_the_ed)
    return death


def _over(stays: Stays) -> Times:
    """A few stays are stamped as ending before they began."""
    return np.maximum(stays.arrival, stays.departure)
