"""Each hospital's models on its own held-out patients, and its patients under models that never saw it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel

from wardmesh.experiments.evaluation import Holdout, Predictor
from wardmesh.experiments.logistic import LogisticRegression
from wardmesh.experiments.member import Trace
from wardmesh.experiments.plan.plan import Plan
from wardmesh.experiments.plan.splits import patient_codes
from wardmesh.experiments.simulator import Simulator
from wardmesh.models.classifier import Probabilities
from wardmesh.models.privacy.joint import FEWEST_MEMBERS
from wardmesh.node.scoring.clustered import Measure, mean_auroc, scored_classes
from wardmesh.streams.errors import InputError
from wardmesh.streams.records import UNLABELLED, Records

RIVALS = ("alone", "logistic", "pooled")
_FEWEST_FOR_A_VARIANCE = 2


class Auroc(BaseModel):
    """With its 95% interval by patient, if at least ten rows have the outcome and ten lack it."""

    value: float
    low: float | None = None
    high: float | None = None


class Validated(BaseModel):
    records: int
    patients: int
    auroc: dict[str, Auroc] = {}
    """Of "mesh" and of `RIVALS`. Empty unless at least two rows have the outcome and two lack it."""
    gain: dict[str, Auroc] = {}
    """The mesh model's AUROC less that of each of `RIVALS`, paired."""


class Validation(BaseModel):
    sites: dict[str, Validated]
    mean: Validated
    """Over the hospitals that have figures, each counting once. Its interval is for these hospitals."""


@dataclass(frozen=True, eq=False)
class _Measured:
    rows: Records
    aurocs: Mapping[str, Measure]


def on_own_patients(plan: Plan, traces: Mapping[str, Trace]) -> Validation | None:
    """None where the test rows were given, since they then belong to no hospital."""
    if not plan.test_is_held_out:
        return None
    measured = {}
    for name, site in plan.sites.items():
        places = site.held_out[plan.test.labels[site.held_out] != UNLABELLED]
        rows, trace, answers = plan.test[places], traces[name], {}
        if (model := trace.model_after()) and len(site.labelled) and _classes(plan, rows):
            logistic = LogisticRegression(plan.schema, site.labelled)
            models: dict[str, Predictor] = {"mesh": model.mesh, "alone": model.alone, "logistic": logistic}
            models["pooled"] = plan.pooled_model
            answers = {key: [_predicted(plan, each, rows, site.absent)] for key, each in models.items()}
            if trace.votes is not None:
                answers["mesh"] = [trace.votes[places]]
        measured[name] = _measured(plan, rows, answers)
    return _validation(plan, measured)


def leaving_each_out(plan: Plan, after_each: Callable[[], object] = lambda: None) -> Validation:
    """A run without each hospital, scored on all of its patients. "mesh" and "alone" are means over the
    other hospitals' models, and "logistic" and "pooled" are fitted to all their records together."""
    if len(plan.sites) < 2:
        raise InputError("--leave-out needs at least two hospitals: one to leave out, and one to learn")
    measured = {}
    for name, site in plan.sites.items():
        others = _without(plan, name)
        held = plan.test[site.held_out]
        rows = _strangers(Records.concat([site.labelled, held[held.labels != UNLABELLED]]), others.pooled)
        answers: dict[str, list[Probabilities]] = {}
        if len(others.pooled) and _classes(plan, rows):
            traces = Simulator(others, keep=()).run()
            served = [(m, others.sites[n].absent) for n, t in traces.items() if (m := t.model_after())]
            for key in ("mesh", "alone") if served else ():
                answers[key] = [_predicted(plan, getattr(m, key), rows, absent) for m, absent in served]
            if served:
                answers["logistic"] = [LogisticRegression(plan.schema, others.pooled).predict(rows.values)]
                answers["pooled"] = [others.pooled_model.predict(rows.values)]
        measured[name] = _measured(plan, rows, answers)
        after_each()
    return _validation(plan, measured)


def _without(plan: Plan, name: str) -> Plan:
    others, members = plan.without([name]), len(plan.sites) - 1
    joint = plan.colluders is not None and members >= FEWEST_MEMBERS
    return replace(others, colluders=min(plan.colluders or 0, members - 1) if joint else None)


def _strangers(rows: Records, learned: Records) -> Records:
    """Less the patients who also came to another hospital."""
    if rows.patients is None or learned.patients is None:
        return rows
    known = set(learned.patients.tolist()) - {""}
    return rows[np.array([each not in known for each in rows.patients.tolist()], np.bool_)]


def _classes(plan: Plan, rows: Records) -> list[int]:
    """Those with enough rows for an interval or, if none has, for a variance."""
    classes = len(plan.schema.classes)
    return scored_classes(rows.labels, classes) or scored_classes(
        rows.labels, classes, _FEWEST_FOR_A_VARIANCE
    )


def _predicted(plan: Plan, model: Predictor, rows: Records, absent: frozenset[str]) -> Probabilities:
    return Holdout(plan.schema, rows, rows.values[:0], 0.0).predict(model, absent)


def _measured(plan: Plan, rows: Records, answers: Mapping[str, Sequence[Probabilities]]) -> _Measured:
    classes = _classes(plan, rows)
    aurocs = {
        key: Measure.mean([mean_auroc(rows.labels, each, classes) for each in several])
        for key, several in answers.items()
    }
    return _Measured(rows, aurocs)


def _validation(plan: Plan, measured: Mapping[str, _Measured]) -> Validation:
    scored = [each for each in measured.values() if each.aurocs]
    rows = Records.concat([each.rows for each in scored]) if scored else Records.empty(plan.schema)
    means = {
        key: Measure(
            float(np.mean([each.aurocs[key].value for each in scored])),
            np.concatenate([each.aurocs[key].terms for each in scored]) / len(scored),
        )
        for key in (scored[0].aurocs if scored else ())
    }
    sites = {name: _validated(plan, each) for name, each in measured.items()}
    return Validation(sites=sites, mean=_validated(plan, _Measured(rows, means)))


def _validated(plan: Plan, measured: _Measured) -> Validated:
    patients, aurocs = patient_codes(measured.rows), measured.aurocs
    enough = scored_classes(measured.rows.labels, len(plan.schema.classes))

    def stated(measure: Measure, least: float) -> Auroc:
        return Auroc(**dict(measure.interval(patients, least))) if enough else Auroc(value=measure.value)

    return Validated(
        records=len(patients),
        patients=len(np.unique(patients)),
        auroc={key: stated(each, 0.0) for key, each in aurocs.items()},
        gain={key: stated(aurocs["mesh"] - aurocs[key], -1.0) for key in RIVALS if aurocs},
    )
