import gzip
import io
import json
import random
import zipfile
from base64 import b64decode

import msgpack
import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pyreadstat
import pytest

from tests.streams.forms import CELLS, DECLARED, FORMS, frame, packaged, saved, saved_as, workbook
from tests.streams.visits import CLEAN, HEADER, ROW, ROWS, SCHEMA, as_csv, read, schema_with
from wardmesh.streams.erasure import Search, erase, find
from wardmesh.streams.errors import InputError
from wardmesh.streams.files import read_file
from wardmesh.streams.mapping.document import HospitalMapping
from wardmesh.streams.sources.inbox import Inbox
from wardmesh.streams.sources.messages import check_messages


def search(patient, schema=SCHEMA):
    return Search(schema, patient.__eq__, lambda _: False)


@pytest.fixture
def erased(tmp_path):
    def without(patient, content, schema=SCHEMA):
        path = tmp_path / "file"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return erase(path, search(patient, schema)), path

    return without


def unpacked(path):
    content = path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    if content.startswith(b"PAR1"):
        return str(pq.read_table(path).columns).encode()
    return (gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content).replace(b"\0", b"")


@pytest.mark.parametrize("form", FORMS)
def test_in_every_form_the_patient_goes_and_the_others_stay(erased, form):
    content = saved_as(form)
    assert erased("nobody", content)[1].read_bytes() == content
    found, path = erased("p8", content)
    assert (found.rows, found.doubts) == (1, [])
    assert not [each for each in (b"p8", b"P8", b"New York") if each in unpacked(path)]
    if form == "separator after rows":  # It takes more than two rows to read this.
        assert path.read_bytes() == b"".join(line for line in content.splitlines(True) if b"p8" not in line)
    else:
        checked = read_file(path, schema_with(**DECLARED.get(form, {})), purpose="learn")
        assert (
            as_csv(checked).splitlines() == as_csv(read(path.parent, CLEAN.replace(ROWS[1], ""))).splitlines()
        )


@pytest.mark.parametrize("seed", range(20))
def test_every_byte_of_the_other_rows_stays(erased, seed):
    rng = random.Random(seed)
    end, separator = rng.choice(["\n", "\r\n", "\r"]), rng.choice(",;\t")
    encoding = rng.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"])
    notes = ["", "7", f'"a{separator}{end}""b"""', "Zürich", '2" cut']
    patients = [rng.choice(["7", "007", '"7"', "7.0", "17", "70", "8"]) for _ in range(30)]
    rows = [
        f"{n}{separator}{p}{separator}7{separator}{rng.choice(notes)}{end}" for n, p in enumerate(patients)
    ]
    head = separator.join(["stay_id", "Subject ID", "temp", "note"]) + end
    others = [row for row, patient in zip(rows, patients, strict=True) if patient in ("17", "70", "8")]
    found, path = erased("7", "".join([head, *rows]).encode(encoding))
    assert (found.rows, found.doubts) == (30 - len(others), [])
    assert path.read_bytes() == "".join([head, *others]).encode(encoding)


def test_a_stray_quote_takes_no_other_row_with_it(erased):
    broken = ROWS[0].replace("Zürich", '"Zürich')
    assert erased("p7", "\n".join([HEADER, broken, *ROWS[1:]]))[1].read_text() == f"{HEADER}\n{ROWS[1]}\n"
    assert erased("p8", "\n".join([HEADER, broken, *ROWS[1:]]))[1].read_text().split("\n")[1:] == [
        broken,
        ROWS[2],
    ]


def test_refused_rows_and_undecodable_messages_lose_only_the_patient(tmp_path):
    theirs, other = ROW | {"subject_id": 7, "temp": 41.25}, ROW | {"stay_id": 7, "subject_id": 8}
    messages = [
        json.dumps([theirs | {"admitted": "?!"}, other | {"admitted": "?!"}]).encode(),
        json.dumps([other, theirs, other]).encode()[:-20],
        msgpack.packb(theirs)[:-5],
        msgpack.packb([theirs, other, theirs])[:-5],
        b"\xc1 noise",
    ]
    path = Inbox(tmp_path).quarantine_rows("feed", check_messages(messages, SCHEMA, frozenset()).refused)
    before = path.read_text().splitlines()
    assert erase(path, search("7")).rows == 5
    kept = path.read_text().splitlines()
    assert (len(kept), kept[0], kept[3]) == (4, before[1], before[5])
    assert b64decode(json.loads(kept[2])["base64"])[1:] == msgpack.packb(other)
    message = b64decode(json.loads(kept[1])["base64"])
    assert (message.count(b'"subject_id": 8'), message.count(b"41.25")) == (2, 0)


def test_a_name_under_an_unknown_heading_is_told_and_never_erased(erased):
    for content in (
        CLEAN.replace("subject_id", "mrn"),
        "\n".join(ROWS),
        json.dumps({"rows": [ROW]}, indent=1),
    ):
        found, path = erased("p7", content)
        assert found.doubts or found.rows
        assert found.rows or path.read_text() == content
    assert not erased("p9", "\n".join(ROWS))[0].doubts


def test_a_late_label_is_known_by_the_id_of_the_patients_record(tmp_path):
    (visits := tmp_path / "visits.csv").write_text(CLEAN)
    (labels := tmp_path / "labels.csv").write_text("stay_id,admitted\n11,1\n12,0\n13,1\n")
    find(visits, looking := search("p7"))
    assert erase(labels, looking).rows == 2
    assert labels.read_text() == "stay_id,admitted\n12,0\n"


def test_a_parquet_dictionary_forgets_too_and_the_types_stay(erased):
    table = frame().astype({"subject_id": "category", "town": "category"})
    _, path = erased("p8", saved("to_parquet", table, compression=None))
    assert b"p8" not in path.read_bytes()
    assert list(pd.read_parquet(path).dtypes.astype(str)) == list(table.dtypes.astype(str))


def test_every_sheet_is_searched_and_merged_cells_count(erased):
    book = openpyxl.load_workbook(io.BytesIO(workbook([CELLS[0], CELLS[1], CELLS[3], CELLS[2]], CELLS)))
    book.worksheets[1].merge_cells("B2:B3")
    book.save(content := io.BytesIO())
    found, path = erased("p7", content.getvalue())
    sheets = openpyxl.load_workbook(io.BytesIO(path.read_bytes())).worksheets[1:]
    assert found.rows == 4
    assert [[list(row) for row in sheet.values if any(row)] for sheet in sheets] == [[CELLS[0], CELLS[2]]] * 2


@pytest.mark.parametrize(
    "content", [b"%PDF\0\1\2", gzip.compress(CLEAN.encode())[:-9], b"PAR1p7", b"PK\3\4p7"], ids=range(4)
)
def test_a_file_that_cannot_be_searched_says_so_and_stays(erased, tmp_path, content):
    with pytest.raises(InputError, match="format that wardmesh does not read"):
        erased("p7", content)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_a_file_that_is_being_written_is_not_replaced(tmp_path):
    (path := tmp_path / "visits.csv").write_text(CLEAN)
    with path.open("a"), pytest.raises(InputError, match="is writing"):
        erase(path, search("p7"))
    assert [each.read_text() for each in tmp_path.iterdir()] == [CLEAN]


def test_a_workbook_is_searched_as_the_node_read_it(erased):
    found, path = erased(
        "p8", workbook([CELLS[0], CELLS[1], [c.replace("p8", "p_x0038_") for c in CELLS[2]]])
    )
    assert found.rows == 1
    assert b"_x0038_" not in unpacked(path)


@pytest.mark.parametrize(
    ("extension", "code", "options"),
    [("dta", "a", {"missing_user_values": {"temp": ["a"]}}), ("sav", 99, {"missing_ranges": {"temp": [99]}})],
)
def test_a_packages_file_keeps_its_labels_and_kinds_of_missing(erased, extension, code, options):
    labels = {"acuity": {1: "now", 3: "later"}, "temp": {code: "refused"}}
    table = frame().assign(temp=[36.6, 38.25, code])
    _, path = erased(
        "p8",
        packaged(extension, table, variable_value_labels=labels, column_labels={"temp": "°C"}, **options),
    )
    kept, about = getattr(pyreadstat, f"read_{extension}")(path, user_missing=True)
    assert (list(kept.temp), list(kept.intime)) == ([36.6, code], list(table.intime[::2]))
    assert (about.variable_value_labels, about.column_names_to_labels["temp"]) == (labels, "°C")
    assert np.isnan(read_file(path, SCHEMA, purpose="learn").records.values[1, 0])


@pytest.mark.parametrize("method", ["to_csv", "to_excel", "to_stata"])
def test_the_patient_is_found_under_the_hospitals_own_name(erased, method):
    schema = SCHEMA.mapped(HospitalMapping.model_validate({"columns": {"subject_id": {"from": "MRN"}}}))
    assert erased("p7", saved(method, frame().rename(columns={"subject_id": "MRN"})), schema)[0].rows == 2


def test_a_stata_file_may_have_an_empty_column_and_labels_that_no_row_uses(erased):
    labels = {"acuity": {1: "now", 2_147_483_622: "refused"}}
    _, path = erased(
        "p8", saved("to_stata", frame().assign(lactate=np.nan), value_labels=labels, version=118)
    )
    assert pyreadstat.read_dta(path)[1].variable_value_labels == {"acuity": {1: "now", "a": "refused"}}
