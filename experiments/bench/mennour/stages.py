"""Mennour's experiments 1 to 4, which add streaming and collaboration one at a time."""

from dataclasses import replace

from wardmesh.experiments.bench import figures
from wardmesh.experiments.bench.references import references
from wardmesh.experiments.bench.study import as_one_hospital, studies
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.reports.page import Section

PAPER_STREAMING = {
    "one hospital": (0.83, 0.80),
    "30% of the records": (0.72, 0.70),
    "20% of the records": (0.66, 0.63),
    "15% of the records": (0.58, 0.56),
}

PAPER_FEDERATED = {
    "30% of the records": (0.83, 0.79),
    "20% of the records": (0.83, 0.78),
    "15% of the records": (0.82, 0.78),
}

PAPER_FULL = {
    "30% of the records, first batch": (0.42, 0.29),
    "20% of the records, first batch": (0.41, 0.27),
    "15% of the records, first batch": (0.38, 0.26),
    "30% of the records, last batch": (0.81, 0.78),
    "20% of the records, last batch": (0.82, 0.78),
    "15% of the records, last batch": (0.81, 0.77),
}


def centralized(bench: Bench) -> Section:
    """Mennour's experiment 1: one DSN on all the records."""
    at_once = {
        name: replace(as_one_hospital(options), batches=1, windows=None)
        for name, options in bench.contenders.items()
    }
    done, refs = studies(bench, at_once), references(bench)
    rows = {
        "pooled DSN": [each.pooled for each in refs],
        "pooled boosting": [each.boosting for each in refs],
        **{name: figures.final_scores(seeded) for name, seeded in done.items()},
    }
    return Section(
        "Centralized",
        [
            "One institution holds every training record at once. The strategies get them as a single batch.",
            figures.scores_table("All records in one place", rows, refs),
            figures.sweep("All records in one place (the paper's figure 5)", "", {"pooled": rows}),
            figures.paper_table({"DSN": (0.84, 0.80)}),
        ],
    )


def streaming(bench: Bench) -> Section:
    """Mennour's experiment 2: streams with no collaboration, at one hospital and at several apart."""
    single = {name: as_one_hospital(each) for name, each in bench.contenders.items()}
    one, apart, refs = studies(bench, single), studies(bench, bench.contenders), references(bench)
    rows = {f"{name}, one hospital": figures.final_scores(seeded) for name, seeded in one.items()}
    rows |= _rows(figures.scores_by_size(apart, "alone"))
    rows["alone, all history"] = [each.history for each in refs]
    whole = {
        name: figures.group_curve([list(each.results.sites.values()) for each in seeded], "mesh")
        for name, seeded in one.items()
    }
    charts = figures.size_curves("Hospitals apart, {} (the paper's figures 7 and 8)", apart, "alone")
    return Section(
        "Streaming, with no collaboration",
        [
            "First one hospital streams every record. Then each hospital streams its own share, and is "
            "scored on the model that it builds without its peers.",
            figures.scores_table("After the last batch, with no peers", rows, refs),
            figures.sweep("One hospital (the paper's figure 6)", "Batch", whole),
            *charts,
            figures.paper_table(PAPER_STREAMING, "Hospital"),
        ],
    )


def federated(bench: Bench) -> Section:
    """Mennour's experiment 3: collaboration with no streaming."""
    at_once = {
        name: replace(each, batches=1, windows=None, span=None, backfill=True)
        for name, each in bench.contenders.items()
    }
    done = studies(bench, at_once)
    lines = figures.scores_by_size(done, "mesh")
    return Section(
        "Federated, with no streaming",
        [
            "Each hospital has all of its records from the start, and makes one release.",
            figures.scores_table("After one exchange", _rows(lines), references(bench)),
            figures.sweep("By a hospital's size (the paper's figure 9)", "", lines),
            figures.paper_table(PAPER_FEDERATED, "Hospital"),
        ],
    )


def full(bench: Bench) -> Section:
    """Mennour's experiment 4: the whole system, with streams and collaboration."""
    done = studies(bench, bench.contenders)
    rows = _rows(figures.scores_by_size(done, "mesh"))
    charts = figures.size_curves("As the batches arrive, {} (the paper's figures 10 and 11)", done, "mesh")
    return Section(
        "The full system",
        [
            "Each hospital streams its own records, and learns from its peers' releases.",
            figures.scores_table("After the last batch, in the mesh", rows, references(bench)),
            *charts,
            figures.paper_table(PAPER_FULL, "Hospital"),
        ],
    )


def _rows(lines: dict[str, dict[str, figures.Seeds]]) -> dict[str, figures.Seeds]:
    return {f"{name}, {size}": seeds for name, line in lines.items() for size, seeds in line.items()}
