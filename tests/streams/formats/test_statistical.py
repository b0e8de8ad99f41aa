import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

from tests.streams.forms import frame, packaged, saved
from tests.streams.visits import CLEAN, as_csv, one_column, read, schema_with
from wardmesh.streams.erasure import Search, erase
from wardmesh.streams.errors import InputError
from wardmesh.streams.files import read_file
from wardmesh.streams.formats import statistical
from wardmesh.streams.sources.endings import Ending, ending


def column(folder, declared, extension, cells, **options):
    content = packaged(extension, pd.DataFrame({"x": cells, "y": 1}), **options)
    return read(folder, content, one_column(declared)).records.values[:, 0]


@pytest.mark.parametrize("extension", ["dta", "sav"])
@pytest.mark.parametrize(
    ("declared", "labels", "expected"),
    [
        ({"type": "category", "values": ["F", "M"]}, {1: "M", 2: "F"}, [1, 0]),
        ({"type": "category", "values": ["1", "2"]}, {1: "M", 2: "F"}, [0, 1]),
        ({"type": "category", "values": ["1", "2"]}, {1: "none", 2: "other"}, [0, 1]),
        ({"type": "flag"}, {1: "No", 2: "Yes"}, [0, 1]),
        ({"type": "flag"}, {0: "Not known", 1: "Yes", 2: "No"}, [1, 0]),
        ({"type": "number", "range": [0, 10]}, {1: "None", 2: "7"}, [1, 2]),
    ],
)
def test_a_code_is_read_by_its_label_where_the_schema_lists_labels(
    tmp_path, extension, declared, labels, expected
):
    assert (
        list(column(tmp_path, declared, extension, [1, 2], variable_value_labels={"x": labels})) == expected
    )


def test_declared_missing_values_are_missing(tmp_path):
    number = {"type": "number", "range": [0, 1000]}
    tagged = column(tmp_path, number, "dta", [5.0, "a", "z"], missing_user_values={"x": ["a", "z"]})
    coded = column(tmp_path, number, "sav", [5, 0, 998], missing_ranges={"x": [0, {"lo": 990, "hi": 999}]})
    np.testing.assert_array_equal([tagged, coded], [[5, np.nan, np.nan]] * 2)


@pytest.mark.parametrize(
    ("extension", "shown_as", "count"),
    [
        ("dta", "%tdDD/NN/CCYY", 23460),
        ("dta", "%tcCCYY-NN-DD_HH:MM", 23460 * 86_400_000),
        ("xport", "YYMMDD10", 23460),
        ("xport", "DATETIME20", 23460 * 86_400),
        ("sav", "EDATE10", 13_930_704_000),
    ],
)
def test_a_count_that_is_shown_as_a_date_needs_no_key(tmp_path, extension, shown_as, count):
    table = frame().assign(intime=[float(count), np.nan, count])
    times = read(tmp_path, packaged(extension, table, variable_format={"intime": shown_as})).records.times
    assert list(times.astype("datetime64[s]").astype(str)) == [
        "2024-03-25T00:00:00",
        "NaT",
        "2024-03-25T00:00:00",
    ]


@pytest.mark.parametrize(
    ("extension", "options"), [("dta", {}), ("sav", {"row_compress": True}), ("xport", {})]
)
@pytest.mark.parametrize("rows", [0, 1, 6, 7])
def test_chunks_change_nothing_and_a_cut_file_is_refused(tmp_path, monkeypatch, extension, options, rows):
    table = pd.concat([frame()] * 3)[:rows].assign(stay_id=range(rows))
    content = packaged(extension, table, **options)
    monkeypatch.setattr(statistical, "_CHUNK_BYTES", 800)
    assert as_csv(read(tmp_path, content)) == as_csv(read(tmp_path, saved("to_csv", table)))
    assert ending(tmp_path / "visits.csv", schema_with())[0] is Ending.WHOLE
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path, content[:-110])


def test_a_sas_table_reads_as_pandas_reads_it_and_is_not_rewritten(data, tmp_path):
    with zipfile.ZipFile(data / "nhamcs/cdc/ed2020_sas.zip") as archive:
        path = tmp_path / archive.extract(archive.namelist()[0], tmp_path)
    columns = {"AGE": {"type": "number", "range": [0, 120]}}
    schema = one_column({}, label="ADMITHOS", id="PATCODE", columns=columns)
    with pd.read_sas(path, chunksize=500, encoding="latin-1") as chunks:
        expected = next(chunks).round()
    records = read_file(path, schema, purpose="learn").records[:500]
    np.testing.assert_array_equal([records.values[:, 0], records.labels], [expected.AGE, expected.ADMITHOS])
    with pytest.raises(InputError, match="only SAS can write"):
        erase(path, Search(schema, "1".__eq__, lambda _: False))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (gzip.compress(b"X\n\0\0\0\3"), "an R data file"),
        (b"SQLite format 3\0", "an SQLite database"),
        (b"**COMPRESSED** " * 5, "a SAS CPORT file"),
        (b"<html><table>" + CLEAN.encode(), "XML or a web page"),
        (gzip.compress(b"<stata_dta>"), "a gzipped Stata file"),
    ],
    ids=range(5),
)
def test_a_format_that_is_not_read_is_named(tmp_path, content, named):
    with pytest.raises(InputError, match=f"it is {named}"):
        read(tmp_path, content)


def test_a_line_that_is_not_json_is_refused_with_the_place(tmp_path):
    refused = read(tmp_path, '{"x": 1, "y": 1}\n{"x": 1, "y": 1,}\n', one_column({"type": "flag"})).refused
    assert [(one.row, one.reason) for one in refused] == [
        (2, "it is not valid JSON: trailing comma at character 17")
    ]
