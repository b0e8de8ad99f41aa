"""How often a patient came to the ED, the hospital and the ICU before each stay."""

import numpy as np

from wardmesh.streams.mimic.definitions import Definitions
from wardmesh.streams.mimic.stays import DAY, Columns, Stays, Timeline

WINDOW_DAYS = (30, 90, 365)


def history(stays: Stays, definitions: Definitions) -> Columns:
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
