from types import SimpleNamespace

from wardmesh.experiments.bench import examples
from wardmesh.experiments.bench.costs import mappings
from wardmesh.experiments.bench.jobs import Runner
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.plan.plan import RunOptions


def test_the_gain_from_text_is_the_difference_of_the_two_schemas(data, tmp_path, monkeypatch):
    monkeypatch.setenv("WARDMESH_DATA", str(data))
    [table] = examples.run(Bench(RunOptions(), Runner(tmp_path, 1), seeds=1, only=("complaint",))).blocks
    plain, richer, gain = ([cell.mean for cell in row[1:]] for row in table.rows)
    assert gain == [a - b for a, b in zip(richer, plain, strict=True)]
    assert min(plain) > 0.7 and gain[-1] > 0


def test_mappings_and_codes_are_timed():
    [table] = mappings.mapped(SimpleNamespace(seeds=1, options=RunOptions()), visits=500, lists=20_000).blocks
    assert [row[4] > 0 for row in table.rows] == [True, True]
