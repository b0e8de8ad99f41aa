"""Where a column is found if the mapping does not say, by the column's name. The codes are LOINC's."""

from wardmesh.streams.mapping.events import Derived
from wardmesh.streams.parsing.tables import header_key

AGE_CODES = ("21612-7", "30525-0")
"""For feeds that send an age in place of the date of birth."""

_CODES = {
    "pulse heartrate hr pulserate": "8867-4 8889-8",
    "resprate respiratoryrate rr respiration": "9279-1",
    "temperature temp tempc tempf bodytemperature": "8310-5 8331-1 11289-6",
    "spo2 o2sat saturation oxygensaturation": "59408-5 2708-6",
    "sbp systolic systolicbp": "8480-6",
    "dbp diastolic diastolicbp": "8462-4",
    "pain painscore": "72514-3 38208-5",
    "acuity esi triagelevel": "75636-1 11283-9",
    "chiefcomplaint complaint": "8661-1",
    "weight bodyweight": "29463-7 3141-9",
    "height bodyheight": "8302-2",
    "bmi": "39156-5",
    "gcs": "9269-2",
}
_BY_NAME = {name: tuple(codes.split()) for names, codes in _CODES.items() for name in names.split()}
_DERIVED: dict[str, Derived] = {"age": "age", "sex": "sex", "gender": "sex", "arrivalhour": "arrival_hour"}


def default_codes(name: str) -> tuple[str, ...]:
    return _BY_NAME.get(header_key(name), ())


def default_derivation(name: str) -> Derived | None:
    return _DERIVED.get(header_key(name))
