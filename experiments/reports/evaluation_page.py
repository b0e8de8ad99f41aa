"""What `wardmesh evaluate` says, as a page."""

from collections.abc import Iterator

from wardmesh.experiments.reports.page import (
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
from wardmesh.experiments.reports.subgroups import subgroup_section
from wardmesh.node.scoring.delong import Comparison
from wardmesh.node.scoring.evaluation import Evaluation, ExistingScore


def evaluation_page(found: Evaluation, name: str) -> Page:
    facts = [f"model {found.model_version}", f"{found.records:,} labelled records"]
    if found.outcomes is not None:
        facts.append(f"{found.outcomes:,} with the outcome ({found.outcomes / found.records:.1%})")
    sections = [Section("Results", overall_results(found)), *map(subgroup_section, found.subgroups)]
    return Page(f"Evaluation on {name}", facts, list(cautions(found)), sections, footer="")


def overall_results(found: Evaluation) -> list[Block]:
    return [_models(found), _differences(found), *_alerts(found), *_benefit(found), *_calibration(found)]


def cautions(found: Evaluation) -> Iterator[str]:
    if found.synthetic:
        yield "The patients are synthetic: these figures say nothing of real ones."
    if found.already_seen and found.includes_seen:
        yield f"The node had already stored {found.already_seen:,} of these, which flatters both models."
    elif found.already_seen:
        yield f"Left out: {found.already_seen:,} records that the node had already stored."
    if found.unlabelled:
        yield f"Left out: {found.unlabelled:,} records with no known outcome."


def _models(found: Evaluation) -> Table:
    aurocs = {"mesh": found.mesh_against_alone.model, "alone": found.mesh_against_alone.other}
    rows: list[list[Cell]] = [
        [
            name,
            found.records,
            spell_interval(aurocs[name]),
            each.auprc,
            each.calibration_error,
            each.predicted_share,
        ]
        for name, each in found.models.items()
    ]
    note = "" if found.outcomes is not None else "Means over the classes, each against the rest."
    if score := found.score:
        rows.append(
            [
                score.column,
                score.records,
                spell_interval(score.against["mesh"].other),
                score.auprc,
                None,
                None,
            ]
        )
        note = (
            f"A {'lower' if score.lower_is_riskier else 'higher'} {score.column} is taken as a higher risk."
        )
    columns = ["", "records", "AUROC (95% interval)", "AUPRC", "calibration error", "mean risk"]
    return Table("How well each ranks patients", columns, rows, note)


def _differences(found: Evaluation) -> Table:
    pairs: list[tuple[str, int, Comparison]] = [
        ("mesh against alone", found.records, found.mesh_against_alone)
    ]
    if score := found.score:
        pairs += [
            (f"{name} against {score.column}", score.records, each) for name, each in score.against.items()
        ]
    rows: list[list[Cell]] = [
        [name, n, spell_interval(each.gain, "+.3f"), each.verdict] for name, n, each in pairs
    ]
    columns = ["", "records", "AUROC gained (95% interval)", "verdict"]
    return Table("Paired differences", columns, rows, "DeLong's intervals, on the records that have both.")


def _alerts(found: Evaluation) -> Iterator[Table]:
    rows: list[list[Cell]] = [
        [name, f"{at.alerts_per_100:.1f}", at.recall, at.precision]
        for name, each in found.models.items()
        if (at := each.at_threshold)
    ]
    if rows:
        title = f"At this hospital's threshold, a risk of {found.threshold:.3g}"
        yield Table(title, ["", "alerts per 100 visits", "recall", "precision"], rows)
    if found.score and found.score.cutoffs:
        yield _cutoffs(found.score)


def _cutoffs(score: ExistingScore) -> Table:
    sign, order = "≤" if score.lower_is_riskier else "≥", ("score", "alone", "mesh")
    rows: list[list[Cell]] = [
        [
            f"{score.column} {sign} {each.value:g}",
            each.recall,
            *(f"{each.alerts_per_100[n]:.1f}" for n in order),
        ]
        for each in score.cutoffs
    ]
    columns = ["rule", "recall", score.column, "alone", "mesh"]
    return Table("Alerts per 100 visits to find as many outcomes as the score does", columns, rows)


def _benefit(found: Evaluation) -> Iterator[Block]:
    if not found.net_benefit:
        return
    shown = {"everyone": "flag everyone", "score": found.score.column if found.score else ""}
    names = {key: shown.get(key, key) for key in found.net_benefit[0].per_100}
    note = "Outcomes found, less false alerts weighted by the odds of that risk. Flagging nobody gives 0."
    note += " The score gets its best cut-off in hindsight." * bool(found.score)
    rows: list[list[Cell]] = [[f"{each.risk:g}", *each.per_100.values()] for each in found.net_benefit]
    yield Table("Net benefit per 100 visits", ["act at a risk of", *names.values()], rows, note)
    series = []
    for key, name in names.items():
        points = [(each.risk, each.per_100[key]) for each in found.net_benefit]
        useful = [benefit if benefit >= 0 else None for _, benefit in points]
        series.append(Series(name, [risk for risk, _ in points], useful, dashed=key == "everyone"))
    yield Chart("Decision curve", "Risk at which one would act", "Net benefit per 100", [Subplot("", series)])


def _calibration(found: Evaluation) -> Iterator[Block]:
    bands = {name: each.calibration for name, each in found.models.items() if each.calibration}
    if not bands:
        return
    rows: list[list[Cell]] = [
        [each.records, each.predicted, spell_interval(each.observed)] for each in bands["mesh"]
    ]
    yield Table("Calibration of the mesh model", ["records", "predicted", "observed (95% interval)"], rows)
    top = max(band.predicted for each in bands.values() for band in each)
    series = [
        Series(n, [b.predicted for b in each], [b.observed.value for b in each]) for n, each in bands.items()
    ]
    series.append(Series("perfect", [0, top], [0, top], dashed=True))
    yield Chart("Calibration", "Predicted risk", "Share with the outcome", [Subplot("", series)])
