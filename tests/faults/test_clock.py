import time

import pytest

from wardmesh.experiments.faults.visits import visits
from wardmesh.node.folder import Setup
from wardmesh.node.store.intake import Intake
from wardmesh.node.worker import Worker


@pytest.mark.parametrize("jump_s", [3e7, -3e7])
def test_records_from_before_a_jump_and_just_after_it_wait_alike(cluster, tmp_path, monkeypatch, jump_s):
    (node,) = cluster.make("node", every=1e9)
    setup, true_time = Setup.load(node.path), time.time
    worker = Worker(setup)
    with worker.engine.database as database:
        for serial in range(2):
            visits(serial, 1).to_csv(tmp_path / "visits.csv")
            Intake(database, setup).store_file(tmp_path / "visits.csv", time.time(), lambda _: None)
            monkeypatch.setattr(time, "time", lambda: true_time() + jump_s)
        worker.turn([], [])
        assert (
            database.rows("SELECT arrived, due FROM records")
            == [pytest.approx([time.time()] * 2, abs=300)] * 2
        )
