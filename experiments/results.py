"""From what each hospital served during a run, to its scores beside the pooled model's."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Literal

import numpy as np
from pandas import DataFrame
from pydantic import BaseModel

from wardmesh.experiments.evaluation import UNSCORED, Holdout, HoldoutScores, sample
from wardmesh.experiments.member import Trace
from wardmesh.experiments.plan.plan import Plan, TriageScore
from wardmesh.experiments.validation import Validation, on_own_patients
from wardmesh.models.classifier import Classifier, Probabilities
from wardmesh.models.metrics import mean_of
from wardmesh.models.registry import strategy_named
from wardmesh.streams.export import prediction_columns
from wardmesh.streams.records import UNLABELLED

Which = Literal["alone", "mesh", "pooled"]
MODELS: tuple[Which, ...] = ("alone", "mesh", "pooled")
Scorer = Callable[[Classifier], HoldoutScores]

CURVE_POINTS = 10
CURVE_SITES = 10
CURVE_ROWS = 4000
CURVE_REFERENCE_ROWS = 1500


class Curve(BaseModel):
    """Scores after some batches (from 1), on a sample of the test rows so that they cost little."""

    batches: list[int]
    alone: list[HoldoutScores]
    mesh: list[HoldoutScores]
    pooled: HoldoutScores


class SiteResults(BaseModel):
    records: int
    absent: list[str]
    messages: int
    bytes_sent: int
    rejected: int
    releases: int = 0
    """The windows that it closed, with those that only sent the last release again."""
    unreleased_share: float | None = None
    """Of its labelled records, those that never reached a release. None unless the strategy is private."""
    alone: HoldoutScores
    mesh: HoldoutScores
    pooled: HoldoutScores
    curve: Curve | None


class Results(BaseModel):
    """The content of results.json. A measure is None where the test rows cannot give it."""

    strategy: str
    seed: int
    epsilon: float | None
    """None where the run has no privacy guarantee."""
    delta: float | None
    colluders: int | None = None
    """Under joint noise, ε holds if no more hospitals than this collude or deviate."""
    epsilon_if_more_collude: float | None = None
    settings: dict[str, object]
    schema_name: str
    label: str
    classes: list[str]
    synthetic: bool
    batches: int
    windows: int
    """Where each hospital decided for itself, the most that one closed."""
    span: float | None = None
    """In seconds."""
    backfill: bool = False
    test_rows: int
    labelled_test_rows: int
    notes: list[str]
    triage_scores: dict[str, TriageScore] = {}
    sites: dict[str, SiteResults]
    own_patients: Validation | None = None
    """Each hospital on its own share of the held-out rows."""
    left_out: Validation | None = None
    """Each hospital's patients under the models of a run without it."""

    def mean(self, which: Which, measure: str = "auroc") -> float | None:
        """Over the hospitals, each counting once."""
        return mean_of(getattr(getattr(site, which), measure) for site in self.sites.values())


def curve_batches(batches: int) -> list[int]:
    """The batches (from 0) whose models the learning curves show."""
    return sorted(set(np.linspace(0, batches - 1, CURVE_POINTS).round().astype(int).tolist()))


def evaluate(
    plan: Plan,
    traces: Mapping[str, Trace],
    *,
    pooled: bool = True,
    curves: bool = True,
    own: bool = False,
    left_out: Validation | None = None,
    predictions: Callable[[str, DataFrame], object] | None = None,
) -> Results:
    """Score every site. `predictions` is handed each one's table of probabilities for the test rows."""
    holdout = Holdout.of(plan.schema, plan.test, plan.pooled)
    labelled = plan.test[plan.test.labels != UNLABELLED]
    sampled = Holdout.of(plan.schema, sample(labelled, CURVE_ROWS), plan.pooled, CURVE_REFERENCE_ROWS)
    reference = plan.pooled_model if pooled and len(labelled) else None

    @cache
    def pooled_scores(rows: Holdout, absent: frozenset[str]) -> HoldoutScores:
        return rows.score(reference, absent) if reference else UNSCORED

    @cache
    def voted_scores(rows: Holdout, voters: Classifier) -> HoldoutScores:
        """Each member votes from its own columns, so none is absent, and all sites have one result."""
        votes = next(iter(traces.values())).votes
        return rows.score(voters, predicted=votes if rows is holdout else None)

    charted = list(plan.sites)[:: -(-len(plan.sites) // CURVE_SITES)] if curves and len(labelled) else []
    sites, private = {}, strategy_named(plan.strategy).private
    for name, site in plan.sites.items():
        trace, absent = traces[name], site.absent
        model = trace.model_after()
        score_alone: Scorer = partial(sampled.score, absent=absent)
        score_mesh = score_alone
        if model and trace.votes is not None:
            mesh, mesh_scores = trace.votes, voted_scores(holdout, model.mesh)
            score_mesh = partial(voted_scores, sampled)
        else:
            mesh, mesh_scores = _predict_and_score(holdout, model.mesh if model else None, absent)
        alone, alone_scores = _predict_and_score(holdout, model.alone if model else None, absent)
        if predictions:
            columns = prediction_columns(plan.schema)
            predictions(name, DataFrame(np.hstack([mesh, alone]), columns=columns))
        records = len(site.labelled)
        sites[name] = SiteResults(
            records=records,
            absent=sorted(absent),
            messages=trace.messages,
            bytes_sent=trace.bytes_sent,
            rejected=trace.rejected,
            releases=trace.releases,
            unreleased_share=1 - trace.released_records / records if private and records else None,
            alone=alone_scores,
            mesh=mesh_scores,
            pooled=pooled_scores(holdout, absent),
            curve=_curve(plan, trace, score_alone, score_mesh, pooled_scores(sampled, absent))
            if name in charted
            else None,
        )
    return Results(
        strategy=plan.strategy,
        seed=plan.seed,
        epsilon=plan.budget.epsilon if plan.budget else None,
        delta=plan.budget.delta if plan.budget else None,
        colluders=plan.colluders,
        epsilon_if_more_collude=plan.epsilon_if_more_collude,
        settings=dict(plan.settings),
        schema_name=plan.schema.name,
        label=plan.schema.label,
        classes=list(plan.schema.classes),
        synthetic=plan.schema.synthetic,
        batches=plan.batches,
        windows=plan.windows or max(site.releases for site in sites.values()),
        span=plan.span,
        backfill=plan.backfill,
        test_rows=len(plan.test),
        labelled_test_rows=len(labelled),
        notes=[*plan.notes, *_run_notes(traces)],
        triage_scores=dict(plan.triage_scores),
        sites=sites,
        own_patients=on_own_patients(plan, traces) if own else None,
        left_out=left_out,
    )


def _predict_and_score(
    holdout: Holdout, classifier: Classifier | None, absent: frozenset[str]
) -> tuple[Probabilities, HoldoutScores]:
    if classifier is None or not len(holdout.test):
        return np.full((len(holdout.test), len(holdout.schema.classes)), np.nan, np.float32), UNSCORED
    predicted = holdout.predict(classifier, absent)
    return predicted, holdout.score(classifier, absent, predicted)


def _curve(plan: Plan, trace: Trace, alone: Scorer, mesh: Scorer, pooled: HoldoutScores) -> Curve:
    served = {b + 1: model for b in curve_batches(plan.batches) if (model := trace.model_after(b))}
    return Curve(
        batches=list(served),
        alone=[alone(model.alone) for model in served.values()],
        mesh=[mesh(model.mesh) for model in served.values()],
        pooled=pooled,
    )


def _run_notes(traces: Mapping[str, Trace]) -> list[str]:
    refusing = [
        f"{name} refused {t.rejected} of its peers' messages" for name, t in traces.items() if t.rejected
    ]
    if void := max(trace.void_windows for trace in traces.values()):
        refusing.append(f"joint windows that ended on an impossible total: {void}")
    return refusing + [
        f"{name} has no model, so no predictions" for name, t in traces.items() if not t.models
    ]
