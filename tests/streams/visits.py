"""A small schema and table that the readers' tests share."""

import io

from wardmesh.streams.export import to_frame, write_csv
from wardmesh.streams.files import read_file
from wardmesh.streams.schema import Schema

SCHEMA = Schema.model_validate(
    {
        "name": "visits",
        "label": "admitted",
        "classes": ["0", "1"],
        "id": "stay_id",
        "patient": "subject_id",
        "time": "intime",
        "missing": ["?", "-9"],
        "columns": {
            "temp": {"type": "number", "unit": "degC", "range": [25, 45]},
            "birth_weight": {"type": "number", "range": [0, 9000]},
            "acuity": {"type": "category", "values": ["1", "2", "3"]},
            "town": {"type": "category", "values": ["Zürich", "New York", "None"]},
            "ambulance": {"type": "flag"},
        },
    }
)
CLEAN = """\
stay_id,subject_id,intime,temp,birth_weight,acuity,town,ambulance,admitted
11,p7,2024-01-02 08:15:00,36.6,3250,1,Zürich,1,1
12,p8,2024-01-25 23:05:00,38.25,850.5,2,New York,0,0
13,p7,2024-03-04 12:00:00,,4100,3,None,,1
"""
HEADER, *ROWS = CLEAN.splitlines()
ROW = {
    "stay_id": 11,
    "subject_id": "p7",
    "intime": "2024-01-02T08:15:00",
    "temp": 36.6,
    "birth_weight": 3250,
    "acuity": 1,
    "town": "Zürich",
    "ambulance": True,
    "admitted": 1,
}


def schema_with(**keys):
    return Schema.model_validate(SCHEMA.model_dump() | keys)


def one_column(column, **keys):
    return Schema.model_validate(
        {"name": "one", "label": "y", "classes": ["0", "1"], "columns": {"x": column}} | keys
    )


def as_csv(checked, schema=SCHEMA):
    out = io.BytesIO()
    write_csv(to_frame(checked.records, schema), out)
    return out.getvalue().decode()


def read(folder, content, schema=SCHEMA, name="visits.csv", purpose="learn", **options):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file(path, schema, purpose=purpose, **options)
