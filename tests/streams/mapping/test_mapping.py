"""A hospital's export, read through its mapping, is the clean table."""

import io
import json
import tomllib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wardmesh.streams.errors import InputError
from wardmesh.streams.export import as_exported, write_predictions
from wardmesh.streams.files import absent_columns, read_file
from wardmesh.streams.mapping.fitting import load_mapping
from wardmesh.streams.mapping.units import conversion
from wardmesh.streams.parsing.validation import check_frame, check_rows
from wardmesh.streams.schema import Schema

SCHEMA = Schema.model_validate(
    tomllib.loads("""
name = "visits"
label = "admitted"
classes = ["0", "1"]
id = "visit"
patient = "person"
time = "arrival"
missing = ["?"]

[columns]
temp_f = { type = "number", unit = "degF", range = [75, 115], bins = [96.8, 99, 100.4] }
creatinine = { type = "number", unit = "mg/dL", range = [0, 20], bins = [0.6, 1.2, 4] }
excess = { type = "number", range = [-30, 30] }
sbp = { type = "number", unit = "mmHg", range = [0, 300] }
dbp = { type = "number", unit = "mmHg", range = [0, 200] }
sex = { type = "category", values = ["F", "M"] }
ambulance = { type = "flag" }
""")
)
MAPPING = """
decimal = ","
dates = "day-first"

[columns]
visit = "FALL"
person = { from = "PAT", missing = ["0"] }
arrival = { from = ["DAY", "CLOCK"] }
temp_f = { from = "TEMP", unit = "°C" }
creatinine = { from = "CREAT", factor = 0.0113, missing = ["-1"] }
sbp = { from = "BP", part = 1 }
dbp = { from = "bp", part = 2, values = { P = "" } }
sex = { from = "GENDER", values = { 1 = "M", 2 = "F" }, missing = [9] }
ambulance = { values = { 1 = true, 2 = "no" } }
admitted = { from = "DISPO", values = { home = "0", ward = "1", icu = "1" } }
"""
EXPORT = """\
FALL;PAT;DAY;CLOCK;TEMP;CREAT;excess;BP;GENDER;ambulance;DISPO
007;5;01.02.2024;08:15;38;100;-1;120/80;1;1;ward
8;0;02.02.2024;09:00;36;-1;2,5;88 / P;2;2;home
9;6;03.02.2024;10:30;37,5;1.000;?;N/A;9;;ICU
"""
CLEAN = """\
visit,person,arrival,temp_f,creatinine,excess,sbp,dbp,sex,ambulance,admitted
7,5,2024-02-01 08:15,100.4,1.13,-1,120,80,M,1,1
8,,2024-02-02 09:00,96.8,,2.5,88,,F,0,0
9,6,2024-02-03 10:30,99.5,11.3,,,,,,1
"""


@pytest.fixture
def mapped(tmp_path):
    def load(text=MAPPING, schema=SCHEMA):
        (tmp_path / "mapping.toml").write_text(text)
        return load_mapping(schema, tmp_path / "mapping.toml")

    return load


@pytest.fixture
def read(tmp_path):
    def checked(text, schema, purpose="learn", **options):
        (tmp_path / "in.csv").write_text(text)
        return read_file(tmp_path / "in.csv", schema, purpose=purpose, **options)

    return checked


def assert_same(found, expected):
    assert not found.refused
    assert not found.doubts
    for part in ("values", "labels", "ids", "patients", "times"):
        np.testing.assert_array_equal(getattr(found.records, part), getattr(expected.records, part))


def table():
    frame = pd.read_csv(io.StringIO(EXPORT), sep=";", dtype=str, keep_default_na=False)
    return frame.assign(CREAT=[100, -1, 1000])


def test_every_way_in_gives_the_clean_table(mapped, read, tmp_path):
    schema, clean, rows = mapped(), read(CLEAN, SCHEMA), table().to_dict("records")
    assert_same(read("An export\n\n" + EXPORT, schema), clean)
    assert_same(check_frame(table(), schema, purpose="learn"), clean)
    assert_same(check_frame(table().astype("category"), schema, purpose="learn"), clean)
    assert_same(check_rows(rows, schema, purpose="learn"), clean)
    assert_same(read("\n".join(map(json.dumps, rows)), schema), clean)
    table().to_excel(tmp_path / "in.xlsx", index=False)
    assert_same(read_file(tmp_path / "in.xlsx", schema, purpose="learn"), clean)
    for row, values in zip(rows, clean.records.values, strict=True):
        np.testing.assert_array_equal(check_rows([row], schema, purpose="predict").records.values[0], values)


def test_a_late_label_has_the_hospitals_names(mapped, read):
    for checked in (
        read("FALL;DISPO\n7;icu\n", mapped()),
        check_rows([{"FALL": 7, "DISPO": "icu"}], mapped(), purpose="learn"),
    ):
        assert (checked.late_labels.ids.tolist(), checked.late_labels.labels.tolist()) == (["7"], [1])


def test_rows_for_quarantine_read_back_the_same(mapped, read):
    schema, clean = mapped(), read(CLEAN, SCHEMA)
    assert_same(check_rows(as_exported(clean.records, schema), schema, purpose="learn"), clean)
    [refusal] = read(EXPORT.replace("ward", "wart"), schema).refused
    assert "'DISPO'" in refusal.reason
    corrected = check_rows([{**refusal.cells, "DISPO": "ward"}], schema, purpose="learn")
    np.testing.assert_array_equal(corrected.records.values, clean.records.values[:1])


def test_a_censored_result_stays_in_its_outer_bin(mapped):
    rows = [{"CREAT": "<60", "TEMP": "< 36"}, {"CREAT": ">300", "TEMP": ">38 °C"}]
    low, high = check_rows(rows, mapped(), purpose="predict").records.values[:, :2]
    assert (low < np.float32([96.8, 0.6])).all()
    assert (high >= np.float32([100.4, 4])).all()


def test_a_row_of_units_is_compared_with_the_mapping(mapped, read):
    header, rest = EXPORT.split("\n", 1)
    assert len(read(f"{header}\n;;;;°C;µmol/L;;;;;\n{rest}", mapped()).records) == 3
    with pytest.raises(InputError, match="gives its unit as °F"):
        read(f"{header}\n;;;;°F;;;;;;\n{rest}", mapped())


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(750, 1150), min_size=1, max_size=20), st.integers(4, 12))
def test_a_conversion_gives_back_what_was_measured(tenths, digits):
    fahrenheit = np.array(tenths) / 10
    schema = SCHEMA.mapped(type(SCHEMA.mapping).model_validate({"columns": {"temp_f": {"unit": "Cel"}}}))
    rows = [{"temp_f": round((each - 32) / 1.8, digits)} for each in fahrenheit.tolist()]
    found = check_rows(rows, schema, purpose="predict").records.values[:, 0]
    np.testing.assert_array_equal(found, np.float32(fahrenheit))


@pytest.mark.parametrize(
    ("source", "target", "value", "expected"),
    [
        ("degF", "°C", 212, 100),
        ("kPa", "mm[Hg]", 16, 120.0099),
        ("lbs", "kg", 100, 45.359237),
        ("in", "cm", 10, 25.4),
        ("g/L", "g/dL", 140, 14),
        ("months", "years", 18, 1.5),
        ("fraction", "%", 0.98, 98),
        ("10^9/L", "K/uL", 250, 250),
        ("mL/h", "L/day", 125, 3),
        ("points", "Points", 3, 3),
    ],
)
def test_units(source, target, value, expected):
    factor, offset = conversion(source, target)
    assert factor * value + offset == pytest.approx(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('creatinine = { unit = "umol/L" }', "umol/L cannot be converted to mg/dL.*`factor`"),
        ('temp_f = { unit = "kg" }', "kg cannot be converted to degF"),
        ('excess = { unit = "mmol/L" }', "gives this column no unit"),
        ('sbp = { unit = "kPa", factor = 7.5 }', "keep only `unit`"),
        ("sbp = { factor = 0 }", "factor"),
        ("sbp = { part = 0 }", "part"),
        ('sbp = { form = "BP" }', "did you mean 'from'"),
        ('tempf = { from = "T" }', "did you mean 'temp_f'"),
        ('GENDER = { from = "sex" }', "its name goes on the left"),
        ('sex = { values = { M = "1" } }', "'1' is not one of F, M"),
        ('ambulance = { values = { 1 = "maybe" } }', "not yes or no"),
        ('admitted = { values = { x = "2" } }', "not one of 0, 1"),
        ('sex = { values = { 9 = "F" }, missing = [9] }', "two meanings"),
        ('sex = { unit = "kg" }', "`unit` does not apply"),
        ("person = { part = 1 }", "`part` does not apply"),
        ('sbp = { from = ["A", "B"] }', "several columns"),
        ('ambulance = { from = "Admitted" }', "would both be read from"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused_before_any_record(mapped, line, message):
    with pytest.raises(InputError, match=rf"mapping\.toml: .*{message}"):
        mapped(f"[columns]\n{line}")


def test_it_overrides_only_the_keys_that_it_gives_and_is_in_no_dump(mapped):
    schema = mapped()
    assert (schema.decimal, schema.missing, mapped("missing = []").missing) == (",", ("?",), ())
    assert (schema.identity, schema.revision) == (SCHEMA.identity, SCHEMA.revision)
    assert "GENDER" not in schema.model_dump_json() + schema.to_toml()
    assert schema != mapped(MAPPING.replace("0.0113", "0.0114"))


def test_a_source_that_the_file_lacks_is_named_and_never_taken_for_absent(mapped, read, tmp_path):
    with pytest.raises(InputError, match="no column 'TEMP'; the mapping reads 'temp_f' from it"):
        read(EXPORT.replace("TEMP", "temp_f"), mapped())
    assert not absent_columns(tmp_path / "in.csv", mapped())
    checked = read(EXPORT.replace("TEMP", "T"), mapped(), absent=frozenset({"temp_f"}))
    assert np.isnan(checked.records.values[:, 0]).all()


def test_two_numbers_in_a_cell_are_named_as_the_cause(read):
    with pytest.raises(InputError, match=r'holds two numbers.*sbp = \{ from = "sbp", part = 1 \}'):
        read(
            CLEAN.replace(",120,", ",120/80,").replace(",88,", ",88/50,").replace("11.3,,", "11.3,,99/60"),
            SCHEMA,
        )


def test_further_columns_are_in_the_schemas_terms_but_an_id_is_as_written(mapped, read):
    extra = read(EXPORT, mapped(), "predict", extra=["visit", "sex", "temp_f", "DAY"]).extra
    assert {name: cells[0] for name, cells in extra.items()} == {
        "visit": "007",
        "sex": "M",
        "temp_f": "100.4",
        "DAY": "01.02.2024",
    }
    assert not read(EXPORT.replace("FALL", "x"), mapped(), "predict", extra=["visit"]).extra


def test_predictions_end_with_the_id_which_stays_text():
    out = io.BytesIO()
    write_predictions(np.full((3, 4), 0.5, np.float32), ["007", "=1+1", 'a,"b'], SCHEMA, out, header=True)
    written = pd.read_csv(io.BytesIO(out.getvalue()), dtype=str)
    assert list(written) == ["p_0", "p_1", "alone_p_0", "alone_p_1", "visit"]
    assert written["visit"].tolist() == ["007", "'=1+1", 'a,"b']
