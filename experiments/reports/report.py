"""The report of one run: did joining help each hospital, and what did it send?"""

from wardmesh.experiments.evaluation import THRESHOLD_RULE
from wardmesh.experiments.plan.options import WEEK
from wardmesh.experiments.reports.page import (
    NO_GUARANTEE,
    Block,
    Cell,
    Chart,
    Page,
    Section,
    Series,
    Subplot,
    Table,
    spell_interval,
)
from wardmesh.experiments.reports.rendering import as_text
from wardmesh.experiments.results import CURVE_ROWS, MODELS, Curve, Results
from wardmesh.experiments.validation import RIVALS, Validation
from wardmesh.models.metrics import mean_of
from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.registry import strategy_named

SYNTHETIC = "Synthetic data: these patients are made up, so the scores say nothing about real care."
MEASURES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "precision": "Precision",
    "recall": "Recall",
    "calibration_error": "Calibration error",
}


def report(results: Results) -> Page:
    sections = [_scores(results), *_validations(results), *_curves(results), _traffic(results)]
    if results.notes:
        sections.append(Section("About the data", results.notes))
    return _page(results, sections)


def summary(results: Results) -> str:
    """The table that ends a run in the terminal."""
    return as_text(_page(results, [_scores(results), *_validations(results)]))


def privacy_terms(budget: Budget | Results | None) -> str:
    if budget is None or budget.epsilon is None:
        return "no privacy guarantee"
    terms = f"ε = {budget.epsilon:g}, δ = {budget.delta:g}"
    if isinstance(budget, Results) and budget.epsilon_if_more_collude:
        assumption = f"at most {budget.colluders} of the {len(budget.sites)} collude or deviate"
        terms += f" with joint noise if {assumption}, and ε = {budget.epsilon_if_more_collude:.3g} if more do"
    return terms


def calendar_terms(span: float | None) -> str:
    """Of a run that follows a node's calendar, which is a backfill unless it has a span."""
    return f"span: {span / WEEK:g}w" if span else "backfill"


def _page(results: Results, sections: list[Section]) -> Page:
    private = results.epsilon is not None
    facts = [
        f"{len(results.sites)} hospital{'s' * (len(results.sites) > 1)}",
        f"{sum(site.records for site in results.sites.values()):,} records",
        f"strategy {results.strategy}",
        privacy_terms(results),
        f"batches: {results.batches}",
        *_calendar(results),
        f"seed {results.seed}",
        *(f"{key} = {value}" for key, value in results.settings.items()),
    ]
    cautions = [SYNTHETIC] * results.synthetic
    if not private:
        cautions.append(f"Not private: what {results.strategy} shared in this run may reveal patients.")
    if not results.labelled_test_rows:
        cautions.append("The test rows have no labels, so there are predictions but no scores.")
    means = {f"AUROC {which}": results.mean(which) for which in MODELS}
    headline = {name: mean for name, mean in means.items() if mean is not None}
    return Page(f"Predicting {results.label} ({results.schema_name})", facts, cautions, sections, headline)


def _calendar(results: Results) -> list[str]:
    """How the windows came about, and what they held."""
    if not (results.span or results.backfill):
        return [f"windows: {results.windows}"]
    how = calendar_terms(results.span)
    sites = results.sites.values()
    unreleased = [s.unreleased_share * s.records for s in sites if s.unreleased_share is not None]
    if not unreleased:
        return [how, f"windows: {results.windows}" + " (one for each batch)" * bool(results.span)]
    fewest, most = (each(site.releases for site in sites) for each in (min, max))
    return [
        how,
        f"releases from each hospital: {fewest}" + f" to {most}" * (most > fewest),
        f"records in no release: {sum(unreleased) / sum(site.records for site in sites):.1%}",
    ]


def _scores(results: Results) -> Section:
    if not results.labelled_test_rows:
        return Section(
            "Predictions", [f"Each hospital predicted {results.test_rows:,} rows: see predictions/."]
        )
    names = {which: which + NO_GUARANTEE * (which == "mesh" and results.epsilon is None) for which in MODELS}
    rows: list[list[Cell]] = []
    for name, site in results.sites.items():
        for which in MODELS:
            first: list[Cell] = [name, site.records] if which == MODELS[0] else ["", ""]
            rows.append([*first, names[which], *(getattr(getattr(site, which), m) for m in MEASURES)])
    for which in MODELS if len(results.sites) > 1 else ():
        means = [results.mean(which, measure) for measure in MEASURES]
        rows.append(["mean" if which == MODELS[0] else "", "", names[which], *means])
    title = f"Scores on {results.labelled_test_rows:,} test rows"
    note = "" if results.mean("mesh") is not None else "AUROC and AUPRC need test rows of two classes."
    blocks: list[Block] = [
        "Alone is a hospital's model without its peers, and mesh its model with them. Pooled is one model "
        "trained on every hospital's records together, which hospitals cannot do: it is the mark to aim at.",
        *_verdict(results),
        Table(title, ["Hospital", "Records", "Model", *MEASURES.values()], rows, note),
        THRESHOLD_RULE,
        *_triage(results),
    ]
    return Section("Did joining help?", blocks)


def _validations(results: Results) -> list[Section]:
    intervals = (
        "In brackets are 95% intervals by patient, paired for a gain; they need ten rows with the outcome "
        "and ten without. They leave out what another draw of the training records or the noise would change."
    )
    sections = []
    if (own := results.own_patients) and own.mean.auroc:
        note = f"Logistic is a plain logistic regression on that hospital's own records. {intervals}"
        tables = _validation_tables(results, own, "each hospital's own held-out patients", note)
        sections.append(Section("On each hospital's own patients", tables))
    if results.left_out:
        note = (
            "Alone and mesh are means over the other hospitals' models. Logistic is a plain logistic "
            "regression on all their records together. Patients who also came to another are not scored. "
            f"{intervals}"
        )
        tables = _validation_tables(
            results, results.left_out, "a hospital that was left out of the run", note
        )
        sections.append(Section("External validation", tables))
    return sections


def _validation_tables(results: Results, found: Validation, whom: str, note: str) -> list[Table]:
    lines = [*found.sites.items(), *[("mean", found.mean)] * (len(found.sites) > 1)]
    mesh, models = "mesh" + NO_GUARANTEE * (results.epsilon is None), ("mesh", *RIVALS)
    aurocs: list[list[Cell]] = [
        [name, each.records, each.patients, *(spell_interval(each.auroc.get(key)) for key in models)]
        for name, each in lines
    ]
    gains: list[list[Cell]] = [
        [name, *(spell_interval(each.gain.get(key), "+.3f") for key in RIVALS)] for name, each in lines
    ]
    return [
        Table(f"AUROC on {whom}", ["Hospital", "Rows", "Patients", mesh, *RIVALS], aurocs),
        Table(f"What {mesh} gains there", ["Hospital", *(f"over {key}" for key in RIVALS)], gains, note),
    ]


def _triage(results: Results) -> list[Table]:
    rows: list[list[Cell]] = [[name, s.rows, s.auroc, s.auprc] for name, s in results.triage_scores.items()]
    note = "From the table's score_ columns, where higher is sicker, on the test rows that have each."
    table = Table("Triage scores, for comparison", ["Score", "Rows", "AUROC", "AUPRC"], rows, note)
    return [table] if rows else []


def _verdict(results: Results) -> list[str]:
    pairs = [(site.mesh.auroc, site.alone.auroc) for site in results.sites.values()]
    gains = [mesh - alone for mesh, alone in pairs if mesh is not None and alone is not None]
    if not gains:
        return []
    return [
        f"Mesh has the higher AUROC at {sum(gain > 0 for gain in gains)} of {len(gains)} hospitals. "
        f"Its gain runs from {min(gains):+z.3f} to {max(gains):+z.3f}, in this one run."
    ]


def _curves(results: Results) -> list[Section]:
    curves = {name: site.curve for name, site in results.sites.items() if site.curve and site.curve.batches}
    if not curves or results.batches == 1:
        return []
    sampled = results.labelled_test_rows > CURVE_ROWS
    note = f"On a sample of {CURVE_ROWS:,} test rows, so the ends differ a little from the table." * sampled
    each = [_panel(name, [curve], "auroc") for name, curve in curves.items()]
    means = [_panel(MEASURES[m], list(curves.values()), m) for m in ("auprc", "precision", "recall")]
    charts = [
        Chart("AUROC as the batches arrive", "Batch", "AUROC", each, note),
        Chart(f"The mean of those {len(curves)} hospitals", "Batch", "Score", means),
    ]
    return [Section("Learning curves", charts)]


def _panel(title: str, curves: list[Curve], measure: str) -> Subplot:
    batches = sorted({batch for curve in curves for batch in curve.batches})
    series = []
    for which in ("alone", "mesh"):
        points = [dict(zip(curve.batches, getattr(curve, which), strict=True)) for curve in curves]
        means = [mean_of(getattr(each[b], measure) for each in points if b in each) for b in batches]
        series.append(Series(which, batches, means))
    pooled = mean_of(getattr(curve.pooled, measure) for curve in curves)
    return Subplot(title, [*series, Series("pooled", batches, [pooled] * len(batches), dashed=True)])


def _traffic(results: Results) -> Section:
    if results.epsilon is None:
        terms = "This run had no privacy guarantee."
    else:
        terms = (
            f"{strategy_named(results.strategy).discloses} All that a hospital sent is differentially "
            f"private for each of its patients, at {privacy_terms(results)}."
        )
    rows: list[list[Cell]] = [[name, s.messages, s.bytes_sent] for name, s in results.sites.items()]
    columns = ["Hospital", "Messages", "Bytes"]
    if (results.span or results.backfill) and strategy_named(results.strategy).private:
        columns += ["Releases", "Share of records in none"]
        for row, site in zip(rows, results.sites.values(), strict=True):
            row += [site.releases, site.unreleased_share]
    table = Table(f"Sent to peers{NO_GUARANTEE * (results.epsilon is None)}", columns, rows)
    caveat = "This report and the files beside it come straight from the records: no guarantee covers them."
    return Section("What left each hospital", [terms, table, caveat])
