from dataclasses import replace

import pytest

from wardmesh.experiments.bench.papers import small_member
from wardmesh.experiments.plan.plan import RunOptions, make_plan


@pytest.fixture(scope="module")
def plan():
    options = RunOptions(hospitals=4, split="even", strategy="fedavg", no_privacy=True, batches=2)
    return small_member.dealt(make_plan(small_member.TABLES["yes-no"](options)))


@pytest.fixture(scope="module")
def averaged(plan):
    return small_member.aurocs(plan)


@pytest.mark.parametrize("strategy", ["gan", "split"])
def test_a_member_of_40_records_and_its_peers_come_close_to_fedavg(plan, averaged, strategy):
    assert [len(site.labelled) for site in plan.sites.values()] == [40, 1500, 1000, 500]
    found = small_member.aurocs(replace(plan, strategy=strategy))
    assert min(found.small, found.peers) > averaged.small - 0.02 > 0.75
