from wardmesh.experiments.bench.costs import ehr
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.plan.plan import RunOptions


def test_every_part_is_measured():
    bench = Bench(RunOptions(), None, seeds=1, only=("hl7", "fhir", "cds"))
    messages, resources, calls = ehr.run(bench, count=60).blocks
    assert (messages.rows[0][0], messages.rows[0][3]) == (180, 60)
    assert [row[0] for row in calls.rows] == [9, 198] and resources.rows[0][2] == 1
