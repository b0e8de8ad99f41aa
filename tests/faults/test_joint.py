"""The short form of each part of `wardmesh bench joint`."""

from functools import partial

from tests.node.cluster import visits
from tests.node.web.ward import SCHEMA
from wardmesh.experiments.bench.faults.joint import kills, window
from wardmesh.experiments.bench.joint import LIES, lied_to
from wardmesh.experiments.launch import launch
from wardmesh.experiments.plan.plan import RunOptions, make_plan
from wardmesh.node.setup.settings import JointTerms


def backfilled(hospitals):
    options = {"hospitals": hospitals, "split": "even", "batches": 1, "backfill": True, "joint_noise": True}
    return make_plan(RunOptions(SCHEMA, data=visits(0, 500 * hospitals), test=visits(10**6, 2000), **options))


def test_daemons_close_a_window_with_one_killed_in_it(monkeypatch):
    monkeypatch.setattr(launch, "JointTerms", partial(JointTerms, tick=0.05))
    found = window(backfilled(4))
    assert (found.closed, found.alarmed) == (3, 0) and found.questions > 4


def test_kills_overspend_nothing_and_answer_nothing_twice():
    found = kills(3, 3, seed=0)
    assert found.kept and found.released and 0.8 < found.most_spent <= 1
    assert (found.uncharged, found.answered_twice, found.not_learned) == (0, 0, 0)


def test_rubbish_harms_nobody_and_raises_every_alarm():
    plan = backfilled(4)
    for lie in LIES:
        gains, alarms = lied_to(plan, lie)
        assert min(gains) > -0.002 and alarms == 3, lie
