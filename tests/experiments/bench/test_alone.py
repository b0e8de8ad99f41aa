import json
from pathlib import Path

from wardmesh.experiments.bench.learner import alone


def test_a_sorted_stream_forgets_nothing_and_a_change_is_followed(command, data, monkeypatch):
    source = alone.SOURCES["NHANES HSV-2"]._replace(columns=("race_ethnicity",), small=1000)
    monkeypatch.setattr(alone, "SOURCES", {"HSV-2": source})
    monkeypatch.setattr(alone, "WEEKS", 30)
    monkeypatch.setenv("WARDMESH_DATA", str(data))
    command("bench alone --seeds 1 --jobs 1 --out out")
    tables = json.loads(Path("out/results.json").read_text())["sections"]["alone"]["blocks"]
    gaps = {case: ours - theirs for table in tables for _, case, ours, theirs, _ in table["rows"]}
    assert gaps["sorted by race_ethnicity"] > -0.01
    assert gaps["outcomes reversed, 2,000 records on"] > -0.02
    assert gaps["1,000 records"] > -0.003
