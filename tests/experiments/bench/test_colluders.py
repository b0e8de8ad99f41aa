import pytest

from wardmesh.experiments.bench.learner.colluders import ATTACKS, attack


@pytest.mark.parametrize("name", ATTACKS)
def test_the_claim_stands_and_the_planted_bug_is_caught(name):
    sound, bug = (attack(name, planted, 11, 3.0, seed=0, repeatable=True) for planted in (False, True))
    assert sound.epsilon <= 3 < bug.epsilon
    assert (sound.epsilon > 2.5) if name == "subtract" else not sound.views
