"""Files that could pass for something else: each is read rightly or held."""

import io
import json
import tomllib
from datetime import UTC, date, datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from tests.streams.visits import one_column, read
from wardmesh.streams.draft import draft_schema
from wardmesh.streams.errors import InputError
from wardmesh.streams.parsing.plausibility import Held
from wardmesh.streams.parsing.validation import check_frame, check_rows
from wardmesh.streams.schema import Schema
from wardmesh.streams.sources.messages import check_messages


def number(high, **keys):
    return {"type": "number", "range": [0, high], **keys}


def sheet(rows, formats=(), merged=(), epoch=None):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.epoch = epoch or book.epoch
    for row in rows:
        book.active.append(row)
    for place, code in dict(formats).items():
        book.active[place].number_format = code
    for span in merged:
        book.active.merge_cells(span)
    book.save(out)
    return out.getvalue()


def drafted(folder, content):
    (folder / "in.csv").write_text(content)
    return Schema.model_validate(tomllib.loads(draft_schema(folder / "in.csv", "y")))


@pytest.mark.parametrize(
    ("cell", "code", "column", "value"),
    [
        (0.98, "0%", number(100, unit="%"), 98),
        (0.97125, "0.0%;[Red]-0.0%", number(5000, unit="percent"), 97.125),
        (0.98, "0.00%", number(100), 98),
        (0.21, "0%", number(1), 0.21),
        (98, '0"%"', number(100, unit="%"), 98),
        (98, r"0\%", number(100, unit="%"), 98),
        (0.98, "0%", number(100, unit="kg"), np.nan),
    ],
)
def test_a_percent_cell_reads_as_it_is_shown(tmp_path, cell, code, column, value):
    checked = read(tmp_path, sheet([["x", "y"], [cell, 1]], {"A2": code}), one_column(column))
    np.testing.assert_equal(checked.records.values[0, 0], np.float32(value))


def test_fractions_in_a_column_of_percentages_hold_the_file(tmp_path):
    content = "x,y\n0.98,0\n0.85,1\n1,0\n"
    with pytest.raises(Held, match="3 of 3 values are 1 or less"):
        read(tmp_path, content, one_column(number(100, unit="%", bins=[88, 92])))
    assert len(read(tmp_path, content, one_column(number(100, unit="%", bins=[1, 2]))).records) == 3


@pytest.mark.parametrize("purpose", ["learn", "predict"])
@pytest.mark.parametrize(
    ("unit", "same", "other"),
    [
        ("µmol/L", "umol/l", "mg/dL"),
        ("µmol/L", "(micromoles per litre)", "Creatinine [mmol/L]"),
        ("ng/mL", "µg/L", "ng/L"),
        ("10^9/L", "K/µL", "/mm3"),
        ("degC", "°C", "°F"),
        ("/min", "bpm", "/s"),
        ("years", "Age at arrival", "months"),
        ("kg", "in kg", "lbs"),
        ("%", "percent", "mmol/mol"),
    ],
)
def test_a_row_of_units_must_agree_with_the_schema(tmp_path, purpose, unit, same, other):
    schema = one_column(number(2000, unit=unit), id="visit")
    content = "visit,x,y\nid,{},0/1\n1,4.2,1\n"
    assert read(tmp_path, content.format(same), schema, purpose=purpose).records.values[-1, 0] > 4
    with pytest.raises(Held, match=f"column 'x': row 2 gives its unit as .*the schema says {unit[0]}"):
        read(tmp_path, content.format(other), schema, purpose=purpose)


def test_a_merged_cell_gives_its_value_to_each_of_its_rows(tmp_path):
    rows = [["mrn", "x", "y"], [None, "years"], ["a", 50, 0], [None, None, 1], [None, 52, 0], ["b", 60, 1]]
    content = sheet(
        [*rows, [None, 61], [None, 70, 0]], merged=["A1:A2", "C1:C2", "A3:A5", "B3:B4", "A6:A7", "C6:C7"]
    )
    checked = read(tmp_path, content, one_column(number(120, unit="years"), patient="mrn"))
    assert checked.records.patients.tolist() == ["a", "a", "a", "b", "b", ""]
    assert checked.records.values[:, 0].tolist() == [50, 50, 52, 60, 61, 70]
    assert (checked.records.labels.tolist(), checked.refused) == ([0, 1, 0, 1, 1, 0], [])


@pytest.mark.parametrize("epoch", [None, CALENDAR_MAC_1904])
def test_a_workbooks_dates_need_no_declaration(tmp_path, epoch):
    rows = [["t", "x", "y"], [datetime(2024, 2, 1, 8, 15), 1, True], [date(2024, 1, 2), "#DIV/0!", False]]
    records = read(tmp_path, sheet(rows, epoch=epoch), one_column(number(9), time="t")).records
    assert records.times.tolist() == [datetime(2024, 2, 1, 8, 15), datetime(2024, 1, 2)]
    assert records.labels.tolist() == [1, 0]


LAST_YEAR = datetime.now(UTC).replace(tzinfo=None, hour=0, minute=0, second=0, microsecond=0) - timedelta(365)


@pytest.mark.parametrize(
    ("dates", "start", "step"),
    [
        ("sas", 1960, timedelta(days=1)),
        ("sas", 1960, timedelta(seconds=1)),
        ("stata", 1960, timedelta(milliseconds=1)),
        ("days", 1970, timedelta(days=1)),
    ],
)
def test_a_count_from_another_day_needs_the_schemas_key(tmp_path, dates, start, step):
    content = f"t,x,y\n{(LAST_YEAR - datetime(start, 1, 1)) // step},1,1\n"
    with pytest.raises(InputError, match=r"'t' holds a date that reads two ways.*set dates.*(sas|days)"):
        read(tmp_path, content, one_column(number(9), time="t"))
    checked = read(tmp_path, content, one_column(number(9), time="t", dates=dates))
    assert checked.records.times.tolist() == [LAST_YEAR]


def test_seconds_that_fit_both_unix_and_sas_need_the_schemas_key(tmp_path):
    content = "t,x,y\n1711377000,1,1\n"
    with pytest.raises(InputError, match="reads two ways"):
        read(tmp_path, content, one_column(number(9), time="t"))
    for dates, year in (("seconds", 2024), ("sas", 2014)):
        checked = read(tmp_path, content, one_column(number(9), time="t", dates=dates))
        assert checked.records.times[0].item().year == year


LAB = one_column(number(2000, unit="mg/dL", bins=[70, 180, 400]), id="visit")


@pytest.mark.parametrize(
    ("cell", "place"),
    [
        *((cell, 0) for cell in ("<0.01", "< 70", "<=70", "≤0,5", "<100", "<0", "less than 20 mg/dL")),
        *((cell, 3) for cell in (">500", "> 400", ">=400", "≥500mg/dL", ">300", ">2000", ">5000", "＞500")),
    ],
)
def test_a_censored_value_is_in_the_outermost_bin_by_every_route(tmp_path, cell, place):
    rows = [{"visit": n, "x": cell, "y": 1} for n in range(6)]
    for checked in (
        read(tmp_path, pd.DataFrame(rows).to_csv(), LAB),
        check_frame(pd.DataFrame(rows), LAB, purpose="predict"),
        check_messages([json.dumps(rows).encode()], LAB, frozenset()),
        check_rows(rows[:1], LAB, purpose="predict"),
    ):
        assert not checked.doubtful.any()
        assert set(np.searchsorted([70, 180, 400], checked.records.values[:, 0], "right")) == {place}


@pytest.mark.parametrize("cell", ["<5000", ">-1", "<", "<>5", ">high"])
def test_a_limit_that_says_nothing_is_no_value(cell):
    assert check_rows([{"x": cell}], LAB, purpose="predict").doubtful.all()


def test_a_draft_tells_censored_values_from_bands(tmp_path):
    cells = zip(["<0.01"] * 6 + ["2.4", "0.3"], ["<18", ">65", ">65", "18-65"] * 2, strict=True)
    content = "troponin,age,spo2,y\n" + "".join(
        f"{t},{a},{90 + n}%,{n % 2}\n" for n, (t, a) in enumerate(cells)
    )
    schema = drafted(tmp_path, content)
    assert [column.type for column in schema.columns.values()] == ["number", "category", "number"]
    assert schema.columns["spo2"].unit == "%"
    assert not read(tmp_path, content, schema).doubtful.any()


def test_a_draft_declares_what_the_whole_file_shows(tmp_path):
    rows = "seen\tweight\ty\n" + "01/02/2024\t3.200\t0\n02/02/2024\t2.950\t1\n" * 2
    schema = drafted(tmp_path, content := rows + "25/02/2024\t950,5\t0\n")
    assert (schema.decimal, schema.dates) == (",", "day-first")
    assert read(tmp_path, content, schema).records.values[:2, 0].tolist() == [3200, 2950]
    schema = drafted(tmp_path, rows)
    assert (schema.decimal, schema.dates) == (None, None)
    assert draft_schema(tmp_path / "in.csv", "y").count("the file does not say which") == 2


@pytest.mark.parametrize(
    ("labels", "classes", "cause"),
    [
        ("....", "01", "is blank in every row"),
        ("1....1..", "01", "is blank in 6 of 8 rows and never '0'"),
        ("0" * 90 + "...", "01", "never '1'"),
        ("01" * 50 + "....", "012", "never '2'"),
        ("01" + "." * 20, "01", None),
        ("0" * 30, "01", None),
        ("0" * 30 + ".", "01", None),
        ("012" * 10 + "...", "012345", None),
    ],
)
def test_an_outcome_that_is_blank_for_a_class_holds_a_file_without_ids(tmp_path, labels, classes, cause):
    content = "visit,x,y\n" + "".join(f"{n},5,{label.strip('.')}\n" for n, label in enumerate(labels))
    schema = one_column(number(9), classes=list(classes))
    for passing in ({"purpose": "predict"}, {"schema": schema.model_copy(update={"id": "visit"})}):
        assert len(read(tmp_path, content, **{"schema": schema} | passing).records) == len(labels)
    if cause:
        with pytest.raises(Held, match=f"column 'y'.*{cause}"):
            read(tmp_path, content, schema)
    else:
        assert len(read(tmp_path, content, schema).records) == len(labels)


def test_a_category_that_is_nearly_all_unknown_holds_the_file(tmp_path):
    schema = one_column({"type": "category", "values": ["F", "M"]})
    with pytest.raises(Held, match="595 of 600 values are not among"):
        read(tmp_path, "x,y\n" + "F,0\n" * 5 + "2,1\n" * 595, schema)
    for rest in ("2,1\n" * 40, "other,1\n" * 595):
        assert read(tmp_path, "x,y\n" + "F,0\n" * 5 + rest, schema).records
