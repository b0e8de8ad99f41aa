import tomllib

import numpy as np
import pandas as pd
import pytest

from tests.streams.forms import packaged, workbook
from wardmesh.streams.draft import draft_schema
from wardmesh.streams.errors import InputError
from wardmesh.streams.files import read_file
from wardmesh.streams.parsing.measurements import MEASUREMENTS, recognise
from wardmesh.streams.schema import Schema

ROWS = 120


def table(**columns):
    filled = {name: np.resize(np.array(cells, object), ROWS) for name, cells in columns.items()}
    return pd.DataFrame(
        {"x": np.arange(ROWS) % 7 / 2, **filled, "y": np.arange(ROWS) // 7 % 2}
    ).infer_objects()


@pytest.fixture
def draft(tmp_path):
    """The text, its columns, and the file as read under it."""

    def drafted(content):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        (path := tmp_path / "in").write_bytes(content.encode() if isinstance(content, str) else content)
        written = tomllib.loads(text := draft_schema(path, "y"))
        return text, written["columns"], read_file(path, Schema.model_validate(written), purpose="learn")

    return drafted


@pytest.mark.parametrize(
    ("name", "cells", "values"),
    [
        ("v1", ["0389", "4280", "486"], ["0389", "486", "4280"]),
        ("dx", ["0389", "389", "486"], ["0389", "389", "486"]),
        ("admission_type", [1, 2, 10], ["1", "2", "10"]),
        ("v1", [1, 2], ["1", "2"]),
        ("oxygen", ["None", "Mask", "NA", "Cannula"], ["Cannula", "Mask", "None"]),
        ("protein", ["-", "+", "++"], ["+", "++", "-"]),
        ("bed", ["3A", "4A", "5A"], ["3A", "4A", "5A"]),
    ],
)
def test_codes_stay_codes(draft, name, cells, values):
    _, columns, checked = draft(table(**{name: cells}))
    assert sorted(columns[name]["values"]) == sorted(values)
    assert len(set(checked.records.values[:, 1]) & set(range(len(values)))) == len(values)


@pytest.mark.parametrize(
    ("name", "cells", "unit", "edge", "first"),
    [
        ("Temp", ["36,6 °C", "38,1 °C", "37,0°C"], "°C", 38, 36.6),
        ("triage_temperature", [98.6, 100.1, 97], "degF", 100.4, 98.6),
        ("Weight (lb)", [110, 95, 120], "lb", 110, 110),
        ("creatinine", [80, 99, 140], "µmol/L", 110, 80),
        ("glucose_mmol_l", [5.5, 7, 12], "mmol/L", 11.1, 5.5),
        ("dose", ["5 mg", "10 mg", "7.5 mg"], "mg", None, 5),
        ("hr", [1, 7, 23], None, None, 1),
    ],
)
def test_numbers_get_their_unit_and_clinical_bins(draft, name, cells, unit, edge, first):
    _, columns, checked = draft(table(**{name: cells}).drop(columns="x"))
    assert (columns[name].get("unit"), edge in columns[name].get("bins", [None])) == (unit, True)
    assert (checked.records.values[0, 0], checked.doubtful.any()) == (np.float32(first), False)


def test_clinical_bins_do_not_depend_on_the_patients(draft):
    assert draft(table(sbp=[80, 95, 70]))[1]["sbp"] == draft(table(sbp=[150, 210, 135]))[1]["sbp"]


def test_every_listed_measurement_is_a_valid_column_in_each_unit():
    for known in MEASUREMENTS:
        for scale in known.scales:
            assert known.column(scale).bins
            assert scale.unit is None or scale.is_spelt(scale.unit)
    assert [recognise(name)[0] for name in ("age_first_sex", "hr_admission_count", "pain_days")] == [None] * 3


def test_a_row_of_units_gives_them(draft):
    _, columns, checked = draft("creatinine,dose,y\nmg/dL,mg,\n" + "0.9,5,0\n4.2,6,1\n1,7,0\n" * 3)
    assert ([column["unit"] for column in columns.values()], len(checked.records)) == (["mg/dL", "mg"], 9)


def test_a_code_for_missing_is_declared_only_where_no_column_means_it(draft):
    text, _, checked = draft(table(ph=[-1, -1, 7.3, -1, 7.4], smoker=[0, 1, -1]))
    assert '"-1"]' in text
    assert (checked.quality["ph"].missing, checked.quality["smoker"].missing) == (72, 40)
    text, _, checked = draft(table(ph=[-1, 7.2, 7.3], excess=[-1, -6, 2]))
    assert "-1 is taken for missing; list it" in text
    assert checked.quality["excess"].missing == 0


def test_it_says_what_it_left_out_asks_for_the_delay_and_warns_of_a_leak(draft):
    frame = table(bp=["120/80", "88/50"], at=["08:15", "23:40"], blank=[""], hospital=[1, 2, 3])
    text, columns, _ = draft(frame.assign(left_to=frame.y.map({0: "home", 1: "morgue"})))
    assert list(columns) == ["x", "left_to"]
    for said in ("'bp': it holds two numbers", "'at': times", "'blank': it is empty", "'hospital': it names"):
        assert f"# Left out {said}" in text
    assert "WARNING: column 'left_to' alone predicts 'y'" in text
    assert "is its outcome known?" in text


def test_diagnoses_become_codes_and_complaints_text(draft):
    codes = [f"I50.{n % 10}; E{n:03}" for n in range(ROWS)]
    frame = table(
        dx1=codes, dx2=codes, complaint=[f"chest pain for {n} days" for n in range(ROWS)], diabetes=[0, 1]
    )
    text, columns, checked = draft(frame)
    assert (columns["dx1"]["type"], columns["complaint"]["type"]) == ("codes", "text")
    assert "Left out 'dx2': list it with 'dx1'" in text
    assert "I50" not in text
    assert not checked.doubtful.any()


def test_the_sheet_with_the_label_is_drafted(draft, tmp_path):
    rows = [["age", "y"], *([40 + n, n % 2] for n in range(8))]
    assert list(draft(workbook([list("abcde")] * 3, rows))[1]) == ["age"]
    with pytest.raises(InputError, match=r"sheet 'Sheet1': there is no column 'died'"):
        draft_schema(tmp_path / "in", "died")


def test_a_packages_labels_become_values_and_titles(draft):
    labels = {
        "v1": {1: "Walk-in", 2: "Ambulance", 3: "Air"},
        "v2": {1: "Yes", 2: "No"},
        "y": {0: "Alive", 1: "Dead"},
    }
    frame = table(v1=[1, 2, 3], v2=[2, 1], v3=[120, 135, 99])
    text, columns, checked = draft(
        packaged("sav", frame, variable_value_labels=labels, column_labels={"v3": "Systolic BP"})
    )
    assert (columns["v1"]["values"], columns["v2"]["type"]) == (["Walk-in", "Ambulance", "Air"], "flag")
    assert (columns["v3"]["title"], columns["v3"]["unit"]) == ("Systolic BP", "mmHg")
    assert tomllib.loads(text)["class_titles"] == {"0": "Alive", "1": "Dead"}
    assert checked.records.values[0, 1:].tolist() == [0, 0, 120]


def test_counts_of_days_are_a_time(draft):
    text, _, checked = draft(table(arrival_date=range(23460, 23490)))
    assert ('dates = "sas"' in text, str(checked.records.times[0])[:10]) == (True, "2024-03-25")


def test_any_name_and_value_stays_text(draft):
    name, values = 'a"\n# b\\\x7f', ['x"\ny = 1', "😀\\"]
    assert draft(table(**{name: values}))[1][" ".join(name.split())]["values"] == values


def test_every_name_in_the_draft_finds_its_column(draft):
    header = f',x,"Temp\n(°C)",pulse,Pulse,note,note,{"Q" * 201},y\n'
    rows = "".join(f"{n},{n % 7},{36 + n % 3},80,90,1,2,3,{n % 2}\n" for n in range(ROWS))
    text, columns, checked = draft(header + rows)
    assert (list(columns), len(checked.records), checked.doubts) == (["x", "Temp (°C)"], ROWS, {})
    assert (text.count("several columns have this name"), text.count("its name is too long")) == (3, 1)
    assert list(draft(table().to_csv())[1]) == ["x"]
    with pytest.raises(InputError, match="column 'y': several columns have this name"):
        draft("x,y,Y\n1,0,1\n")


def test_a_row_of_totals_is_no_class(draft):
    text, _, checked = draft(table().to_csv(index=False) + "178.5,57\n")
    assert ('classes = ["0", "1"]' in text, "would be refused" in text, len(checked.refused)) == (
        True,
        True,
        1,
    )
