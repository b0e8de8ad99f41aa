"""Does a hospital's model keep what its earlier batches taught, and learn what only its peers saw?"""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from wardmesh.experiments.evaluation import Holdout, HoldoutScores, auroc_of, averaged
from wardmesh.experiments.member import Trace
from wardmesh.experiments.plan.plan import Plan, Site
from wardmesh.models.metrics import mean_of, score
from wardmesh.streams.records import UNLABELLED, Records

UPDATES = (0.1, 0.25, 0.5, 0.75, 1.0)
"""How far into the stream the measured updates lie: batches 2, 5, 10, 15 and 20 of 20."""
EARLY_SHARE = 0.25
REFERENCE_ROWS = 2000


class Retention(BaseModel):
    """Means over the hospitals, each on its own held-out patients. Batches count from 1."""

    before: dict[int, HoldoutScores]
    after: dict[int, HoldoutScores]
    """On the batches before this one."""
    early: dict[int, float | None]
    """AUROC on the first quarter of the stream, after this batch."""
    backward_transfer: float | None
    """AUROC on each batch at the end, less that just after it was learned. Below zero is forgetting."""


class CrossSite(BaseModel):
    """How the alone or the mesh models do on other hospitals' patients."""

    others: HoldoutScores
    """The mean over the hospitals, each on all the others' held-out patients."""
    matrix: list[list[float | None]]
    """AUROC of each hospital's model (row) on each hospital's held-out patients (column)."""


class Diffusion(BaseModel):
    alone: CrossSite
    mesh: CrossSite
    spread: list[float | None]
    """If asked for: the other hospitals' mean AUROC on the first one's patients, after each batch."""


def retention(plan: Plan, traces: dict[str, Trace]) -> Retention:
    pairs = [(site, traces[name]) for name, site in plan.sites.items()]
    updates = sorted({max(2, round(share * plan.batches)) for share in UPDATES} if plan.batches > 1 else ())
    scores = {batch: [_around(plan, *pair, batch - 1) for pair in pairs] for batch in updates}
    quarter = max(1, round(EARLY_SHARE * plan.batches))

    def auroc_after(site: Site, trace: Trace, rows: NDArray[np.bool_], batch: int) -> float | None:
        model = trace.model_after(batch)
        return auroc_of(model.mesh, plan.test[site.held_out[rows]]) if model else None

    def transfer(site: Site, trace: Trace, batch: int) -> float | None:
        then, now = (
            auroc_after(site, trace, site.held_out_batches == batch, b) for b in (batch, plan.batches)
        )
        return None if then is None or now is None else now - then

    return Retention(
        before={batch: averaged([each[0] for each in scores[batch] if each]) for batch in updates},
        after={batch: averaged([each[1] for each in scores[batch] if each]) for batch in updates},
        early={
            batch + 1: mean_of(
                auroc_after(site, trace, site.held_out_batches < quarter, batch) for site, trace in pairs
            )
            for batch in range(quarter - 1, plan.batches)
        },
        backward_transfer=mean_of(transfer(*pair, b) for pair in pairs for b in range(plan.batches - 1)),
    )


def _around(plan: Plan, site: Site, trace: Trace, batch: int) -> list[HoldoutScores]:
    """The scores on earlier batches just before and just after `batch`, if there were models then."""
    earlier = site.replay.records[site.replay.known < batch]
    test = plan.test[site.held_out[site.held_out_batches < batch]]
    holdout = Holdout.of(plan.schema, test, earlier[earlier.labels != UNLABELLED], REFERENCE_ROWS)
    before, after = trace.model_after(batch - 1), trace.model_after(batch)
    return [holdout.score(before.mesh), holdout.score(after.mesh)] if before and after else []


def diffusion(plan: Plan, traces: dict[str, Trace], *, follow_first: bool) -> Diffusion:
    (_, first), *rest = plan.sites.items()
    spread = []
    for batch in range(plan.batches) if follow_first else ():
        models = [model for name, _ in rest if (model := traces[name].model_after(batch))]
        spread.append(mean_of(auroc_of(model.mesh, plan.test[first.held_out]) for model in models))
    return Diffusion(
        alone=_cross_site(plan, traces, "alone"), mesh=_cross_site(plan, traces, "mesh"), spread=spread
    )


def _cross_site(plan: Plan, traces: dict[str, Trace], which: str) -> CrossSite:
    others = []
    matrix: list[list[float | None]] = []
    for name, site in plan.sites.items():
        if (model := traces[name].model_after()) is None:
            matrix.append([None] * len(plan.sites))
            continue
        classifier, away = getattr(model, which), np.setdiff1d(np.arange(len(plan.test)), site.held_out)
        predicted = classifier.predict(plan.test.values)
        holdout = Holdout.of(plan.schema, plan.test[away], plan.without([name]).pooled, REFERENCE_ROWS)
        others.append(holdout.score(classifier, predicted=predicted[away]))
        matrix.append([_auroc(plan.test[s.held_out], predicted[s.held_out]) for s in plan.sites.values()])
    return CrossSite(others=averaged(others), matrix=matrix)


def _auroc(test: Records, predicted: NDArray[np.float32]) -> float | None:
    labelled = test.labels != UNLABELLED
    return score(test.labels[labelled], predicted[labelled]).auroc
