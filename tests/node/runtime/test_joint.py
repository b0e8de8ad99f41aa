"""Joint noise against real stores, with nodes that are driven by hand on a clock that the test sets."""

import sqlite3
import time

import numpy as np
import pytest

from tests.node.cluster import Node, visits
from tests.node.desk import Desk
from tests.node.web.ward import SCHEMA
from wardmesh.cli.node import _summary
from wardmesh.experiments.launch.launch import found_replays
from wardmesh.experiments.plan.options import WEEK
from wardmesh.experiments.plan.plan import RunOptions, make_plan
from wardmesh.models.joint.messages import Offer, Share
from wardmesh.models.privacy.joint import epsilon_alone
from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.strategy import JOINT
from wardmesh.node.admin import membership
from wardmesh.node.live import Live
from wardmesh.node.oversight.approval import content, decide
from wardmesh.node.oversight.report import privacy_report
from wardmesh.node.runtime import schedule
from wardmesh.node.runtime.backfill import store_history
from wardmesh.node.runtime.joint import SHARE_TICKS, JointNoise
from wardmesh.node.runtime.replayer import Replayer
from wardmesh.node.setup.settings import JointTerms
from wardmesh.node.status import read_status
from wardmesh.node.store import backup
from wardmesh.node.store.sharing import releases
from wardmesh.protocol.mesh import Received
from wardmesh.protocol.messages.envelope import Envelope
from wardmesh.streams.errors import InputError

PERIOD = 10_000
TERMS = JointTerms(deadline=20, tick=0.25)
SPENT = """SELECT total(cost) FROM (SELECT patient, cost FROM charges
UNION ALL SELECT patient, coalesce(own_cost, cost) FROM spent JOIN ledger USING (entry)) GROUP BY patient"""


class JointDesk(Desk):
    def start(self):
        super().start()
        self.joint, self.up = JointNoise(self.engine), True
        self.replayer = self.setup.config.replay and Replayer(self.engine, self.setup.config.replay)

    def stop(self):
        super().stop()
        self.up = False

    def backfill(self, frame):
        frame.to_csv(path := self.node.path / "history.csv", index=False)
        store_history(self.database, self.setup, path, lambda _: None)

    def status(self):
        return read_status(self.setup, self.database, Live(started=np.inf, links={}, dropped={}))

    def alarms(self):
        return {alarm.kind: alarm.message for alarm in self.status().alarms if alarm.kind != "no_new_data"}

    def shares(self):
        return self.database.count_rows("shares")

    def spent(self):
        return np.array(self.database.column(SPENT))

    def windows(self):
        return self.database.counts().get("windows", 0)


class Ward:
    """Each turn is a second, in which every node gets the latest of what has left the others."""

    def __init__(self, nodes, now=1000.0):
        self.now = now
        self.desks = [JointDesk(node, self.now) for node in nodes]
        self.latest, self.delivered, self.departures = {}, {}, []

    def turn(self):
        self.now += 1
        up = [desk for desk in self.desks if desk.up]
        for desk in up:
            desk.now, name = self.now, desk.node.name
            alive = {
                each.node.name for each in up if each is not desk and each.node.name in desk.setup.roster
            }
            for (sender, kind), departure in self.latest.items():
                if (
                    sender in alive
                    and departure.at <= self.now
                    and self.delivered.get((name, sender, kind)) != departure
                ):
                    self.delivered[name, sender, kind] = departure
                    envelope = Envelope.parse(departure.sealed)
                    message = Received(
                        sender, kind, None, *envelope.header.stamp, bytes(envelope.body), "", b""
                    )
                    (desk.joint if kind.startswith(JOINT) else desk.engine).receive([message], self.now)
            desk.engine.act_on_decisions(self.now)
            due = not desk.replayer and self.now >= schedule.next_close(desk.engine, self.now)
            if desk.replayer and not desk.replayer.finished:
                desk.replayer.advance(desk.engine, desk.joint, alive, self.now)
            elif desk.engine.joint_terms:
                if due and not desk.joint.is_open:
                    desk.joint.end_period(self.now)
                desk.joint.advance(self.now, alive)
            elif due:
                schedule.close_due_window(desk.engine, self.now)
            for departure in desk.engine.outbox.departures(self.now):
                self.latest[name, departure.kind] = departure
                self.departures.append((name, self.now, departure))

    def until(self, condition, turns=300):
        for _ in range(turns):
            self.turn()
            if condition():
                return
        raise TimeoutError

    def run(self, turns):
        for _ in range(turns):
            self.turn()

    def next_period(self):
        self.now += PERIOD

    def close_window(self, desks=None):
        desks = desks or [desk for desk in self.desks if desk.up]
        before = [desk.windows() for desk in desks]
        self.until(lambda: all(desk.windows() > count for desk, count in zip(desks, before, strict=True)))
        self.run(3)


@pytest.fixture
def make_ward(cluster):
    wards = []

    def make(names="abc", rows=300, joint_noise=TERMS, **options):
        nodes = cluster.make(
            *names, strategy="replay", schema=SCHEMA, every=PERIOD, joint_noise=joint_noise, **options
        )
        wards.append(ward := Ward(nodes))
        for place, desk in enumerate(ward.desks[: len(names) * bool(rows)]):
            desk.backfill(visits(10_000 * place, rows))
        return ward

    yield make
    for desk in (desk for ward in wards for desk in ward.desks if desk.up):
        desk.stop()


def joint_records(desk):
    return desk.engine.strategy._joint.history(len(desk.setup.roster)).latest.totals.records


def test_a_backfill_calls_a_window_that_every_member_releases_and_accounts_for(make_ward):
    ward = make_ward(rows=0)
    a, b, c = ward.desks
    c.node.edit("node.toml", "absent = []", 'absent = ["sex"]')
    c.restart()
    a.backfill(visits(0, 600).assign(patient=lambda rows: [f"p{n % 500}" for n in rows.serial]))
    c.backfill(visits(1000, 400).drop(columns="sex"))
    ward.close_window()
    budget = a.engine.budget
    assert [joint_records(desk) for desk in ward.desks] == [pytest.approx(900, abs=150)] * 3
    assert np.sort(a.spent())[:400] == pytest.approx([budget.rho_per_release] * 400)
    assert budget.rho_per_release < np.sort(a.spent())[400] <= a.spent().max() <= budget.rho
    assert (len(b.spent()), a.status().counts["released"], a.database.count_rows("joint_records")) == (
        0,
        600,
        0,
    )
    assert not any(desk.alarms() for desk in ward.desks)
    b.engine.settle(ward.now)
    assert b.engine.version and len(b.engine.strategy.sample("a", 5, np.random.default_rng(0))) == 5

    status, alone = a.status(), epsilon_alone(Budget(), 2)
    assert (status.epsilon, status.colluders, status.epsilon_if_more_collude) == (3, 1, pytest.approx(alone))
    assert f"ε = {alone:.3g} if more did" in dict(_summary(status))["privacy"]
    page = privacy_report(a.setup, a.database)
    assert "no more than 1 of the members" in page and f"still gives ε = {alone:.3g}" in page
    for _, made, departure in ward.departures:
        if departure.kind.startswith(JOINT):
            assert (departure.at - made) / TERMS.tick in (
                (1, SHARE_TICKS) if departure.kind == Share.kind else (1,)
            )


def test_a_stream_closes_when_the_members_have_enough_patients_on_average(make_ward, monkeypatch):
    monkeypatch.setattr("wardmesh.models.strategies.replay.strategy.Replay.wanted_records", 1700)
    ward = make_ward(rows=0, windows={"release_every": PERIOD, "longest": 26 * PERIOD})
    for period in range(2):
        assert not any(desk.shares() for desk in ward.desks)
        for place, desk in enumerate(ward.desks):
            desk.store(visits(10_000 * place + 1000 * period, 1000))
        ward.next_period()
        ward.run(10)
    ward.close_window()
    budget = ward.desks[0].engine.budget
    assert ward.desks[0].spent() == pytest.approx([budget.rho_per_release + budget.rho_per_size] * 2000)


def test_with_too_few_members_records_wait_at_no_cost_and_the_alarm_says_who_is_missing(make_ward):
    ward = make_ward()
    a, _, c = ward.desks
    c.stop()
    ward.run(80)
    assert a.alarms() == {
        "joint_missing": "records wait, as a joint window needs 3 members: c is not heard from"
    }
    assert (len(a.spent()), a.database.count_rows("records")) == (0, 300)
    c.start()
    ward.close_window()
    assert not a.alarms()


def test_a_node_that_restarts_at_every_question_answers_each_once(make_ward):
    ward = make_ward()
    a = ward.desks[0]
    for answered in range(1, 4):
        ward.until(lambda answered=answered: a.shares() == answered)
        a.restart()
    ward.close_window()
    assert a.spent() == pytest.approx([a.engine.budget.rho_per_release] * 300)
    assert joint_records(a) == joint_records(ward.desks[1])
    with pytest.raises(sqlite3.IntegrityError), a.database.connection:
        a.database.connection.execute(
            "INSERT INTO shares SELECT NULL, 0, digest, step, 0, 0, 0, 0 FROM shares"
        )


def test_a_restore_abandons_the_window_and_its_records_go_again_with_what_they_have_left(make_ward, tmp_path):
    ward = make_ward()
    a, b, _ = ward.desks
    ward.until(lambda: a.shares() == 1)
    backup.back_up(a.node.folder, tmp_path / "saved.zip")
    secret = a.joint._participant.window.position.secret
    a.stop()
    backup.restore(a.node.folder, tmp_path / "saved.zip")
    a.start()
    a.database.scrub()
    assert not any(secret in path.read_bytes() for path in a.node.path.rglob("*") if path.is_file())
    ward.until(lambda: "joint_window" in b.alarms())
    whole = b.engine.budget.rho_per_release
    for desk in (a, b):
        assert desk.spent() == pytest.approx([0.1 * whole] * 300)
    ward.close_window()
    for desk in (a, b):
        assert desk.spent() == pytest.approx([whole] * 300)
        assert desk.status().counts["released"] == 300 and not desk.alarms()


def test_a_revoked_member_stops_nobody_and_the_colluders_do_not_fall(make_ward):
    ward = make_ward("abcdef", rows=100)
    *kept, revoked = ward.desks
    ward.until(lambda: revoked.shares() == 2)
    for desk in kept:
        membership.remove(desk.node.folder, "f")
        desk.restart()
    ward.close_window(kept)
    assert (kept[0].status().joint_noise.members, kept[0].status().joint_noise.colluders) == (5, 2)


def test_a_member_that_was_not_there_gets_the_model_and_joins_the_next_window(make_ward):
    ward = make_ward("abcd")
    *early, late = ward.desks
    late.stop()
    ward.close_window()
    late.start()
    ward.run(2)
    assert joint_records(late) == pytest.approx(joint_records(early[0]), abs=1)
    ward.close_window()
    assert joint_records(early[0]) == pytest.approx(1200, abs=200)
    assert late.status().counts["released"] == 300


def test_a_person_approves_each_window_beforehand(make_ward):
    ward = make_ward(privacy={"approve_releases": True})
    a = ward.desks[0]

    def asked(desk):
        return next(
            each.entry for each in releases.entries(desk.database) if each.state == "awaiting approval"
        )

    ward.run(3)
    assert a.alarms()["approval"].startswith("taking part in the next joint window") and not ward.latest
    assert Offer(**content(a.database, a.setup.identity(), asked(a))).patients == 0
    for desk, decision in zip(ward.desks, ("refused", "approved", "approved"), strict=True):
        decide(desk.node.folder, asked(desk), decision, "the officer")
    ward.run(80)
    assert not any(desk.shares() for desk in ward.desks)
    assert "a has not offered to take part" in ward.desks[1].alarms()["joint_missing"]
    ward.next_period()
    ward.run(2)
    decide(a.node.folder, asked(a), "approved", "the officer")
    ward.close_window()
    assert a.status().counts["released"] == 300
    assert asked(a) == releases.entries(a.database)[-1].entry


def test_switching_on_and_off_keeps_the_learning_and_the_ledger(make_ward):
    ward = make_ward(rows=0, joint_noise=None)
    a = ward.desks[0]

    def release(start):
        for place, desk in enumerate(ward.desks):
            desk.store(visits(start + 1000 * place, 500))
        ward.next_period()
        ward.close_window()
        ward.now += 1000
        ward.run(2)
        a.engine.learn(ward.now)
        a.engine.settle(ward.now)
        return {
            name: round(float(peer.release.generator.worth[0]))
            for name, peer in a.engine.strategy._ensemble.peers.items()
        }

    own = release(0)
    for desk in ward.desks:
        (path := desk.node.path / "consortium.toml").write_text(path.read_text() + "\n[joint_noise]\n")
        desk.restart()
    assert "joint_consent" in a.alarms()
    for desk in ward.desks:
        desk.node.edit("node.toml", "joint_noise = false", "joint_noise = true")
        desk.restart()
    both = release(10_000)
    assert both == own | {"all members": both["all members"]} and own.keys() == {"b", "c"}
    for desk in ward.desks:
        desk.node.edit("consortium.toml", "[joint_noise]", "")
        desk.restart()
    after = release(20_000)
    assert after["all members"] == both["all members"] and after["b"] > own["b"]
    assert len(a.spent()) == 1500 and a.spent().max() <= a.engine.budget.rho
    assert a.status().epsilon_if_more_collude > 3


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("consortium.toml", "epsilon = 3.0", "epsilon = 4.0"),
        ("consortium.toml", "delta = 1e-06", "delta = 1e-05"),
        ("node.toml", "colluders = 1", "colluders = 2"),
    ],
)
def test_a_node_refuses_terms_that_are_looser_than_its_own(cluster, file, old, new):
    node, *_ = cluster.make(*"abc", strategy="replay", joint_noise=JointTerms(colluders=1))
    node.edit(file, old, new)
    with pytest.raises(InputError, match=rf"joint_noise\.{old.split()[0]} = .* is looser than"):
        Desk(node)


@pytest.mark.parametrize(("calendar", "released"), [({"windows": 1}, 1), ({"span": 27 * WEEK}, 26 / 27)])
def test_launched_nodes_go_through_a_replay_together(tmp_path, calendar, released):
    sites = {name: visits(1000 * place, 270) for place, name in enumerate("abc")}
    plan = make_plan(RunOptions(SCHEMA, sites, visits(9000, 10), batches=2, joint_noise=True, **calendar))
    ward = Ward([Node(folder.path, None) for folder in found_replays(plan, tmp_path).values()], time.time())
    ward.until(lambda: all(desk.replayer.finished for desk in ward.desks))
    ward.run(5)
    for desk in ward.desks:
        assert (desk.windows(), desk.joint.is_open) == (1, False)
        assert desk.status().counts["released"] == round(270 * released)
        desk.stop()
