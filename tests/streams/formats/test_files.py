import gzip
import io
import json
import re
import subprocess
import sys
import zipfile
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams.forms import CELLS, DECLARED, FORMS, frame, saved, saved_as, workbook
from tests.streams.visits import CLEAN, HEADER, ROW, ROWS, SCHEMA, as_csv, one_column, read, schema_with
from wardmesh.streams.errors import InputError
from wardmesh.streams.files import absent_columns, read_chunks
from wardmesh.streams.formats import text
from wardmesh.streams.parsing.plausibility import Held
from wardmesh.streams.records import UNLABELLED

NUMBER = one_column({"type": "number", "range": [0, 9000]})
FAHRENHEIT = one_column({"type": "number", "unit": "degF", "range": [75, 115]})
PADDING = 500_000
"""Rows of ten bytes that fill more than one chunk."""


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(tmp_path, form):
    checked = read(tmp_path, saved_as(form), schema_with(**DECLARED.get(form, {})))
    assert (as_csv(checked), checked.refused) == (CLEAN, [])


def test_a_file_without_a_header_takes_the_schemas(tmp_path):
    schema = schema_with(header=HEADER.split(","))
    for content in ("\n".join(ROWS), CLEAN, "\n".join(ROWS).replace(",", "\t"), workbook(CELLS[1:])):
        assert as_csv(read(tmp_path, content, schema)) == CLEAN


def test_a_lone_long_row_is_not_taken_for_one_with_a_last_separator(tmp_path):
    checked = read(tmp_path, HEADER + "\n11,p7,2024-01-02,36,6,3250,1,None,1,\n")
    assert (len(checked.records), len(checked.refused)) == (0, 1)


def test_columns_lined_up_with_spaces_never_shift(tmp_path):
    checked = read(tmp_path, "  x   y\n  1   1 \n222   0\n      1\n", NUMBER)
    assert (checked.records.values.tolist(), checked.refused[0].row) == ([[1], [222]], 4)


def test_another_code_page_is_named_in_the_schema(tmp_path):
    schema = one_column({"type": "category", "values": ["Łódź"]}, encoding="cp1250")
    for encoding in ("cp1250", "utf-8"):
        assert read(tmp_path, "x,y\nŁódź,1".encode(encoding), schema).records.values[0, 0] == 0


@pytest.mark.parametrize(
    ("encoding", "town"),
    [("utf-16-le", "서울특별시"), ("utf-16-be", "éèàüö"), ("utf-8", "서울"), ("cp949", "서울")],
)
def test_a_long_file_is_read_wherever_its_sample_ends(tmp_path, encoding, town):
    schema = one_column({"type": "category", "values": [town]}, encoding="cp949")
    for padding in range(9):
        content = "\ufeff" * ("16" in encoding) + "x,y" + " " * padding + "\n" + f"{town},1\n" * 11_000
        assert read(tmp_path, content.encode(encoding), schema).records.values.tolist() == [[0]] * 11_000


def test_the_first_accent_may_come_late(tmp_path):
    schema = one_column({"type": "category", "values": ["Bern", "Zürich"]})
    content = "x,y\n" + "Bern,1\n" * 20_000 + "Zürich,1\n"
    assert read(tmp_path, content.encode("cp1252"), schema).records.values[-1, 0] == 1


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [
        ('x,y\n"1,234",1\n', 1234, 1.234),
        ("x;y\n1.234;1\n", 1.234, 1234),
        ("x;y\n1,234;1\n2,5;1\n2.5;1", 1234, 1.234),
    ],
)
def test_a_number_that_reads_two_ways_needs_the_schemas_key(tmp_path, content, point, comma):
    with pytest.raises(InputError, match=r"row 2: 'x'.*set decimal"):
        read(tmp_path, content, NUMBER)
    for mark, value in ((".", point), (",", comma)):
        schema = NUMBER.model_copy(update={"decimal": mark})
        assert read(tmp_path, content, schema).records.values[0, 0] == np.float32(value)


@pytest.mark.parametrize("separator", [",", "\t", None])
def test_a_point_is_in_doubt_beside_another_columns_decimal_commas(tmp_path, separator):
    rows = [CELLS[0], *([*row[:3], "36,6", "3.250", *row[5:]] for row in CELLS[1:])]
    quoted = "\n".join((separator or "").join(f'"{cell}"' for cell in row) for row in rows)
    content = quoted if separator else workbook(rows)
    with pytest.raises(InputError, match="'birth_weight' holds a number that reads two ways"):
        read(tmp_path, content)
    assert read(tmp_path, content, schema_with(decimal=",")).records.values[:, 1].tolist() == [3250] * 3


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("table", [{"records": [ROW]}, {name: {"0": cell} for name, cell in ROW.items()}])
def test_a_table_in_one_json_object_is_not_taken_for_a_record(tmp_path, table, indent):
    with pytest.raises(InputError, match="one large JSON object"):
        read(tmp_path, json.dumps(table, indent=indent), purpose="predict")


def test_a_date_that_reads_two_ways_needs_the_schemas_key(tmp_path):
    content = CLEAN.replace("2024-01-02", "01/02/2024")
    with pytest.raises(InputError, match=r"row 2: 'intime'.*day-first"):
        read(tmp_path, content)
    assert "2024-02-01 08:15" in as_csv(read(tmp_path, content, schema_with(dates="day-first")))
    assert len(read(tmp_path, content, purpose="predict").records) == 3


def test_the_row_that_suggests_a_key_may_be_in_another_chunk(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text("x\ty\n1.234\t1\n" + "1000   \t1\n" * PADDING + "2,5\t0\n")
    with pytest.raises(InputError, match='set decimal = "," in'):
        list(read_chunks(path, NUMBER, purpose="learn"))
    first, *_, last = read_chunks(path, NUMBER.model_copy(update={"decimal": ","}), purpose="learn")
    assert first.records.values[0, 0] == 1234
    assert 0 < first.progress < last.progress == 1


def test_cells_over_several_lines_survive_the_cut_between_chunks(tmp_path):
    checked = read(tmp_path, "x,note,y\n" + '5,"one\ntwo\nthree, four, five, six",1\n' * 150_000, NUMBER)
    assert (len(checked.records), checked.refused) == (150_000, [])


def test_short_long_and_cut_rows_are_refused_by_number(tmp_path):
    content = "\n".join(
        ["Title", HEADER, ROWS[0], "", ROWS[1].replace("38.25", "38,25"), ROWS[2], ROWS[0][:30]]
    )
    checked = read(tmp_path, content)
    assert checked.records.ids.tolist() == ["11", "13"]
    assert [(one.row, one.reason) for one in checked.refused] == [
        (5, "the header has 9 cells and this row has 10"),
        (7, "the header has 9 cells and this row has 4"),
    ]
    assert "38,25" in checked.refused[0].cells["text"]
    assert "38,25" not in repr(checked.refused)
    with pytest.raises(InputError, match="row 5: the header has 9"):
        read(tmp_path, content, purpose="predict")


@pytest.mark.parametrize("notes", [('"open', "b", "c"), ('"open', "b", 'shut"')])
def test_a_stray_quote_never_swallows_rows_unseen(tmp_path, notes):
    lines = [f"{HEADER},note", *(f"{row},{note}" for row, note in zip(ROWS, notes, strict=True))]
    with pytest.raises(InputError, match="row 2: a quote"):
        read(tmp_path, "\n".join(lines) + "\n")


def test_a_prediction_is_made_for_every_row_but_no_blank_line(tmp_path):
    content = "temp,birth_weight,acuity,town,ambulance\n37,,,,\n\n,,,,\n99,x,7,Bern,maybe\n\n"
    checked = read(tmp_path, content, purpose="predict")
    assert checked.records.labels.tolist() == [UNLABELLED] * 3
    assert checked.doubtful.sum(axis=1).tolist() == [0, 0, 5]


@pytest.mark.parametrize("purpose", ["learn", "predict"])
@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("37 38 39", "3 of 3 values are outside the range 75 to 115 degF"),
        ("37 38 39 36 37 98 99", "5 of 7 values are outside"),
        ("a b c d e 98", "5 of 6 values are not numbers"),
    ],
)
def test_a_column_in_another_unit_holds_the_file(tmp_path, cells, cause, purpose):
    with pytest.raises(Held, match=f"column 'x': {cause}"):
        read(tmp_path, "x,y\n" + ",1\n".join(cells.split()) + ",1\n", FAHRENHEIT, purpose=purpose)


@pytest.mark.parametrize(
    "cells", ["37", "37 200 98", "0 " * 20, "98 " * 6 + "37 " * 5, "na " * 200 + "37 " * 5]
)
def test_slips_and_zeros_hold_nothing(tmp_path, cells):
    checked = read(tmp_path, "x,y\n" + ",1\n".join(cells.split()) + ",1\n", FAHRENHEIT)
    assert checked.quality["x"].out_of_range == sum(cell not in ("98", "na") for cell in cells.split())


def test_the_whole_file_decides_whether_it_is_held(tmp_path):
    bad, good = "37.0000,1\n", "98.0000,1\n"
    assert len(read(tmp_path, "x,y\n" + bad * PADDING + good * PADDING, FAHRENHEIT).records) == 2 * PADDING
    with pytest.raises(Held):
        read(tmp_path, "x,y\n" + good * PADDING + bad * (PADDING + 1), FAHRENHEIT)


def test_a_category_in_another_coding_holds_the_file(tmp_path):
    schema = one_column({"type": "category", "values": ["F", "M"]})
    assert read(tmp_path, "x,y\n" + "F,1\n" * 10 + "X,1\n" * 60, schema).quality["x"].unknown == 60
    with pytest.raises(Held, match="not among the schema's values"):
        read(tmp_path, "x,y\n" + "female,1\nmale,0\n" * 30, schema)


def test_an_absent_column_must_be_declared(tmp_path):
    content = CLEAN.replace("ambulance", "ambulanse")
    with pytest.raises(InputError, match="no column 'ambulance'; if 'ambulanse' is meant"):
        read(tmp_path, content)
    absent = absent_columns(tmp_path / "visits.csv", SCHEMA)
    assert read(tmp_path, content, absent=absent).quality["ambulance"].missing == 3
    assert read(tmp_path, CLEAN, absent=absent).quality["ambulance"].missing == 3


def test_the_patient_column_cannot_be_left_out(tmp_path):
    with pytest.raises(InputError, match="no column 'subject_id'"):
        read(tmp_path, CLEAN.replace("subject_id", "who"))


def test_a_table_of_ids_and_labels_is_late_labels(tmp_path):
    checked = read(tmp_path, "Stay ID;Admitted\n11.0;1\n12;\n13;maybe\n;1\n")
    assert (checked.late_labels.ids.tolist(), checked.late_labels.labels.tolist()) == (["11"], [1])
    assert (len(checked.records), [one.row for one in checked.refused]) == (0, [4, 5])


def test_json_lines_may_mix_records_late_labels_and_rubbish(tmp_path):
    sparse = {key: cell for key, cell in ROW.items() if key not in ("temp", "admitted")}
    lines = [*map(json.dumps, (sparse, {"stay_id": 11, "admitted": 0}, ROW)), '{"stay_id": 1', "[" * 5000]
    checked = read(tmp_path, "\n".join(lines))
    assert (checked.records.labels.tolist(), checked.late_labels.labels.tolist()) == ([UNLABELLED, 1], [0])
    assert [one.row for one in checked.refused] == [4, 5]


def test_extra_columns_come_as_written(tmp_path):
    checked = read(
        tmp_path, CLEAN.replace("p8", " P8").replace("Zürich,1,1", "Zürich,1,7"), extra=["Subject_ID"]
    )
    assert checked.extra["Subject_ID"].tolist() == ["P8", "p7"]
    with pytest.raises(InputError, match="no column 'site'"):
        read(tmp_path, CLEAN, extra=["site"])


def far_corner():
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(out)
    return out.getvalue()


def zipped():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("visits.csv", CLEAN)
    return out.getvalue()


UNUSABLE = {
    "is empty": lambda: b" \n",
    "no row near the top": lambda: "\n".join(ROWS),
    "are both 'temp'": lambda: CLEAN.replace("town", "Temp"),
    "cut short": lambda: gzip.compress(CLEAN.encode())[:-12],
    "damaged": lambda: saved("to_parquet")[:-40],
    "set `encoding`": lambda: CLEAN.encode() + b"\x81\x8d",
    "a line is over": lambda: CLEAN + "9" * (6 << 20),
    "old or password": lambda: b"\xd0\xcf\x11\xe0" + bytes(100),
    "no xlsx workbook": zipped,
    "not a workbook that": lambda: re.sub(rb"(PK\x01\x02..).", rb"\1d", workbook(CELLS), flags=re.DOTALL),
    "spans over": far_corner,
    "both hold records": lambda: workbook(CELLS, CELLS),
    "is nested": lambda: saved("to_parquet", frame().assign(temp=[[[36.6]]] * 3)),
    "over 20,000 columns": lambda: HEADER + ",x" * 20_000,
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_an_unusable_file_gets_its_cause_and_no_record(tmp_path, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read(tmp_path, UNUSABLE[cause]())
    message = str(caught.value)
    assert message.startswith(str(tmp_path / "visits.csv"))
    assert not any(cell in message for cell in ("36.6", "Zürich", "2024-01"))


def test_a_file_that_unpacks_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_ANY_EXPANSION_BYTES", 1 << 20)
    with pytest.raises(InputError, match="unpacks to over"):
        read(tmp_path, gzip.compress(HEADER.encode() + b"\n" * (8 << 20)))


def test_the_daemons_reading_needs_no_pandas(tmp_path):
    (tmp_path / "schema.toml").write_text(schema_with(decimal=",", dates="day-first").to_toml())
    for number, form in enumerate(("typed parquet", "xlsx", "json lines", "day first", "thousands points")):
        (tmp_path / f"{number}.data").write_bytes(saved_as(form))
    many = [f"{n},p{n},2024-01-02 08:{n % 60:02}:{n // 60:02},x,{n},1,None,1,{n % 3}" for n in range(200)]
    (tmp_path / "many.data").write_text("\n".join([HEADER, *many]))
    script = """if True:
        import pathlib, sys
        from wardmesh.streams import files
        from wardmesh.streams.sources import inbox
        from wardmesh.streams import schema
        from wardmesh.streams.sources import subscription
        for path in pathlib.Path().glob("*.data"):
            files.read_file(path, schema.Schema.load("schema.toml"), purpose="learn", absent={"temp"})
        assert "pandas" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "form", ["titles", "notes over lines", "utf-16", "gzip", "json lines", "parquet", "xlsx"]
)
def test_damage_gives_records_or_a_message(tmp_path, form):
    sound = saved_as(form)
    junk = st.binary(max_size=4) | st.sampled_from([b'"', b"\n", b",", b"\0", b"1e999", b"{", b"/13/"])

    @settings(max_examples=60)
    @given(
        st.lists(st.tuples(st.integers(0, len(sound)), junk), max_size=4),
        st.sampled_from(["learn", "predict"]),
    )
    def check(changes, purpose):
        content = bytearray(sound)
        for place, new in changes:
            content[place : place + len(new)] = new
        with suppress(InputError):
            assert not np.isinf(read(tmp_path, bytes(content), purpose=purpose).records.values).any()

    check()


def test_a_parquet_list_is_a_list_of_codes(tmp_path):
    schema = one_column({"type": "codes", "groups": {"heart": ["I50*"]}})
    content = saved("to_parquet", pd.DataFrame({"x": [["E11", "I50.9"], [], None], "y": 1}))
    np.testing.assert_array_equal(read(tmp_path, content, schema).records.values[:, 0], [1, 0, np.nan])
