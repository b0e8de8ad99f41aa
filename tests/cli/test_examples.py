"""Published files, as they come, through `simulate` with the example schemas."""

import json
from pathlib import Path

from tests.node.cluster import wardmesh

EXAMPLES = Path(__file__).parents[2] / "examples"


def simulated(out, schema, *options):
    wardmesh("simulate", "--schema", EXAMPLES / f"{schema}.toml", *options, "--batches", 2, "--out", out)
    return json.loads((out / "results.json").read_text())["sites"]


def test_two_korean_departments(data, tmp_path):
    sites = simulated(tmp_path, "ktas", "--data", data / "ktas/data.csv", "--split", "by:Group")
    assert list(sites) == ["1", "2"]
    assert all(site["mesh"]["auroc"] > 0.7 for site in sites.values())


def test_four_heart_disease_hospitals(data, tmp_path):
    files = sorted((data / "heart-disease").glob("*.data"))
    sites = simulated(tmp_path, "heart-disease", *(word for file in files for word in ("--site", file)))
    assert list(sites) == [file.stem for file in files]
    assert all(site["mesh"]["auroc"] > 0.7 for site in sites.values())
