import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import permutation_importance
from sklearn.metrics import roc_auc_score

from tests.node import cluster
from tests.node.cluster import visits
from tests.node.web.ward import SCHEMA, batches, command, teach
from wardmesh.node.estimator import load_model
from wardmesh.node.store import audit
from wardmesh.node.store.sharing.guarantee import guarantee
from wardmesh.streams.errors import InputError


@pytest.fixture
def desk(make_desk):
    return teach(make_desk(), *batches(4))


@pytest.fixture
def later(tmp_path):
    frame = visits(100_000, 3000)
    frame["level"] = (5 - frame.age // 34).astype("Int64").mask(frame.index < 100)
    frame.to_csv(tmp_path / "later.csv", index=False)
    return frame, tmp_path / "later.csv"


def predicted(desk, path, *options):
    return pd.read_csv(io.StringIO(command("predict", desk.node.path, path, *options).stdout))


def test_a_pinned_model_is_served_while_newer_ones_are_scored(desk, later):
    path, before = later[1], guarantee(desk.database)
    third = predicted(desk, path, "--model", 3)
    assert "Model 3 is pinned" in command("models", "rollback", desk.node.path).stdout
    teach(desk, *batches(12, 100, start=10_000))
    assert predicted(desk, path).equals(third)
    assert desk.node.status().mesh_against_alone.records == 1500 + 1200
    listed = command("models", "list", desk.node.path).stdout
    assert "served, pinned" in listed
    assert "on 1,200 records" in listed
    with pytest.raises(InputError, match="model 4 is not kept"):
        command("models", "pin", desk.node.path, 4)
    with pytest.raises(InputError, match="oldest"):
        command("models", "rollback", desk.node.path)
    command("models", "unpin", desk.node.path)
    assert not predicted(desk, path).equals(third)
    assert [each.event for each in audit.events(desk.database)][-2:] == [
        "model rolled back",
        "model unpinned",
    ]
    assert guarantee(desk.database) == before


def test_a_threshold_meets_its_target_on_later_patients(desk, later):
    frame, folder = later[0], desk.node.path
    command("threshold", folder, "--recall", 0.9)
    assert 0.87 < load_model(folder).predict(frame)[frame.admitted == 1].mean() < 0.97
    command("threshold", folder, "--alert-rate", 0.2)
    assert 0.1 < load_model(folder).predict(frame).mean() < 0.23
    command("threshold", folder, "--risk", 0.33)
    assert load_model(folder).threshold_ == 0.33
    command("threshold", folder, "--balanced")
    assert load_model(folder).predict(frame).mean() == pytest.approx(frame.admitted.mean(), abs=0.08)
    for wrong in (["--recall", 90], ["--risk", "nan"], ["--recall", 0.9, "--balanced"]):
        with pytest.raises(InputError, match="give"):
            command("threshold", folder, *wrong)


def test_predict_names_bad_values_and_answers_nothing_for_a_wrong_unit(desk, tmp_path):
    frame = visits(0, 100)
    frame.assign(age=frame.age.mask(frame.index < 3, 999)).to_csv(tmp_path / "few.csv", index=False)
    done = command("predict", desk.node.path, tmp_path / "few.csv")
    assert done.stdout.splitlines()[0] == "p_0,p_1,alone_p_0,alone_p_1,visit"
    assert len(done.stdout.splitlines()) == 101
    assert "3 in 'age'" in done.stderr
    frame.assign(age=365 * frame.age + 200).to_csv(tmp_path / "days.csv", index=False)
    with pytest.raises(InputError, match="outside the range"):
        command("predict", desk.node.path, tmp_path / "days.csv")


def test_the_python_model_agrees_with_the_command_and_suits_scikit_learn(desk, later):
    frame, model = later[0].set_index("visit"), load_model(desk.node.path)
    shuffled = frame[frame.columns[::-1]]
    assert np.allclose(model.predict_proba(shuffled), predicted(desk, later[1])[["p_0", "p_1"]])
    assert model.score(frame, frame.admitted) > 0.7
    features = frame[model.feature_names_in_]
    importance = permutation_importance(model, features, frame.admitted, scoring="roc_auc", n_repeats=1)
    assert importance.importances_mean.argmax() == 0
    assert (model.explain(frame).loc[frame.age >= 80, "age"] > 0).all()


def test_evaluate_compares_with_the_hospitals_own_score(desk, later, tmp_path):
    (frame, path), folder = later, desk.node.path
    found = json.loads(command("evaluate", folder, path, "--score", "level", "--json").stdout)
    risks, rated = predicted(desk, path).p_1, frame.level.notna()
    assert found["mesh_against_alone"]["model"]["value"] == pytest.approx(
        roc_auc_score(frame.admitted, risks)
    )
    score = found["score"]
    assert (score["records"], score["lower_is_riskier"]) == (2900, True)
    theirs = roc_auc_score(frame.admitted[rated], -frame.level[rated].astype(float))
    gain = roc_auc_score(frame.admitted[rated], risks[rated]) - theirs
    assert score["against"]["mesh"]["gain"]["value"] == pytest.approx(gain)
    alerts = 100 * (risks >= found["threshold"]).mean()
    assert found["models"]["mesh"]["at_threshold"]["alerts_per_100"] == pytest.approx(alerts)
    text = command("evaluate", folder, path, "--score", "level", "--html", tmp_path / "page.html").stdout
    assert all(each in text for each in ("mesh against level", "level ≤ 3", "Net benefit", "Calibration"))
    page = (tmp_path / "page.html").read_text()
    assert "Decision curve" in page and "results.json" not in page
    with pytest.raises(InputError, match="is a number in 0 labelled rows"):
        command("evaluate", folder, path, "--score", "sex")


def test_evaluate_leaves_out_what_the_node_has_learned(desk, tmp_path):
    path = tmp_path / "mixed.csv"
    pd.concat([visits(0, 500), visits(9000, 300)]).to_csv(path, index=False)
    found = json.loads(command("evaluate", desk.node.path, path, "--json").stdout)
    assert (found["records"], found["already_seen"]) == (300, 500)
    visits(0, 500).to_csv(path, index=False)
    with pytest.raises(InputError, match="--include-seen"):
        command("evaluate", desk.node.path, path)
    assert "flatters" in command("evaluate", desk.node.path, path, "--include-seen").stdout
    visits(9000, 300).drop(columns="admitted").to_csv(path, index=False)
    with pytest.raises(InputError, match="give a file with outcomes"):
        command("evaluate", desk.node.path, path)


def test_evaluate_knows_a_learned_file_without_ids_though_rows_were_refused(make_desk, tmp_path):
    schema = SCHEMA.model_copy(update={"id": None, "patient": None})
    desk, path = make_desk(schema, privacy={"distinct_patients": True}), tmp_path / "past.csv"
    frame = visits(0, 500)
    frame.assign(admitted=frame.admitted.mask(frame.index < 200, 7)).to_csv(path, index=False)
    assert desk.intake.store_file(path, desk.now, lambda share: None).refused == 200
    teach(desk, visits(1000, 10))
    with pytest.raises(InputError, match="already stored 300 of its 300"):
        command("evaluate", desk.node.path, path)


def test_evaluate_knows_learned_rows_without_ids_in_another_file(make_desk, tmp_path):
    schema = cluster.SCHEMA.model_copy(update={"id": None, "patient": None})
    desk, path = make_desk(schema, privacy={"distinct_patients": True}), tmp_path / "mixed.csv"
    teach(desk, visits(0, 500).drop(columns=["visit", "patient"]))
    pd.concat([visits(0, 500), visits(9000, 300)]).sample(frac=1, random_state=0).to_csv(path, index=False)
    found = json.loads(command("evaluate", desk.node.path, path, "--json").stdout)
    assert (found["records"], found["already_seen"]) == (300, 500)


def test_predict_and_status_load_no_library_that_they_do_not_need(desk, later):
    for arguments, unneeded in ((["predict", later[1]], "pandas"), (["status"], "pyarrow")):
        line = [sys.executable, "-X", "importtime", "-m", "wardmesh.cli", arguments[0], desk.node.path]
        done = subprocess.run([*line, *arguments[1:]], capture_output=True, text=True, check=True)
        loaded = {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}
        assert "numpy" in loaded
        assert not loaded & {unneeded, "torch", "fastapi", "paho"}


def test_a_node_without_a_model_says_so(make_desk, later):
    folder = make_desk().node.path
    for arguments in (
        ("predict", folder, later[1]),
        ("evaluate", folder, later[1]),
        ("models", "pin", folder),
    ):
        with pytest.raises(InputError, match="no model yet"):
            command(*arguments)
    assert "too few records" in command("threshold", folder).stdout


def test_a_prediction_is_read_with_a_spelling_that_was_declared_after_the_model(make_desk, tmp_path):
    desk = teach(make_desk(), *batches(1))
    desk.node.edit("schema.toml", "[columns]", 'missing = ["99"]\n[columns]')
    (tmp_path / "new.csv").write_text("age,sex,ambulance\n99,F,1\n,F,1\n")
    first, second = command("predict", desk.node.path, tmp_path / "new.csv").stdout.splitlines()[1:]
    assert first == second
