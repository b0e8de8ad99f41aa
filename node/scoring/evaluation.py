"""Alone, mesh and a score that the hospital already uses, compared on the labelled rows of one file.

The decision curve gives, for acting at a risk of p among n patients (Vickers and Elkin, 2006):

    net benefit = (true positives - false positives * p / (1 - p)) / n
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from wardmesh.models import metrics
from wardmesh.models.classifier import Probabilities
from wardmesh.models.metrics import Ranking, Risks, Truth
from wardmesh.node.scoring.delong import FEWEST_EVENTS, Comparison, PairedScores, compare, evaluated_classes
from wardmesh.node.scoring.performance import Band, calibration_bands
from wardmesh.node.scoring.subgroups import Answers, Breakdown, Grouping, break_down, number_in
from wardmesh.node.serving import Served
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store import facts, monitoring
from wardmesh.node.store.database import Database
from wardmesh.node.store.intake.sources import RowsWithoutIds
from wardmesh.node.store.pseudonyms import Pseudonyms, digest_of
from wardmesh.streams.errors import InputError
from wardmesh.streams.files import read_chunks
from wardmesh.streams.parsing.cells import Blanks, spelling
from wardmesh.streams.schema import fold

MOST_CUTOFFS = 8
_CURVE_RISKS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)


class OperatingPoint(BaseModel):
    alerts_per_100: float
    recall: float | None
    precision: float


class Cutoff(BaseModel):
    """A cut-off of the hospital's score, and the alerts that each model needs for the same recall."""

    value: float
    recall: float
    alerts_per_100: dict[str, float]


class NetBenefit(BaseModel):
    risk: float
    per_100: dict[str, float]


class Measures(BaseModel):
    auprc: float | None
    calibration_error: float | None
    predicted_share: float | None = None
    """The mean risk, to compare with the outcome's share. This field and the next two need two classes."""
    calibration: list[Band] = []
    at_threshold: OperatingPoint | None = None


class ExistingScore(BaseModel):
    """The hospital's own score against the models, on the rows that have it."""

    column: str
    records: int
    lower_is_riskier: bool
    """The direction is chosen to favour the score."""
    auprc: float | None
    against: dict[str, Comparison]
    cutoffs: list[Cutoff]


class Evaluation(BaseModel):
    model_version: int
    synthetic: bool
    records: int
    unlabelled: int
    already_seen: int
    """Rows that the node had stored, on which its models would look too good."""
    includes_seen: bool
    outcomes: int | None
    threshold: float | None
    mesh_against_alone: Comparison
    models: dict[str, Measures]
    score: ExistingScore | None
    net_benefit: list[NetBenefit]
    """With a score, on the rows that have it."""
    subgroups: list[Breakdown] = []


@dataclass(frozen=True, eq=False)
class _Rows:
    labels: NDArray[np.int64]
    seen: Truth
    scores: NDArray[np.float64]
    mesh: Probabilities
    alone: Probabilities
    patients: NDArray[np.object_]
    grouped_by: NDArray[np.object_]
    """A column of cells for each grouping."""

    def __getitem__(self, rows: Truth) -> "_Rows":
        return _Rows(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def risks(self) -> dict[str, Risks]:
        return {"mesh": self.mesh[:, 1], "alone": self.alone[:, 1]}


def evaluate(
    setup: Setup,
    database: Database,
    path: Path,
    *,
    score: str | None = None,
    version: int | None = None,
    include_seen: bool = False,
    by: Sequence[str] = (),
) -> Evaluation:
    served = Served.load(database, setup, version)
    schema, two = served.version.schema, served.threshold is not None
    if score and not two:
        raise InputError(
            f"{setup.folder.schema}: one score cannot rank more than two classes; leave --score out"
        )
    groupings = [Grouping.named(schema, column) for column in {fold(each): each for each in by}.values()]
    for column in by:
        if fold(column) in {fold(name) for name in (schema.label, schema.id, schema.patient) if name}:
            raise InputError(f"--by {column}: that is the outcome or an id; name a column such as sex or age")
    everything = _read(setup, database, served, path, score, groupings)
    labelled = everything[everything.labels >= 0]
    rows = labelled if include_seen else labelled[~labelled.seen]
    classes = evaluated_classes(len(schema.classes))
    compared = compare(
        [PairedScores.of_scores(rows.labels == n, rows.mesh[:, n], rows.alone[:, n]) for n in classes]
    )
    if compared is None:
        raise InputError(f"{path}: {_why_too_few(labelled, rows, schema.label)}")
    scored = rows[np.isfinite(rows.scores)] if score else rows
    existing = _existing_score(scored, score, path) if score else None
    ranks = scored.scores * (-1 if existing.lower_is_riskier else 1) if existing else None
    return Evaluation(
        model_version=served.version.number,
        synthetic=schema.synthetic,
        records=len(rows.labels),
        unlabelled=len(everything.labels) - len(labelled.labels),
        already_seen=int(labelled.seen.sum()),
        includes_seen=include_seen,
        outcomes=int(rows.labels.sum()) if two else None,
        threshold=served.threshold,
        mesh_against_alone=compared,
        models={name: _measures(rows.labels, getattr(rows, name), served) for name in ("mesh", "alone")},
        score=existing,
        net_benefit=net_benefits(scored.labels == 1, scored.risks, ranks) if two else [],
        subgroups=_subgroups(rows, served, groupings),
    )


def _subgroups(rows: _Rows, served: Served, groupings: Sequence[Grouping]) -> list[Breakdown]:
    if not groupings:
        return []
    # A row that names no patient is a patient of its own.
    named = np.unique(rows.patients, return_inverse=True)[1]
    patients = np.where(rows.patients == "", len(named) + np.arange(len(named)), named)
    probabilities = {"mesh": rows.mesh, "alone": rows.alone}
    decisions = {name: served.decide(each) for name, each in probabilities.items()}
    answers = Answers(served.version.schema, rows.labels, patients, probabilities, decisions)
    return [break_down(answers, *each) for each in zip(groupings, rows.grouped_by.T, strict=True)]


def _read(
    setup: Setup,
    database: Database,
    served: Served,
    path: Path,
    score: str | None,
    groupings: Sequence[Grouping],
) -> _Rows:
    schema, model = served.version.schema, served.version.model
    pseudonyms, blanks, parts, start = Pseudonyms(setup.folder.secret()), Blanks(schema.missing), [], 0
    source = digest_of(path)
    unnamed = RowsWithoutIds(database, schema, facts.SCHEMA.get(database) or 0, pseudonyms, source)
    extra = dict.fromkeys(
        [*[score or ""] * bool(score), *(each.column for each in groupings if not each.is_known)]
    )
    for chunk in read_chunks(path, schema, absent=served.absent, purpose="predict", extra=list(extra)):
        records, count = chunk.records, len(chunk.records)
        texts = chunk.extra[score].tolist() if score else [""] * count
        numbers = {text: number_in(spelling(text), blanks, schema.decimal) for text in set(texts)}
        seen = monitoring.are_seen(database, pseudonyms.of_records(records, source, start))
        scores = np.array([numbers[text] for text in texts], np.float64)
        answers = (classifier.predict(records.values) for classifier in (model.mesh, model.alone))
        patients = np.full(count, "", object) if records.patients is None else records.patients
        cells = np.array([each.cells(records.values, chunk.extra) for each in groupings], object)
        cells = cells.reshape(len(groupings), count).T
        parts.append((records.named, records.labels, seen, scores, *answers, patients, cells))
        unnamed.add(records, start)
        start += count
    named, *columns = (np.concatenate(same) for same in zip(*parts, strict=True))
    rows = _Rows(*columns)
    # A row without an id is keyed by its file and its place in it. Learning may have refused rows that are
    # read here, which shifts the places, so one match marks all such rows.
    rows.seen[~named] = rows.seen[~named].any()
    rows.seen[unnamed.known()] = True
    return rows


def _why_too_few(labelled: _Rows, rows: _Rows, label: str) -> str:
    if not len(labelled.labels):
        return f"no row has one of the schema's classes in a column {label!r}; give a file with outcomes"
    need = f"it takes at least {FEWEST_EVENTS} rows with the outcome and {FEWEST_EVENTS} without"
    if seen := len(labelled.labels) - len(rows.labels):
        return (
            f"this node has already stored {seen:,} of its {len(labelled.labels):,} labelled rows, and "
            f"{need} that are new to it; give later records, or keep those rows with --include-seen"
        )
    return f"{need}; give more records"


def _measures(labels: NDArray[np.int64], probabilities: Probabilities, served: Served) -> Measures:
    scores = metrics.score(labels, probabilities)
    found = Measures(auprc=scores.auprc, calibration_error=scores.calibration_error)
    if served.threshold is not None:
        truth, risks = labels == 1, probabilities[:, 1]
        found.predicted_share = float(risks.mean())
        found.calibration = calibration_bands(truth, risks, np.ones(len(truth), np.int64))
        alerts = served.decide(probabilities) == 1
        precision, recall = metrics.precision_recall(truth, alerts)
        rate = 100 * float(alerts.mean())
        found.at_threshold = OperatingPoint(alerts_per_100=rate, recall=recall, precision=precision)
    return found


def _existing_score(rows: _Rows, column: str, path: Path) -> ExistingScore:
    truth = rows.labels == 1
    lower = (metrics.auroc(truth, rows.scores) or 0) < 0.5
    ranks = -rows.scores if lower else rows.scores
    against = {
        name: compare([PairedScores.of_scores(truth, risks, ranks)]) for name, risks in rows.risks.items()
    }
    if not all(against.values()):
        raise InputError(
            f"{path}: column {column!r} is a number in {len(truth):,} labelled rows, {truth.sum():,} with "
            f"the outcome; a score needs at least {FEWEST_EVENTS} rows with it and {FEWEST_EVENTS} without"
        )
    return ExistingScore(
        column=column,
        records=len(truth),
        lower_is_riskier=lower,
        auprc=Ranking.of(truth, ranks).auprc(),
        against={name: each for name, each in against.items() if each},
        cutoffs=cutoffs(truth, rows.risks, ranks, -1 if lower else 1),
    )


def cutoffs(truth: Truth, models: Mapping[str, Risks], ranks: Risks, sign: int) -> list[Cutoff]:
    """`ranks` is the score times `sign`, so that higher is riskier."""
    score = Ranking.of(truth, ranks)
    rankings = {name: Ranking.of(truth, risks) for name, risks in models.items()} | {"score": score}
    places = np.arange(len(score.hits) - 1)  # the last would flag everyone
    if len(places) > MOST_CUTOFFS:
        places = np.unique(
            np.searchsorted(score.hits, np.linspace(0.25, 0.95, MOST_CUTOFFS) * score.hits[-1])
        )

    def alerts(ranking: Ranking, place: int) -> float:
        at = place if ranking is score else np.searchsorted(ranking.hits, score.hits[place])
        return 100 * float(ranking.hits[at] + ranking.false_alarms[at]) / len(truth)

    return [
        Cutoff(
            value=sign * score.thresholds[place],
            recall=score.hits[place] / score.hits[-1],
            alerts_per_100={name: alerts(ranking, place) for name, ranking in rankings.items()},
        )
        for place in places.tolist()
        if score.hits[place]
    ]


def net_benefits(truth: Truth, models: Mapping[str, Risks], ranks: Risks | None) -> list[NetBenefit]:
    """A model alerts from each risk up. A score is not a probability, so it gets its best cut-off there."""
    share, score = float(truth.mean()), None if ranks is None else Ranking.of(truth, ranks)
    found = []
    for risk in (each for each in _CURVE_RISKS if share / 6 <= each <= max(0.05, 10 * share)):
        worth = np.where(truth, 1, -risk / (1 - risk))
        sums = {name: worth[risks >= risk].sum() for name, risks in models.items()}
        if score:
            sums["score"] = max(0, (score.hits - score.false_alarms * risk / (1 - risk)).max())
        sums["everyone"] = worth.sum()
        found.append(
            NetBenefit(risk=risk, per_100={name: 100 * each / len(truth) for name, each in sums.items()})
        )
    return found
