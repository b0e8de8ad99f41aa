"""Table 1 and the model card, from nodes with the default strategy."""

import html
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tests.node.cluster import visits
from tests.node.desk import Desk
from tests.node.web.ward import SCHEMA, teach
from wardmesh.cli import evidence
from wardmesh.models.driver import close_window
from wardmesh.models.privacy.noise import simulated
from wardmesh.models.strategies.replay.strategy import Replay
from wardmesh.models.strategy import RELEASE, Context
from wardmesh.node.runtime import undoing
from wardmesh.node.scoring.cohort import suppressed
from wardmesh.protocol.mesh import Received
from wardmesh.protocol.messages.codec import pack
from wardmesh.streams.errors import InputError
from wardmesh.streams.parsing.validation import check_frame
from wardmesh.streams.schema import Schema

HOSTILE = '=HYPERLINK("x")<script>alert(1)</script>'
TITLED = Schema.model_validate(SCHEMA.model_dump() | {"titles": {"sex": {"title": HOSTILE}}})
TRIPOD_AI = (
    "1 2 3a 3b 3c 4 5a 5b 6a 6b 6c 7 8a 8b 8c 9a 9b 9c 10 11 12a 12b 12c 12d 12e 12f 12g 13 14 15 16 17 "
    "18a 18b 18c 18d 18e 18f 19 20a 20b 20c 21 22 23a 23b 24 25 26 27a 27b 27c"
)


def command(*arguments):
    return CliRunner().invoke(evidence.app, list(map(str, arguments)), catch_exceptions=False)


def table(desk, *options):
    text = command("cohort", desk.node.path, *options).stdout
    return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False).set_index(["column", "value"])


def hear(desk, frame, schema=SCHEMA):
    peer = Replay(Context(schema, "south", ("north", "south"), 0, desk.engine.budget))
    records = check_frame(frame, schema, purpose="learn").records
    [send], _ = close_window(peer, 1, [records], simulated(np.random.default_rng(0)))
    desk.engine.receive(
        [Received("south", RELEASE, None, 1, 1, pack(send.body), schema.revision, b"")], desk.now
    )
    desk.engine.settle(desk.now)


@pytest.fixture
def north(cluster):
    desk = Desk(cluster.make("north", "south", strategy="replay", schema=TITLED, every=100)[0])
    yield desk
    desk.stop()


def test_own_figures_are_exact_and_a_peers_hold_its_truth_at_no_cost(north):
    with pytest.raises(InputError, match="counted no records"):
        table(north)
    ours, theirs = visits(0, 700), visits(5000, 3000).query("age > 30")
    ours.loc[:2, "ambulance"] = np.nan
    teach(north, ours[:400], ours[400:])
    assert "No figures of south" in command("cohort", north.node.path).stderr
    hear(north, theirs)
    spent = [north.database.rows(f"SELECT * FROM {name}") for name in ("ledger", "spent", "audit")]
    found = table(north)
    assert spent == [north.database.rows(f"SELECT * FROM {name}") for name in ("ledger", "spent", "audit")]
    assert found.loc["", ""]["north.count"] == "700"
    for key, rows in {
        ("admitted", "1"): lambda frame: frame.admitted == 1,
        ("age", "<18"): lambda frame: frame.age < 18,
        ("age", "60 to <80"): lambda frame: frame.age.between(60, 79),
        ("sex", "F"): lambda frame: frame.sex == "F",
    }.items():
        line = found.loc[key]
        assert (line["north.count"], line["north.percent"]) == (
            f"{rows(ours).sum()}",
            f"{100 * rows(ours).mean():.1f}",
        )
        assert float(line["south.low"]) <= 100 * rows(theirs).mean() <= float(line["south.high"])
        assert float(line["south.high"]) - float(line["south.low"]) < 10
    assert float(found.loc["age", "mean"]["north.count"]) == pytest.approx(ours.age.mean(), abs=0.01)
    assert float(found.loc["age", "standard deviation"]["north.count"]) == pytest.approx(
        ours.age.std(), abs=0.01
    )
    assert found.loc["sex", "F"].characteristic == f"'{HOSTILE}"
    assert found.loc["ambulance"]["north.count"].tolist() == [
        f"{(ours.ambulance == 0).sum()}",
        *["suppressed"] * 2,
    ]
    assert found.loc["ambulance", "missing"]["north.percent"] == ""
    assert table(north, "--min-cell", 1).loc["ambulance", "missing"]["north.count"] == "3"


def test_the_counts_stay_exact_through_an_undo_and_a_new_column(north):
    good = visits(0, 300)
    teach(north, good[:200], good[200:])
    number = north.store(visits(1000, 50).assign(sex="F")).number
    teach(north, visits(2000, 20))
    assert table(north).loc["", ""]["north.count"] == "370"
    undoing.undo(north.database, north.setup, number, "operator")
    north.node.edit("schema.toml", "[columns]", '[columns]\nfever = { type = "flag" }')
    north.restart()
    teach(north, visits(3000, 40).assign(sex="M", fever=1))
    hear(north, visits(5000, 2000))
    found = table(north)
    assert found.loc["", ""]["north.count"] == f"{north.node.status().records_learned}" == "340"
    assert found.loc["sex", "F"]["north.count"] == f"{(good.sex == 'F').sum()}"
    assert found.loc["fever", "yes"][["north.count", "north.percent", "south.percent"]].tolist() == [
        "40",
        "100.0",
        "",
    ]


@given(st.lists(st.integers(0, 40), min_size=2, max_size=8))
def test_no_small_count_is_shown_or_left_to_subtraction(counts):
    hidden = suppressed(counts, 11)
    small = {place for place, count in enumerate(counts) if 0 < count < 11}
    assert small <= hidden and bool(small) == bool(hidden)
    if hidden and sum(counts) >= 11:
        assert len(hidden) > 1 and sum(counts[place] for place in hidden) >= 11


def test_the_card_has_every_item_and_keeps_text_as_text(north, tmp_path, monkeypatch):
    monkeypatch.setattr("wardmesh.experiments.reports.charts.draw", lambda chart: b"<svg/>")
    out, later = tmp_path / "card.html", tmp_path / "later.csv"
    with pytest.raises(InputError, match="no model yet"):
        command("card", north.node.path, "--out", out)
    teach(north, *(visits(500 * n, 500) for n in range(3)))
    (frame := visits(9000, 800)).to_csv(later, index=False)
    assert command("card", north.node.path, "--out", out, "--test", later).exit_code == 0
    page = out.read_text()
    assert re.findall(r"<h3>(\w+)\. ", page) == TRIPOD_AI.split()
    assert "<script" not in page and f"Alerts by {HOSTILE}" in html.unescape(page)
    assert f"800 records, {frame.admitted.sum()} with the outcome" in page
    assert "all 1,500 labelled records" in page and "Prequential AUROC" in page
    assert re.search(r"17\. Ethical approval</h3>\s*<p class=\"caution\"><strong>For the authors", page)
    assert out.stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="already there"):
        command("card", north.node.path, "--out", out)
