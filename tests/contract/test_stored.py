"""Every later version must go on from states-1.zip: one member's state under each strategy, in format 1.

It was saved after the first of `plan_of`'s two batches. Its patients are made up.
"""

import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.contract.test_in_memory import plan_of, predictions, saved
from wardmesh.experiments.simulator import Simulator
from wardmesh.models.classifier import Model
from wardmesh.protocol.messages.codec import unpack
from wardmesh.streams.schema import Schema

STORED = list(zipfile.Path(Path(__file__).with_name("states-1.zip")).iterdir())


@pytest.mark.parametrize("file", STORED, ids=lambda file: file.stem)
def test_a_stored_state_predicts_as_it_did_and_goes_on(file):
    stored = unpack(file.read_bytes(), trusted=True)
    schema, values = Schema.model_validate_json(stored["schema"]), stored["values"]
    simulator = Simulator(plan_of(file.stem))
    simulator.step()
    member = simulator.members[stored["site"]]
    member.strategy = type(member.strategy)(member.strategy.context)
    member.strategy.restore(stored["state"], schema)
    simulator.restore(stored["site"])
    member.strategy.settle()
    # A restored strategy may train again, which a saved model does not.
    for model, slack in ((Model.from_state(schema, stored["model"]), 1e-4), (member.strategy.model(), 0.01)):
        mesh, alone = model.mesh.predict(values), model.alone.predict(values)
        np.testing.assert_allclose(alone, stored["alone"], atol=slack)
        if file.stem == "replay" and slack == 0.01:
            # It weighs its peers' stored releases afresh, and they must still give the same advice.
            assert np.corrcoef((mesh - alone)[:, 1], (stored["mesh"] - stored["alone"])[:, 1])[0, 1] > 0.95
            slack = 0.03
        np.testing.assert_allclose(mesh, stored["mesh"], atol=slack)
    before, traces = saved(member.strategy), simulator.run()
    predictions(simulator, stored["site"])
    assert saved(member.strategy) != before
    assert not any(trace.rejected for trace in traces.values())
