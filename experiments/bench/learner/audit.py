"""An attack on our own releases, on synthetic patients only, and the same attack on planted bugs."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from unittest.mock import patch

import numpy as np

from wardmesh.experiments import member
from wardmesh.experiments.bench.learner.bounds import CONFIDENCE, Bound, Guesses, lower_bound
from wardmesh.experiments.bench.learner.canaries import CANARIES, OTHERS_A_WINDOW, Game, Variant
from wardmesh.experiments.bench.learner.lifetime import lifetime
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.plan.options import RunOptions
from wardmesh.experiments.plan.sources import load_source
from wardmesh.experiments.reports.page import Cell, Section, Table
from wardmesh.models.encoding import Encoding
from wardmesh.models.privacy.ledger import Budget, epsilon_of
from wardmesh.models.privacy.mechanism import Doubles
from wardmesh.models.privacy.noise import Noise, discrete_gaussian, simulated
from wardmesh.models.registry import strategy_named
from wardmesh.streams.errors import InputError
from wardmesh.streams.records import UNLABELLED, Records
from wardmesh.streams.schema import Schema

COHORT_VISITS = 30_000
TRACED_AMONG = 2_000


@dataclass(frozen=True)
class Guessed:
    sums: Bound
    weights: Bound


@dataclass(frozen=True)
class Traced:
    """One patient, followed exactly through every sum."""

    epsilon: float
    same_bytes: bool
    """Whether the same noised sums gave the same releases with and without that patient."""


def variants(epsilon: float) -> dict[str, tuple[Variant, int]]:
    """Each with the number of runs that it is scored on."""
    once, twice = Budget(epsilon, releases_per_patient=1), Budget(epsilon)
    return {
        "default": (Variant(replace(once, repeats=True), windows=1), 100),
        "two releases a patient": (Variant(twice, windows=3), 50),
        "bug: no noise": (Variant(once, windows=1, noise=False), 10),
        "bug: no clipping": (Variant(once, windows=1, clipping=False), 10),
        "bug: a record released 20 times": (Variant(once, windows=20, ledger=False), 10),
    }


def run(bench: Bench) -> Section:
    options = bench.options
    if options.schema or options.mimic:
        raise InputError("the audit tests for patients' presence, so it runs on the built-in cohort only")
    if not strategy_named(options.strategy).private:
        raise InputError(f"strategy {options.strategy!r} claims no guarantee, so there is nothing to audit")
    # Run options rather than a bare seed, so that stored results lapse when the strategy's code changes.
    plain = RunOptions(seed=options.seed, strategy=options.strategy, epsilon=options.epsilon)
    tried = {
        name: (replace(variant, strategy=options.strategy, settings=options.settings), runs)
        for name, (variant, runs) in variants(options.epsilon).items()
    }
    guessed = bench.run({name: partial(guess, *each, plain) for name, each in tried.items()})
    traced = bench.run(
        {name: partial(trace, variant, plain) for name, (variant, _) in tried.items() if variant.noise}
    )
    lives = {"default, over two years": False, "bug: repeat visits are free": True}
    traced |= bench.run({name: partial(trace_life, plain, free_repeats=free) for name, free in lives.items()})
    bounds: list[list[Cell]] = [
        [name, each.sums.canaries, *_cells(each.sums), *_cells(each.weights), _verdict(each, options.epsilon)]
        for name, each in guessed.items()
    ]
    return Section(
        "Privacy audit",
        [
            f"The claim is ε = {options.epsilon:g}. All patients here are synthetic. A run has "
            f"{OTHERS_A_WINDOW:,} ordinary records in each window and {CANARIES} canary patients, "
            "each present on a coin's toss, with two visits in every window. The noise is OpenDP's.",
            Table(
                f"Lower bounds on ε, each with {CONFIDENCE:.0%} confidence",
                ["Mechanism", "Canaries", "Noised sums", "right", "Released weights", "right", "Claim"],
                bounds,
                "The tests are fitted, and the number of guesses chosen, on other runs than these.",
            ),
            Table(
                "The worst of three extreme patients, traced through every sum, on all the cohort's columns",
                ["Mechanism", "ε spent", "Same sums, same bytes"],
                [[name, each.epsilon, "yes" if each.same_bytes else "NO"] for name, each in traced.items()],
                "Over two years, the counts that close windows and the repeat visits are followed too.",
            ),
        ],
        {"guessed": guessed, "traced": traced},
    )


def guess(variant: Variant, runs: int, options: RunOptions, *, repeatable: bool = False) -> Guessed:
    """Practise on half as many runs as are then scored."""
    rng = np.random.default_rng(options.seed)
    noise: Noise = simulated(rng) if repeatable else discrete_gaussian
    game = Game.among(variant, *_cohort(COHORT_VISITS, options.seed), noise)
    coins = rng.random((runs + -(-runs // 2), CANARIES)) < 0.5
    sums, clues = map(np.concatenate, zip(*(game.play(each, noise) for each in coins), strict=True))
    present, practice, trial = coins.ravel(), slice(runs * CANARIES, None), slice(runs * CANARIES)
    weights = clues @ np.linalg.lstsq(clues[practice], present[practice] - 0.5)[0]

    def bound(scores: Doubles) -> Bound:
        practised, tried = (Guesses(present[part], scores[part]) for part in (practice, trial))
        return lower_bound(practised, tried, variant.budget.delta)

    return Guessed(bound(sums), bound(weights))


def trace(variant: Variant, options: RunOptions) -> Traced:
    schema, others = _cohort(TRACED_AMONG, options.seed)
    admitted = list(variant.admitted(1))
    with variant.planted():
        noise = simulated(np.random.default_rng(options.seed))
        without = variant.transcript(schema, None, [[others]] * len(admitted), noise, taught=True)
        withs = [
            without.on([[Records.concat([patient[chosen], others])] for chosen in admitted], taught=True)
            for patient in _extremes(schema)
        ]
    rho = max(map(without.distance, withs))
    return Traced(epsilon_of(rho, variant.budget.delta), all(map(without.same_bytes, withs)))


def trace_life(options: RunOptions, *, free_repeats: bool = False) -> Traced:
    schema, others = _cohort(TRACED_AMONG, options.seed)
    with (
        patch.object(member, "repeat_cost", lambda visits, *_: 0.0 * visits)
        if free_repeats
        else nullcontext()
    ):
        patient = _extremes(schema)[0]
        return Traced(*lifetime(schema, others, patient, options.strategy, options.epsilon, options.seed))


@cache
def _cohort(visits: int, seed: int) -> tuple[Schema, Records]:
    source = load_source(RunOptions(outcome="critical", rows=visits, seed=seed))
    records = source.records[source.records.labels != UNLABELLED]
    return source.schema, Records(records.values, records.labels)


def _extremes(schema: Schema) -> list[Records]:
    """Every column at its lowest, with the rare outcome; at its highest, without; and missing."""
    encoding, rng = Encoding(schema), np.random.default_rng(0)
    last = encoding.starts + encoding.sizes - 1
    patients = Records(encoding.values(np.stack([encoding.starts, last - 1, last]), rng), np.array([1, 0, 1]))
    return [patients[place : place + 1] for place in range(len(patients))]


def _cells(bound: Bound) -> list[Cell]:
    return [bound.epsilon, f"{bound.right:,} of {bound.guesses:,}"]


def _verdict(guessed: Guessed, claim: float) -> str:
    return "refuted" if max(guessed.sums.epsilon, guessed.weights.epsilon) > claim else "stands"
