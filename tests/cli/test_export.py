"""`wardmesh export` on a node with the default strategy, beside `wardmesh predict`."""

import hashlib
import io
import json

import numpy as np
import onnxruntime
import pandas as pd

from tests.node.cluster import visits, wardmesh
from tests.node.web.ward import command


def test_onnx_runtime_gives_the_probabilities_of_predict(cluster, tmp_path):
    [node] = cluster.make("solo", strategy="replay", intake={"absent": ["serial"]})
    visits(0, 2000).to_csv(tmp_path / "history.csv")
    wardmesh("backfill", node.path, tmp_path / "history.csv")
    later = visits(5000, 300).astype({"age": float, "ambulance": float})
    later.loc[::5, "age"], later.loc[1::50, "age"], later.loc[::7, "ambulance"] = np.nan, 130, np.nan
    later.loc[::9, "sex"], later.loc[1::20, "sex"], later.loc[2::20, "sex"] = "", "X", "f"
    later.to_csv(tmp_path / "later.csv")
    expected = pd.read_csv(io.StringIO(command("predict", node.path, tmp_path / "later.csv").stdout))
    assert expected.p_1.std() > 0.1

    for prefix, options in (("", []), ("alone_", ["--alone"])):
        out = tmp_path / f"{prefix}model.onnx"
        printed = wardmesh("export", node.path, "--out", out, *options).stdout
        session = onnxruntime.InferenceSession(out)
        described = session.get_modelmeta()
        for text in (printed, described.description):
            assert "without noise" in text and "must stay in the hospital" in text
        assert json.loads(described.custom_metadata_map["classes"]) == ["0", "1"]
        inputs = {name: later[name].to_numpy(np.float32) for name in ("serial", "age", "ambulance")}
        [found] = session.run(["probabilities"], inputs | {"sex": later.sex.to_numpy(object)})
        assert np.abs(found - expected[[f"{prefix}p_0", f"{prefix}p_1"]].to_numpy()).max() < 1e-5
        assert out.stat().st_mode & 0o777 == 0o600
        logged = node.rows("SELECT * FROM audit ORDER BY seq DESC LIMIT 1")
        assert hashlib.sha256(out.read_bytes()).hexdigest() in str(logged)
    assert "already there" in wardmesh("export", node.path, "--out", out, status=2).stderr
