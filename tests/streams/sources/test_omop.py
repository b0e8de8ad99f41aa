"""The example query for OMOP, against the same rows worked out with pandas."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.hospital import query_in_this_process
from wardmesh.streams.checked import Checked
from wardmesh.streams.schema import Schema
from wardmesh.streams.sources.results import read_result
from wardmesh.streams.sources.sql import SqlSettings, fetch

EXAMPLE = Path(__file__).parents[3] / "examples/omop"
SCHEMA = Schema.load(EXAMPLE / "schema.toml")
ACUTE, DAY = [9203, 9201, 262, 8870], pd.Timedelta(days=1)
SIGNS = {"pulse": [3027018], "resp_rate": [3024171], "temp_c": [3020891], "spo2": [40762499, 3016502]}
SIGNS |= {"sbp": [3004249], "dbp": [3012888]}
TABLES = {
    "person": "person_id gender_concept_id year_of_birth",
    "death": "person_id death_date",
    "visit_occurrence": "visit_occurrence_id person_id visit_concept_id visit_start_date visit_start_datetime"
    " visit_end_date",
    "condition_occurrence": "visit_occurrence_id condition_concept_id condition_start_date",
    "measurement": "measurement_id person_id measurement_concept_id unit_concept_id value_as_number"
    " measurement_date measurement_datetime",
}


def typed(name, rows):
    frame = pd.DataFrame(rows, columns=TABLES[name].split())
    kinds = {"id": "Int64", "birth": "Int64", "number": float, "date": "M8[s]", "datetime": "M8[s]"}
    return frame.astype({column: kinds[column.rpartition("_")[2]] for column in frame})


def published(folder):
    files = {path.name.lower().partition(".")[0]: path for path in folder.glob("*.csv.gz")}
    options = {"dtype_backend": "numpy_nullable"}
    return {
        name: typed(name, pd.read_csv(files[name], **options) if name in files else []) for name in TABLES
    }


@pytest.fixture
def read(hospital, tmp_path, monkeypatch):
    query_in_this_process(monkeypatch)

    def read(tables):
        query = (EXAMPLE / "visits.sql").read_text()
        for name, frame in tables.items():
            frame = frame.assign(**{column: frame[column].dt.date for column in frame.filter(regex="date$")})
            if hospital.postgres:
                hospital.postgres.load(name, frame)
                for column in frame.filter(regex="date$"):
                    hospital.execute(f"ALTER TABLE {name} ALTER {column} TYPE date USING {column}::date")
            else:
                with closing(sqlite3.connect(tmp_path / "ehr.db")) as connection:
                    times = frame.filter(regex="date(time)?$").astype("string")
                    frame.assign(**times).to_sql(name, connection, index=False)
                query = re.sub(".*-- SQLite: ", "", query)
            for column in {"person_id", "visit_occurrence_id"}.intersection(frame):
                hospital.execute(f"CREATE INDEX {name}_{column} ON {name} ({column})")
        hospital.execute("ANALYZE")
        settings = SqlSettings(**hospital.settings | {"query": query, "watermark": "arrived"})
        with closing(fetch(settings, tmp_path)) as result:
            checked = Checked.concat(list(read_result(result, SCHEMA, frozenset(), False)))
        assert not checked.refused and not checked.doubts
        records = checked.records
        frame = pd.DataFrame(records.values, records.ids, list(SCHEMA.columns), float)
        return frame.assign(label=records.labels, patient=list(records.patients)).sort_index()

    return read


def worked_out(tables):
    visits, conditions, people = tables["visit_occurrence"], tables["condition_occurrence"], tables["person"]
    rows, deaths = {}, dict(tables["death"].itertuples(index=False))
    for visit in visits[visits.visit_concept_id.isin(ACUTE)].itertuples():
        day, person = visit.visit_start_date, people[people.person_id == visit.person_id].iloc[0]
        lived = (deaths.get(visit.person_id, day + 99 * DAY) - day).days
        if lived < 0:
            continue
        row = {"age": day.year - person.year_of_birth, "sex": [8532, 8507].index(person.gender_concept_id)}
        taken = tables["measurement"][tables["measurement"].person_id == visit.person_id]
        taken = taken[taken.measurement_date.between(day - 365 * DAY, day - DAY)]  # None has a time of day.
        taken = taken.sort_values(["measurement_date", "measurement_id"])
        for name, concepts in SIGNS.items():
            row[name] = [np.nan, *taken.value_as_number[taken.measurement_concept_id.isin(concepts)]][-1]
        ended = visits[visits.person_id == visit.person_id]
        ended = ended[ended.visit_end_date.between(day - 365 * DAY, day - DAY)]
        known = conditions[conditions.visit_occurrence_id.isin(ended.visit_occurrence_id)]
        row["prior_visits"] = ended.visit_concept_id.isin(ACUTE).sum()
        row["prior_conditions"] = len(set(known.condition_concept_id[known.condition_start_date < day]) - {0})
        row["label"] = int(lived <= 30) if day + 37 * DAY <= visits.visit_start_date.max() else -1
        rows[str(visit.visit_occurrence_id)] = row | {"patient": str(visit.person_id)}
    return pd.DataFrame.from_dict(rows, "index").sort_index()


@pytest.mark.parametrize(("name", "visits"), [("mimic-iv-omop-demo-0.9", 170), ("synthea-omop-5.4", 69)])
def test_published_databases(read, data, name, visits):
    tables = published(data / name)
    found = read(tables)
    pd.testing.assert_frame_equal(found, worked_out(tables), check_dtype=False, check_index_type=False)
    assert len(found) == visits and found.prior_conditions.any() and {0, 1} <= set(found.label)


def test_nothing_from_after_the_prediction_time_reaches_a_row(read):
    def measured(number, concept, unit, value, day, time=None):
        return number, 1, concept, unit, value, day, time and f"{day} {time}"

    tables = {
        "person": [(1, 8532, 1950)],
        "death": [(1, "2020-04-09")],
        "visit_occurrence": [
            (1, 1, 9203, "2020-03-10", "2020-03-10 23:45", "2020-03-11"),
            (2, 1, 9201, "2020-03-09", "2020-03-09 08:00", "2020-03-12"),
            (3, 1, 9202, "2020-01-01", None, "2020-01-01"),
            (4, 1, 9203, "2020-04-09", None, None),
            (5, 2, 9202, "2020-04-16", None, None),
            (6, 2, 9202, "2220-01-01", None, None),
        ],
        "condition_occurrence": [
            (1, 11, "2020-03-10"),
            (2, 12, "2020-03-09"),
            (3, 13, "2020-01-01"),
            (3, 14, "2020-03-20"),
        ],
        "measurement": [
            measured(1, 3027018, 8541, 80, "2020-03-11", "00:15:00"),
            measured(2, 3027018, 8541, 150, "2020-03-11", "00:15:01"),
            measured(3, 3004249, 8876, 120, "2020-03-09"),
            measured(4, 3004249, 8876, 60, "2020-03-10", "00:00:00"),
            measured(5, 3004249, 8876, 50, "2020-03-11"),
            measured(6, 3020891, 9289, 104, "2020-03-10", "23:50:00"),
            measured(7, 3012888, 0, 10, "2020-03-10", "23:50:00"),
        ],
    }
    found = read({name: typed(name, rows) for name, rows in tables.items()})
    expected = {"age": 70, "sex": 0, "pulse": 80, "temp_c": 40, "sbp": 120, "label": 1, "patient": "1"}
    assert found.loc["1"].dropna().to_dict() == expected | {"prior_visits": 0, "prior_conditions": 1}
    assert found.label.to_dict() == {"1": 1, "2": 0, "4": -1}
