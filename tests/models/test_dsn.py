import subprocess
import sys

import numpy as np

from wardmesh.models.dsn import DSN
from wardmesh.models.dsn_training import fit_dsn
from wardmesh.protocol.codec import pack, unpack
from wardmesh.streams.records import Records
from wardmesh.streams.schema import Schema

COLUMNS = {name: {"type": "number", "range": [-1, 1]} for name in "xy"}
SCHEMA = Schema(name="quadrants", label="class", classes=["a", "b", "c"], columns=COLUMNS)


def test_it_learns_what_no_linear_model_can_and_survives_storage():
    values = np.random.default_rng(0).uniform(-1, 1, (3000, 2)).astype(np.float32)
    labels = np.where(values[:, 0] > 0.6, 2, values.prod(axis=1) > 0)
    dsn = fit_dsn(SCHEMA, Records(values[:2000], labels[:2000]), seed=0)
    predicted = dsn.predict(values[2000:])
    assert (predicted.argmax(axis=1) == labels[2000:]).mean() > 0.92
    assert np.allclose(predicted.sum(axis=1), 1, atol=1e-5)
    assert np.array_equal(DSN.from_state(SCHEMA, unpack(pack(dsn.state()))).predict(values[2000:]), predicted)
    assert dsn.predict(values[:0]).shape == (0, 3)


def test_serving_needs_no_torch():
    script = "import sys, wardmesh.models.dsn; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
