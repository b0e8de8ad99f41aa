"""A real daemon whose hospital has names, units and codes of its own."""

import io

import numpy as np
import pandas as pd

from tests.node.cluster import until, visits, wardmesh
from wardmesh.node.estimator import load_model

MAPPING = """
[columns]
visit = "CASE"
patient = "MRN"
serial = { from = "TENTHS", factor = 0.1 }
age = { from = "AGE/WARD", part = 1 }
sex = { from = "GENDER", values = { 1 = "M", 2 = "F" } }
admitted = { from = "DISPO", values = { home = "0", ward = "1" } }
"""


def exported(frame):
    theirs = {"CASE": frame.visit.str.upper(), "MRN": frame.patient, "TENTHS": frame.serial * 10}
    theirs |= {"AGE/WARD": frame.age.astype(str) + "/3", "GENDER": frame.sex.map({"M": 1, "F": 2})}
    theirs |= {"ambulance": frame.ambulance, "DISPO": frame.admitted.map({0: "home", 1: "ward"})}
    return pd.DataFrame(theirs)


def test_records_and_late_labels_follow_the_mapping_and_its_edits(cluster):
    (node,) = cluster.make("solo")
    node.folder.mapping.write_text(MAPPING)
    node.start()
    clean = visits(0, 30)
    theirs = exported(clean)
    node.drop(theirs[:10].drop(columns="DISPO"))
    until(lambda: node.post(theirs[10:20].drop(columns="DISPO")))
    assert node.post(theirs[:10][["CASE", "DISPO"]])
    node.drop(theirs[10:20][["CASE", "DISPO"]])
    until(lambda: len(node.learned()) == 20)

    node.edit("mapping.toml", "factor = 0.1", 'unit = "kg"')
    until(lambda: "kg cannot be converted" in node.log)
    node.edit("mapping.toml", 'unit = "kg"', "factor = 0.01")
    until(lambda: "over: a change was not taken up" in node.log)
    node.drop(theirs[20:].assign(TENTHS=theirs.TENTHS * 10))
    until(lambda: len(node.learned()) == 30)
    assert sorted(node.state("local")["learned"]) == clean[["serial", "admitted"]].to_numpy().tolist()


def test_every_prediction_follows_the_mapping(cluster, tmp_path):
    (node,) = cluster.make("solo", strategy="bayes", privacy={"accept_without_guarantee": ["bayes"]})
    node.folder.mapping.write_text(MAPPING)
    exported(visits(0, 300)).to_csv(history := tmp_path / "history.csv", index=False)
    wardmesh("backfill", node.path, history)
    (clean := visits(300, 100)).to_csv(tmp_path / "clean.csv", index=False)
    exported(clean).to_csv(tmp_path / "theirs.csv", index=False)
    mapped, plain = (
        pd.read_csv(io.StringIO(wardmesh("predict", node.path, tmp_path / name, *options).stdout))
        for name, options in (("theirs.csv", []), ("clean.csv", ["--unmapped"]))
    )
    assert mapped.p_1.equals(plain.p_1) and mapped.p_1.nunique() > 1
    assert mapped.visit.equals(exported(clean).CASE)
    np.testing.assert_allclose(load_model(node.path).predict_proba(exported(clean))[:, 1], plain.p_1, 1e-6)
    assert "100 labelled" in wardmesh("evaluate", node.path, tmp_path / "clean.csv", "--unmapped").stdout
