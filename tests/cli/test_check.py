import subprocess
import sys

import pytest

from tests.streams.visits import CLEAN, HEADER, SCHEMA


@pytest.fixture
def wardmesh(tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA.to_toml())

    def run(content, *words):
        (tmp_path / "a.csv").write_text(content)
        command = [sys.executable, "-m", "wardmesh.cli", *words, "a.csv"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")

    return run


CHECK = ("check", "--schema", "schema.toml")


def test_print_writes_only_the_cleaned_rows(wardmesh):
    done = wardmesh(CLEAN.replace(",", ";").replace(".", ",").upper(), *CHECK, "--print")
    assert (done.returncode, done.stdout) == (0, CLEAN)
    assert "3 records, 0 rows refused" in done.stderr


def test_the_report_names_columns_and_rows(wardmesh):
    done = wardmesh(CLEAN.replace("36.6", "98").replace("York,0,0", "York,0,\x1bno"), *CHECK)
    assert done.returncode == 0
    assert ["temp", "1", "1", "0"] in [line.split() for line in done.stdout.splitlines()]
    assert "row 3: admitted = '\\x1bno'" in done.stdout


def test_a_file_with_no_usable_row_exits_2(wardmesh):
    done = wardmesh(HEADER + "\n1,2\n", *CHECK)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "a.csv: no usable row" in done.stderr


def test_a_draft_goes_to_standard_output(wardmesh):
    assert "\ndraft = true\n" in wardmesh("age,y\n" + "30,1\n41,0\n" * 3, "schema", "draft").stdout
