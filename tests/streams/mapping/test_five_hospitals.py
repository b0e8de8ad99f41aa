"""Real visits in five hospitals' spellings are the clean table again, with only a mapping for each."""

import tomllib
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.streams.mapping.hospitals import exports
from wardmesh.experiments.launch.launch import found_replays
from wardmesh.experiments.plan.options import RunOptions
from wardmesh.experiments.plan.plan import make_plan
from wardmesh.streams.checked import Checked
from wardmesh.streams.errors import InputError
from wardmesh.streams.mapping.draft import draft_mapping
from wardmesh.streams.mapping.fitting import load_mapping
from wardmesh.streams.parsing.validation import check_frame
from wardmesh.streams.schema import Schema
from wardmesh.streams.sources.results import read_result
from wardmesh.streams.sources.sql import SqlSettings, fetch

SCHEMA = Schema.load(Path(__file__).parents[3] / "examples/nhamcs-admitted.toml")


@pytest.fixture
def hospitals(data, tmp_path):
    visits = pd.read_parquet(data / "nhamcs/ed_visits.parquet", columns=[*SCHEMA.columns, SCHEMA.label])
    return exports(visits[::100], tmp_path)


def test_a_run_has_the_same_records(hospitals):
    clean, theirs, mappings = ({name: each[n] for name, each in hospitals.items()} for n in range(3))
    expected = make_plan(RunOptions(SCHEMA, clean, test=clean["south"]))
    mappings["test"] = mappings["south"]
    found = make_plan(RunOptions(SCHEMA, theirs, test=theirs["south"], mappings=mappings))
    assert found.schema == SCHEMA
    np.testing.assert_array_equal(found.test.values, expected.test.values)
    for name, site in found.sites.items():
        assert site.mapping == mappings[name]
        np.testing.assert_array_equal(site.labelled.values, expected.sites[name].labelled.values)
        np.testing.assert_array_equal(site.labelled.labels, expected.sites[name].labelled.labels)
    with pytest.raises(InputError, match="there is no site 'nord'; choose from north, south"):
        make_plan(RunOptions(SCHEMA, theirs, mappings={"nord": mappings["north"]}))


def test_a_query_has_the_same_records(hospitals, postgres, tmp_path):
    clean, theirs, mapping = hospitals["central"]
    postgres.load("visits", theirs)
    (tmp_path / "password").write_text(postgres.server.password)
    settings = SqlSettings(url=postgres.url, password_file="password", query="SELECT * FROM visits")
    with closing(fetch(settings, tmp_path)) as result:
        found = Checked.concat(list(read_result(result, load_mapping(SCHEMA, mapping), frozenset(), False)))
    expected = check_frame(clean, SCHEMA, purpose="learn")
    np.testing.assert_array_equal(found.records.values, expected.records.values)
    np.testing.assert_array_equal(found.records.labels, expected.records.labels)


def test_drafts_find_names_parts_and_units_and_leave_bare_codes_to_a_person(hospitals, tmp_path):
    texts = {name: draft_mapping(each[1], SCHEMA) for name, each in hospitals.items() if name != "central"}
    north, south, east, west = (tomllib.loads(text)["columns"] for text in texts.values())
    assert north == {
        "temp_f": {"from": "Temp (°C)", "unit": "°C"},
        "sbp": {"from": "BP", "part": 1},
        "dbp": {"from": "BP", "part": 2},
    }
    assert texts["north"].count("# GUESS for") == 3
    assert {name: entry["from"] for name, entry in south.items()} == {
        name: f"ED_{name.upper()}" for name in (*SCHEMA.columns, SCHEMA.label)
    }
    assert "values" not in south["sex"]
    assert all(f"TO DO for {name}:" in texts["south"] for name in ("sex", "hx_asthma", "admitted", "temp_f"))
    assert (east["sbp"], east["spo2"]) == ({"unit": "kPa"}, {"unit": "fraction"})
    assert "TO DO for age:" in texts["east"]  # months or days
    assert west == {
        "temp_f": {"from": "temp", "unit": "degC"},
        "sex": {"from": "gender", "values": {"1": "M", "2": "F"}},
    }
    for text in texts.values():
        (tmp_path / "draft.toml").write_text(text)
        assert load_mapping(SCHEMA, tmp_path / "draft.toml").mapping.columns


def test_a_launched_node_has_its_sites_mapping(hospitals, tmp_path):
    _, theirs, mapping = hospitals["north"]
    sites = {"north": theirs, "south": hospitals["south"][0]}
    folders = found_replays(make_plan(RunOptions(SCHEMA, sites, mappings={"north": mapping})), tmp_path)
    assert folders["north"].mapping.read_bytes() == mapping.read_bytes()
    assert not folders["south"].mapping.exists()
