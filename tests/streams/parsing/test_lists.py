"""`codes` and `text` columns, which become flags."""

import csv
import random
import re
import tomllib
from importlib.metadata import distribution
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams.visits import as_csv, read
from wardmesh.streams.documents import validate
from wardmesh.streams.errors import InputError
from wardmesh.streams.mapping.document import HospitalMapping
from wardmesh.streams.mapping.fitting import fitted
from wardmesh.streams.parsing.codes import plain
from wardmesh.streams.parsing.validation import check_frame, check_rows
from wardmesh.streams.schema import Flag, Schema

GROUPS = '{ heart = ["428*", "I50*"], sepsis = ["038.9", "A41.9"], stroke = ["I60-I69"], lab = ["2160-0"], '
GROUPS += 'lung = ["496"] }'
TITLES = 'title = "Diagnoses", titles = { heart = "Heart failure" }'
CODES = f'x = {{ type = "codes", groups = {GROUPS}, {TITLES} }}'
CHARLSON, ELIXHAUSER = (f'x = {{ type = "codes", groups = "{name}" }}' for name in ("charlson", "elixhauser"))
TEXT = """x = { type = "text", terms = { chest = ["chest pain", "cp"], fever = ["fever", "发烧"], \
sick = ["vomit*", "n/v"], belly = ["abd pain"], fasting = ["not eating"] } }"""


def schema_of(columns, **mapping):
    content = tomllib.loads(f'name = "s"\nlabel = "y"\nclasses = ["0", "1"]\n[columns]\n{columns}')
    return fitted(validate(Schema, content, "s.toml"), HospitalMapping.model_validate({"columns": mapping}))


def raised(schema, values):
    if np.isnan(values).all():
        return None
    return " ".join(
        name.partition(".")[2] for name, value in zip(schema.columns, values, strict=True) if value
    )


def found(schema, cell):
    """The same alone, among other rows, and in a table."""
    rows = [{"x": "I50 fever"}, {"x": cell}, {"x": None}]
    alone = check_rows(rows[1:2], schema, purpose="predict").records.values[0]
    for among in (
        check_rows(rows, schema, purpose="predict"),
        check_frame(pd.DataFrame(rows), schema, purpose="predict"),
    ):
        np.testing.assert_array_equal(among.records.values[1], alone)
    return raised(schema, alone)


@pytest.mark.parametrize(
    ("cell", "groups"),
    [
        ("I50.9", "heart"),
        ("i509; a419", "heart sepsis"),
        ("4280|0389", "heart sepsis"),
        ("38.9", "sepsis"),
        (4280.0, "heart"),
        ("496.0", "lung"),
        ("4960", ""),
        ("['I63.9', 'E11']", "stroke"),
        ("{I639,2160-0}", "stroke lab"),
        (["E11", "I50.22"], "heart"),
        ("I50.9†\xa0I64", "heart stroke"),
        ("1428 A41.91 I70 XI50", ""),
        ([], ""),
        ("", None),
        ("N/A", None),
        ("NULL, -", None),
    ],
)
def test_codes(cell, groups):
    assert found(schema_of(CODES), cell) == groups


@pytest.mark.parametrize(
    ("cell", "groups"),
    [
        ("Chest  PAIN, N/V", "chest sick"),
        ("PCP referral, feverfew, chest painting", ""),
        ("abd. pain and vomiting", "sick belly"),
        ("hit on the chest. Pain in leg", ""),
        ("denies chest pain", ""),
        ("Denies any CP or fever; vomited", "sick"),
        ("no fever, chest pain", "chest"),
        ("no fever, vomiting, or chest pain", ""),
        ("denies fever, vomiting and chest pain", ""),
        ("denies fever, vomiting, abd pain, chest pain", ""),
        ("denies fever, vomiting, +cp", "chest"),
        ("denies fever, chest pain", "chest"),
        ("no fever, vomiting, chest pain", "chest sick"),
        ("no fever but chest pain", "chest"),
        ("no fever\nchest pain", "chest"),
        ("chest pain w/o fever", "chest"),
        ("doesn't have fever", ""),
        ("negative for fever", ""),
        ("fever: no, chest pain: yes", "chest"),
        ("fever (-) vomiting (+)", "sick"),
        ("chest pain denied", ""),
        ("chest pain no fever", "chest"),
        ("chest pain free", ""),
        ("no relief of chest pain", "chest"),
        ("no chest pain yesterday. Chest pain today", "chest"),
        ("not eating", "fasting"),
        ("昨天发烧了", "fever"),
        ("n/a", None),
    ],
)
def test_text(cell, groups):
    assert found(schema_of(TEXT), cell) == groups


@pytest.mark.parametrize(
    ("cell", "icd", "groups"),
    [
        ("V43.4", None, "eci_PVD"),
        ("V434 S72.0", None, ""),
        ("V43.4", 10, ""),
        ("E878", None, "eci_FluidsLytes"),
        ("E8788 4019", None, "eci_HTN2"),
        ("E878.8", None, ""),
        ("E8788", 9, ""),
        ("42 I10", None, "eci_HTN2 eci_HIV"),
    ],
)
def test_a_code_of_both_revisions_is_settled_by_its_own_record(cell, icd, groups):
    assert found(schema_of(ELIXHAUSER, x={"icd": icd}), cell) == groups


@pytest.mark.parametrize(
    ("index", "column", "count"), [("CHARLSON", CHARLSON, 17), ("ELIXHAUSER", ELIXHAUSER, 31)]
)
@pytest.mark.parametrize("version", [9, 10])
def test_the_indices_are_quans_as_pycomorb_has_them(index, column, count, version):
    path = distribution("pycomorb").locate_file(f"pycomorb/common/{index}_QUAN.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))[-count:]
    theirs = [tuple(row[f"icd{version}_codes"].split("|")) for row in rows]
    starts = sorted(
        {start[:3].ljust(3, "5") for each in theirs for start in each} - {"497", "498", "499", "195"}
    )
    codes, rng = [f"{start}{n:02}" for start in starts for n in range(100)], random.Random(0)
    lists = [rng.sample(codes, 4) for _ in range(3000)] + [
        [code] for each in theirs for code in each if code[:3] in starts
    ]
    frame = pd.DataFrame({"x": [";".join(each) for each in lists]})
    ours = check_frame(frame, schema_of(column, x={"icd": version}), purpose="predict").records.values
    expected = [[any(code.startswith(group) for code in each) for each in lists] for group in theirs]
    assert sorted((ours.T == 1).tolist()) == sorted(expected)


def test_several_columns(tmp_path):
    schema = schema_of(
        f"{CODES}\n{TEXT.replace('x', 't', 1)}", x={"from": ["D1", "D2"], "missing": -9}, t=["A", "B"]
    )
    checked = read(tmp_path, "D1,D2,A,B,y\nI50,I64,no fever,cp,1\n-9,0389,NA,fever,0\n-9,,,NA,0\n", schema)
    assert [raised(schema, row) for row in checked.records.values] == [
        "heart stroke chest",
        "sepsis fever",
        None,
    ]


def test_only_flags_are_kept_and_they_read_back(tmp_path):
    schema = schema_of(TEXT)
    checked = read(tmp_path, "x,y\nMr Smith has a fever,1\nMrs Jones has cp,?\n,0\n", schema)
    assert set(schema.columns.values()) == {Flag()}
    [refusal] = checked.refused
    assert "Jones" not in str(refusal.cells)
    assert raised(schema, check_rows([refusal.cells], schema, purpose="predict").records.values[0]) == "chest"
    np.testing.assert_array_equal(
        read(tmp_path, as_csv(checked, schema), schema).records.values, checked.records.values
    )


def test_a_list_may_be_absent_but_not_forgotten(tmp_path):
    schema = schema_of(f'{CODES}\nage = {{ type = "number", range = [0, 120] }}')
    with pytest.raises(InputError, match="no column 'x'"):
        read(tmp_path, "age,y\n5,1\n", schema)
    values = read(tmp_path, "x,age,y\nI50,5,1\n", schema, absent=frozenset("x")).records.values
    assert np.isnan(values[0, :-1]).all()


def test_names_in_place_of_codes_hold_the_file(tmp_path):
    with pytest.raises(InputError, match="column 'x': most of its cells have no ICD"):
        read(tmp_path, "x,y\n" + "heart failure,1\n" * 9, schema_of(CHARLSON))


def test_a_score_counts_groups():
    rule = '[derived]\nn = { score = [{ column = "x.cci_MI" }, { column = "x.cci_HIV", points = 6 }] }'
    schema = schema_of(f'{CHARLSON}\nn = {{ type = "number", range = [0, 9] }}\n{rule}')
    assert check_rows([{"x": "I21.4 B20"}], schema, purpose="predict").records.values[0, -1] == 7
    assert Schema.model_validate(tomllib.loads(schema.to_toml())).model_dump() == schema.model_dump()


@pytest.mark.parametrize("column", [CODES, CHARLSON, TEXT])
def test_the_schema_is_written_and_stored_as_it_was_read(column):
    schema = schema_of(column)
    assert tomllib.loads(schema.to_toml())["columns"] == tomllib.loads(column)
    assert Schema.model_validate_json(schema.model_dump_json()) == schema


def test_groups_are_part_of_the_revision_and_titles_are_not():
    schema, other = schema_of(CODES), schema_of(CODES.replace("428*", "429*"))
    assert schema.revision != other.revision
    assert schema.conflicts(other) == ["column 'x.heart' has other codes or terms"]
    assert schema.title_of("x.heart") == "Diagnoses: Heart failure"
    assert schema_of(CODES.replace("Diagnoses", "Diagnosen")).revision == schema.revision


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ('x = { type = "code" }', "give it a type: .*codes, text"),
        ('x = { type = "codes" }', "give groups"),
        ('x = { type = "codes", groups = "carlson" }', '"charlson"'),
        ('x = { type = "codes", groups = { a = ["I5*0"] } }', "is no code"),
        ('x = { type = "codes", groups = { a = ["C90-D10"] } }', "split it"),
        ('x = { type = "text", term = { a = ["b"] } }', "columns.x.term: .*did you mean 'terms'"),
        ('x = { type = "text", terms = { a = ["*"] } }', "is no term"),
        ('x = { type = "category", values = ["1"], titles = { 2 = "Two" } }', "'2' is none of its values"),
        (f'{TEXT}\n"x.fever" = {{ type = "flag" }}', "both a column and a group"),
        (TEXT.replace("x", "y", 1), "the label 'y' is also under"),
    ],
)
def test_mistakes_in_the_schema(column, message):
    with pytest.raises(InputError, match=message):
        schema_of(column)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.none() | st.text("aB19.-_ ;/é", max_size=24), max_size=80))
def test_the_quick_way_agrees_with_splitting_each_cell(cells):
    starts = ["".join(letters) for size in (1, 2, 3) for letters in product("AB19", repeat=size)]
    schema = schema_of(f"x = {{ type = 'codes', groups = {[f'{start}*' for start in starts]} }}")
    frame = pd.DataFrame({"x": pd.Series(["9", *cells], dtype="str")})[1:]
    for _ in range(2):  # The second time, the codes are in the hash table.
        values = check_frame(frame, schema, purpose="predict").records.values
        for cell, row in zip(cells, values, strict=True):
            codes = [
                plain(code)
                for code in re.findall(r"[\w.-]+", cell or "", re.ASCII)
                if code.upper() not in (".A", ".B")
            ]
            assert (row == 1).tolist() == [any(code.startswith(start) for code in codes) for start in starts]
