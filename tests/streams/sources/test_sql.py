"""Running a query: what comes back, what it cannot do, and how it fails."""

import socket
import threading
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from tests.hospital import Hospital, ago, query_in_this_process
from wardmesh.streams.checked import Checked
from wardmesh.streams.documents import validate
from wardmesh.streams.errors import InputError
from wardmesh.streams.schema import Schema
from wardmesh.streams.sources import query
from wardmesh.streams.sources.results import read_result
from wardmesh.streams.sources.sql import QueryFailed, SqlSettings, fetch

on_postgres = pytest.mark.parametrize("hospital", ["postgresql"], indirect=True)
on_sqlite = pytest.mark.parametrize("hospital", ["sqlite"], indirect=True)


@pytest.fixture
def run(hospital, monkeypatch, tmp_path):
    """Returns the rows and the cursor."""
    query_in_this_process(monkeypatch)

    def run(text, cursor=None, **settings):
        settings = SqlSettings(**hospital.settings | {"query": text, "watermark": None} | settings)
        with closing(fetch(settings, tmp_path, cursor)) as result:
            blocks = result.blocks(range(len(result.names)))
            return [row for block in blocks for row in zip(*block.values(), strict=True)], result.cursor

    return run


@pytest.mark.parametrize(
    "text",
    [
        "DELETE FROM visits",
        "DELETE FROM visits RETURNING *",
        "SELECT 1; DELETE FROM visits",
        "SELECT 1) AS one; COMMIT; DELETE FROM visits; COMMIT; SELECT * FROM (SELECT 1",
        "WITH gone AS (DELETE FROM visits RETURNING *) SELECT * FROM gone",
        "SELECT * INTO copied FROM visits",
        "SELECT wipe()",
        "SELECT set_config('transaction_read_only', 'off', false), wipe()",
    ],
)
def test_a_query_cannot_write(hospital, run, text):
    hospital.add(1)
    if hospital.postgres:
        hospital.execute(
            "CREATE FUNCTION wipe() RETURNS int AS 'DELETE FROM visits RETURNING 1' LANGUAGE sql"
        )
    with pytest.raises(QueryFailed):
        run(text)
    assert hospital.execute("SELECT count(*) FROM visits") == [(1,)]


def test_a_query_may_be_written_as_in_an_editor(hospital, run, tmp_path):
    hospital.add(1)
    text = "-- see :this; 100%\r\nWITH v AS (SELECT * FROM visits)\r\n"
    text += "SELECT ' :a::b?', '%;' FROM v ORDER BY 1; -- end\r\n"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "visits.sql").write_text(text, encoding)
        assert run(None, query_file="visits.sql")[0] == [(" :a::b?", "%;")]


@on_postgres
def test_its_types_are_read_as_a_file_would_have_them(hospital, tmp_path):
    columns = {"dose": {"type": "number", "range": (0, 5000)}, "ill": {"type": "flag"}}
    columns["ward"] = {"type": "category", "values": ("7", "ICU")}
    schema = Schema(
        name="t", label="y", classes=("0", "1"), id="id", patient="who", time="at", columns=columns
    )
    text = """SELECT 123456789012345678901234::numeric AS id,
        'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid AS who,
        '2024-10-27 02:30+02'::timestamptz AS at, 1.234::numeric AS dose, true AS ill, 'ICU'::char(6) AS ward,
        true AS y, '{"a": [1]}'::jsonb AS unused
        UNION ALL SELECT 123.000, NULL, '2024-10-27 02:30+01', 'NaN', NULL, '7', false, NULL"""
    url = hospital.settings["url"] + "?options=-c timezone=Europe/Berlin"
    settings = SqlSettings(**hospital.settings | {"url": url, "query": text, "watermark": "AT"})
    with closing(fetch(settings, tmp_path)) as result:
        records = Checked.concat(list(read_result(result, schema, frozenset(), False))).records
    assert list(records.ids) == ["123456789012345678901234", "123"]
    assert list(records.patients) == ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", ""]
    assert list(records.times) == [np.datetime64("2024-10-27T00:30"), np.datetime64("2024-10-27T01:30")]
    np.testing.assert_array_equal(records.values, np.float32([[1.234, 1, 1], [np.nan, np.nan, 0]]))
    assert list(records.labels) == [1, 0]


def test_a_counter_is_a_watermark_too(hospital, run):
    hospital.add(*range(10))
    text, settings = "SELECT visit FROM visits", {"watermark": "visit", "overlap": 2}
    rows, cursor = run(text, run(text, **settings)[1], **settings)
    assert rows == [(2**62 + serial,) for serial in (7, 8, 9)]
    assert len(run(text + " WHERE 1 = 1", cursor, **settings)[0]) == 10


@on_postgres
@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Pacific/Pago_Pago"])
@pytest.mark.parametrize("mark", ["changed", "changed AT TIME ZONE 'UTC'", "changed::date", "changed::text"])
def test_no_time_zone_hides_a_row(hospital, run, zone, mark):
    text = f'SELECT serial, {mark} AS "Last Change" FROM visits'
    settings = {"watermark": "last change", "url": f"{hospital.settings['url']}?options=-c timezone={zone}"}
    hospital.add(1, changed=ago(30))
    hospital.add(2, changed=ago(2))
    cursor = run(text, **settings)[1]
    hospital.add(3, changed=ago(2) - timedelta(hours=23))
    assert [row[0] for row in run(text, cursor, **settings)[0]] == [2, 3]


@on_sqlite
@pytest.mark.parametrize("cells", ["'31/01/2024'", "'2024-01-31' UNION SELECT 5", "x'00'"])
def test_a_watermark_without_an_order_is_refused(run, cells):
    with pytest.raises(QueryFailed, match="'at' must hold only times"):
        run(f"SELECT NULL AS at UNION SELECT {cells}", watermark="at")
    with pytest.raises(QueryFailed, match="must have one column 'when'"):
        run("SELECT 1 AS at", watermark="when")


@on_postgres
def test_no_message_holds_a_record_or_the_password(hospital, run):
    hospital.add(1, sex="Jane Doe")
    with pytest.raises(QueryFailed, match="InvalidTextRepresentation") as failed:
        run("SELECT sex::int FROM visits")
    assert "Jane" not in str(failed.value) and "Jane" in failed.value.detail
    Path(hospital.settings["password_file"]).write_text("owner")
    with pytest.raises(QueryFailed, match=r'authentication failed for user "\*\*\*"'):
        run("SELECT 1")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:s3cret@db/ehr",
        "postgresql://me@site:s3/cret@db/ehr",
        "postgresql://db/ehr?user=me&password=s3cret",
        "mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Ds3cret",
    ],
)
def test_a_password_in_the_url_is_refused_and_not_shown(url):
    with pytest.raises(InputError, match="password_file") as refused:
        validate(SqlSettings, {"url": url, "query": "SELECT 1"}, "node.toml")
    assert "s3" not in str(refused.value)


def test_another_machine_must_prove_its_name_unless_the_url_says_otherwise():
    modes = {"db.example/ehr": "verify-full", "/ehr?host=db.example": "verify-full", "localhost/ehr": None}
    modes |= {"db.example/ehr?sslmode=require": "require", "/ehr": None}
    assert {url: query.address(f"postgresql://me@{url}", None).query.get("sslmode") for url in modes} == modes


@on_sqlite
def test_a_mistyped_path_makes_no_database(run, tmp_path):
    with pytest.raises(QueryFailed, match="unable to open"):
        run("SELECT 1", url=f"sqlite:///{tmp_path}/other.db")
    assert not (tmp_path / "other.db").exists()


def test_a_server_that_never_answers_is_given_up(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://me@127.0.0.1:{silent.getsockname()[1]}/ehr"
        with pytest.raises(QueryFailed, match=r"silent for 0\.5s"):
            fetch(SqlSettings(url=url, query="SELECT 1", timeout=0.5), tmp_path)
        stopping = threading.Event()
        threading.Timer(0.2, stopping.set).start()
        with pytest.raises(QueryFailed, match="ended"):
            fetch(SqlSettings(url=url, query="SELECT 1"), tmp_path, stopping=stopping)
    assert not list(tmp_path.iterdir())


def test_a_relative_path_starts_at_the_nodes_folder(tmp_path):
    Hospital(tmp_path).add(*range(query.BLOCK_ROWS + 1))
    with closing(
        fetch(SqlSettings(url="sqlite:///ehr.db", query="SELECT serial FROM visits"), tmp_path)
    ) as result:
        assert [len(block[0]) for block in result.blocks([0])] == [query.BLOCK_ROWS, 1]
