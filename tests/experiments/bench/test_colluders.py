import pytest

from wardmesh.experiments.bench.learner.colluders import ATTACKS, attack


@pytest.mark.parametrize("name", ATTACKS)
def test_the_claim_stands_and_the_planted_bug_is_caught(name):
    # Among 11 members a quorum is only just too few, which the bound cannot show every time.
    members = 20 if name == "isolate" else 11
    sound, bug = (attack(name, planted, members, 3.0, seed=0, repeatable=True) for planted in (False, True))
    assert sound.epsilon <= 3 < bug.epsilon
    assert (sound.epsilon > 2.5) if name == "subtract" else not sound.views
