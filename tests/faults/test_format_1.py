"""Every later version must open this folder, which real daemons made. Its patients and keys are made up."""

import io
import shutil
import time
from pathlib import Path

import pandas as pd

from tests.node.cluster import wardmesh
from wardmesh.experiments.faults.visits import visits
from wardmesh.node.runtime import schedule
from wardmesh.node.runtime.engine import Engine
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.status import read_status
from wardmesh.node.store.intake.intake import Intake


def test_a_format_1_folder_predicts_as_it_did_and_goes_on(tmp_path):
    folder, file = tmp_path / "old", tmp_path / "visits.csv"
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), folder)
    (folder / "node.key").chmod(0o600)
    visits(5000, 20).to_csv(file, index=False)
    predicted = pd.read_csv(io.StringIO(wardmesh("predict", folder, file).stdout))
    assert predicted.pop("visit").tolist() == pd.read_csv(file)["visit"].tolist()
    pd.testing.assert_frame_equal(predicted, pd.read_csv(folder / "expected.csv"), atol=1e-4)

    setup, now = Setup.load(folder), time.time()
    with setup.folder.open() as database:
        engine = Engine(database, setup, now)
        # Ten that it has released, the labels of ten that wait, and enough new ones to close a window.
        pd.concat([visits(0, 10), visits(2000, 10), visits(6000, 300)]).to_csv(file, index=False)
        receipt = Intake(database, setup).store_file(file, now, lambda _: None)
        assert (receipt.stored, receipt.labels_joined, engine.learn(now)) == (300, 10, 310)
        schedule.close_due_window(engine, now + 1e9)
        engine.outbox.departures(now + 2e9)
        engine.settle(now)
        status = read_status(setup, database, None)
    assert (status.records_learned, status.counts["released"], status.releases) == (1310, 1310, 2)
    assert (status.epsilon, status.peers[0].version) == (3, 1)
    assert status.peers[0].weight is not None
