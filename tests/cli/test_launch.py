import json
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from tests.node.cluster import SCHEMA, Node, until, visits, wardmesh


@pytest.fixture
def options(tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA.to_toml())
    visits(0, 1500).to_csv(tmp_path / "St Mary's.csv", index=False)
    visits(1500, 1500).drop(columns="sex").to_parquet(tmp_path / "north.parquet")
    sites = ["--site", tmp_path / "St Mary's.csv", "--site", tmp_path / "north.parquet"]
    return ["--schema", tmp_path / "schema.toml", *sites, "--batches", 4, "--out", tmp_path / "run"]


def start(options):
    command = [sys.executable, "-P", "-m", "wardmesh.cli", "launch", *map(str, options)]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_five_daemons_on_real_visits_come_close_to_pooled(data, tmp_path):
    nhamcs = ["--schema", data / "nhamcs/schema.toml", "--data", data / "nhamcs/ed_visits.parquet"]
    done = wardmesh("launch", *nhamcs, "--split", "paper", "--out", tmp_path)
    sites = json.loads((tmp_path / "results.json").read_text())["sites"]
    alone, mesh, pooled = (
        sum(site[model]["auroc"] for site in sites.values()) / 5 for model in ("alone", "mesh", "pooled")
    )
    assert mesh >= max(alone, pooled - 0.010)
    assert "pooled" in done.stdout
    assert "image/svg" in (tmp_path / "report.html").read_text()

    node = tmp_path / "nodes" / "site2"
    status = json.loads(wardmesh("status", node, "--json").stdout)
    assert (status["epsilon"], status["releases"]) == (3, sites["site2"]["releases"])
    assert {peer["name"]: peer["version"] for peer in status["peers"]} == {
        name: site["releases"] for name, site in sites.items() if name != "site2"
    }
    (tmp_path / "again.csv").write_text(wardmesh("predict", node, tmp_path / "test.csv").stdout)
    again, written = (pd.read_csv(tmp_path / name) for name in ("again.csv", "predictions/site2.csv"))
    pd.testing.assert_frame_equal(again, written, atol=1e-5)
    assert len(wardmesh("sample", node, "--member", "site1", "--rows", 7).stdout.splitlines()) == 8


def test_daemons_on_a_span_release_by_their_own_rule_and_force_no_last_window(options, tmp_path):
    assert "span: 39w" in " ".join(wardmesh("launch", *options, "--span", "39w").stdout.split())
    for site in json.loads((tmp_path / "run" / "results.json").read_text())["sites"].values():
        assert (site["releases"], site["unreleased_share"]) == (1, pytest.approx(1 / 3, abs=0.01))
        assert site["mesh"] != site["alone"]


def test_a_daemon_killed_mid_replay_resumes_with_each_record_learned_once(options, tmp_path):
    process = start([*options, "--pace", 1])
    north = Node(tmp_path / "run" / "nodes" / "north", None)
    until(lambda: (north.path / "node.log").exists() and north.status().records_learned)
    log = str(north.path / "node.log")
    next(child for child in process.children() if log in {each.path for each in child.open_files()}).kill()
    _, log = process.communicate(timeout=200)
    assert process.returncode == 0, log
    assert north.log.count("is running") == 2
    learned = sum(Node(path, None).status().records_learned for path in north.path.parent.iterdir())
    assert learned + len(pd.read_csv(tmp_path / "run" / "test.csv")) == 3000
    assert "overwrites nothing" in wardmesh("launch", *options, status=2).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(options, number):
    process = start([*options, "--pace", 1000])
    until(lambda: len(process.children()) == 2)
    daemons = process.children()
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in daemons))


def test_the_mimic_demo_replays_with_late_labels(data, tmp_path):
    roots = data / "mimic-iv-ed-demo-2.2", data / "mimic-iv-clinical-database-demo-2.2"
    options = ["--outcome", "critical", "--hospitals", 2, "--split", "even", "--batches", 4, "--windows", 1]
    wardmesh("launch", "--mimic", *roots, *options, "--out", tmp_path)
    statuses = [Node(path, None).status() for path in (tmp_path / "nodes").iterdir()]
    held_out = len(pd.read_csv(tmp_path / "test.csv"))
    assert sum(status.records_learned for status in statuses) + held_out == 207


def test_forked_daemons_draw_different_noise(tmp_path):
    code = f"""
import pathlib, numpy as np
from wardmesh.experiments.launch.forks import Forks
from wardmesh.models.privacy.noise import discrete_gaussian
draw = lambda: discrete_gaussian(np.zeros(8, np.int64), 1e6)
draw()
with Forks(lambda _: print(draw())) as forks:
    for name in "ab":
        (folder := pathlib.Path({str(tmp_path)!r}, name)).mkdir()
        forks.start(folder)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    first, second = ((tmp_path / name / "node.log").read_text() for name in "ab")
    assert first.startswith("[")
    assert first != second
