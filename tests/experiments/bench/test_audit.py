"""The privacy audit in short: it passes the mechanism that ships, and catches planted bugs."""

from dataclasses import replace

import numpy as np
import pytest

from wardmesh.experiments.bench.jobs import Runner
from wardmesh.experiments.bench.learner import audit
from wardmesh.experiments.bench.learner.bounds import Guesses, epsilon_at_least, lower_bound
from wardmesh.experiments.bench.learner.canaries import Variant
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.plan.options import RunOptions
from wardmesh.models import registry
from wardmesh.models.encoding import Encoding
from wardmesh.models.privacy.ledger import DEFAULT_EPSILON, Budget
from wardmesh.models.strategy import RELEASE, Send, Strategy
from wardmesh.streams.errors import InputError

VARIANTS = {name: variant for name, (variant, _) in audit.variants(DEFAULT_EPSILON).items()}


def test_all_right_guesses_give_the_closed_form():
    chance = 0.05 ** (1 / 100)
    assert epsilon_at_least(100, 100, 100, delta=0) == pytest.approx(np.log(chance / (1 - chance)), abs=1e-4)
    assert 0 < epsilon_at_least(100, 100, 1000, delta=1e-4) < epsilon_at_least(100, 100, 1000, delta=0)
    assert epsilon_at_least(50, 100, 100, delta=0) == epsilon_at_least(0, 100, 100, delta=0) == 0


def test_the_bound_is_sound_and_nearly_tight_for_randomised_response():
    rng = np.random.default_rng(0)

    def answers():
        present = rng.random(1000) < 0.5
        truthful = rng.random(1000) < np.e / (1 + np.e)
        return Guesses(present, (present == truthful) + 0.1 * rng.random(1000))

    bounds = np.array([lower_bound(answers(), answers(), 1e-6).epsilon for _ in range(20)])
    assert (bounds > 1).sum() <= 3
    assert np.median(bounds) > 0.75


def test_the_default_leaks_a_little_and_less_than_it_claims():
    guessed = audit.guess(VARIANTS["default"], 8, RunOptions(), repeatable=True)
    assert 0 < guessed.sums.epsilon < DEFAULT_EPSILON
    assert guessed.weights.epsilon < DEFAULT_EPSILON


def test_guessing_refutes_the_claim_without_noise():
    guessed = audit.guess(VARIANTS["bug: no noise"], 3, RunOptions(), repeatable=True)
    assert guessed.sums.epsilon > DEFAULT_EPSILON


def test_tracing_refutes_the_claim_without_clipping():
    assert audit.trace(VARIANTS["bug: no clipping"], RunOptions()).epsilon > 10 * DEFAULT_EPSILON


def test_an_extreme_patient_who_keeps_returning_spends_nearly_all_and_no_more():
    traced = audit.trace(VARIANTS["two releases a patient"], RunOptions())
    assert 0.9 * DEFAULT_EPSILON < traced.epsilon <= DEFAULT_EPSILON
    assert traced.same_bytes


def test_counts_releases_and_repeat_visits_together_stay_within_the_budget():
    traced = audit.trace_life(RunOptions())
    assert 0.85 * DEFAULT_EPSILON < traced.epsilon <= DEFAULT_EPSILON
    assert traced.same_bytes
    assert audit.trace_life(RunOptions(), free_repeats=True).epsilon > DEFAULT_EPSILON


def test_one_release_too_many_is_caught():
    forgetful = Variant(Budget(releases_per_patient=1), windows=2, ledger=False)
    assert audit.trace(forgetful, RunOptions()).epsilon > DEFAULT_EPSILON


def test_real_patients_are_never_audited(tmp_path):
    options = RunOptions(schema=tmp_path / "schema.toml", data=tmp_path / "visits.csv")
    with pytest.raises(InputError, match="built-in cohort only"):
        audit.run(Bench(options, Runner(tmp_path)))


class Histogram(Strategy):
    """It releases the noised count of each cell. With `leaks`, also how many records it has learned."""

    name, private, discloses, keeps, learned = "histogram", True, "", "", 0

    def learn(self, batch):
        self.learned += len(batch) * self.context.settings.get("leaks", 0)
        return ()

    def close_window(self, window):
        encoding = Encoding(self.context.schema)
        one_hot = np.eye(len(encoding.cell_keys))
        rows = (one_hot[encoding.cells(chunk.values)[:, -1]] for chunk in window.records)
        counts = window.mechanism.total(rows, len(one_hot), 1.0).sums
        return [Send(RELEASE, {"counts": counts, "learned": self.learned})]

    def state(self):
        return {"none": {}}

    receive = model = restore = lambda *_: None


def test_the_audit_works_on_any_private_strategy(monkeypatch):
    monkeypatch.setitem(registry.STRATEGIES, "histogram", f"{__name__}:Histogram")
    honest = Variant(Budget(releases_per_patient=1), windows=1, strategy="histogram")
    traced = audit.trace(honest, RunOptions())
    assert traced.same_bytes and traced.epsilon == pytest.approx(DEFAULT_EPSILON, abs=0.01)
    assert not audit.trace(replace(honest, settings={"leaks": 1}), RunOptions()).same_bytes
    for variant, refuted in ((honest, False), (replace(honest, noise=False), True)):
        guessed = audit.guess(variant, 4, RunOptions(), repeatable=True)
        assert (guessed.sums.epsilon > DEFAULT_EPSILON, guessed.weights.epsilon > DEFAULT_EPSILON) == (
            refuted,
        ) * 2
