"""The example schemas on their data sets: what codes and text gain, and real hospitals as the members."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from wardmesh.experiments.bench.open_data import data_file, example
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.plan.plan import RunOptions, make_plan
from wardmesh.experiments.reports.page import Cell, Estimate, Section, Table
from wardmesh.experiments.results import MODELS, Results, Which, evaluate
from wardmesh.experiments.simulator import Simulator
from wardmesh.streams.nhamcs import TABLE_FILE, prepare_nhamcs

NHAMCS_YEARS = range(2016, 2022)
_BATCHES = 4
_TERMS = "Each hospital's rows are backfilled. A fifth of all patients are held out, and AUROC is the mean."


def run(bench: Bench) -> Section:
    parts: dict[str, Callable[[Bench], Table]] = {
        "complaint": _complaint,
        "reasons": _reasons,
        "eicu": partial(_real_hospitals, "eicu", "eicu-demo-2.0/patient.csv.gz", "hospitalid"),
        "stroke": partial(_real_hospitals, "stroke", "ist/ist.csv.gz", "HOSPNUM"),
    }
    return Section("The example schemas", [part(bench) for part in bench.parts(parts).values()])


def simulated(options: RunOptions) -> Results:
    plan = make_plan(options)
    return evaluate(plan, Simulator(plan, keep=()).run(), curves=False)


def _options(bench: Bench, schema: str, data: Path, hospital: str) -> RunOptions:
    divided = replace(bench.options, schema=example(schema), data=data, split=f"by:{hospital}")
    return replace(divided, backfill=True, batches=_BATCHES)


def _complaint(bench: Bench) -> Table:
    return _gain(bench, "ktas", "ktas-complaint", data_file("ktas/data.csv"), "Group")


def _reasons(bench: Bench) -> Table:
    years = [data_file(f"nhamcs/cdc/ed{year}_sas.zip") for year in NHAMCS_YEARS]
    with tempfile.TemporaryDirectory() as scratch:
        prepare_nhamcs(years, Path(scratch), reasons=True)
        return _gain(bench, "nhamcs-admitted", "nhamcs-reasons", Path(scratch, TABLE_FILE), "region")


def _gain(bench: Bench, plain: str, richer: str, data: Path, hospital: str) -> Table:
    """A seed holds out the same patients under both schemas, so the gain is paired."""
    runs = bench.repeat(simulated, {name: _options(bench, name, data, hospital) for name in (plain, richer)})
    rows: list[list[Cell]] = [
        [f"{name}.toml", *(Estimate.of([each.mean(which) for each in seeds]) for which in MODELS)]
        for name, seeds in runs.items()
    ]
    rows.append(["Gain", *(_difference(runs[richer], runs[plain], which) for which in MODELS)])
    note = f"{_TERMS} ± is a 95% interval over {bench.seeds} seeds."
    return Table(f"AUROC, divided by {hospital}", ["Schema", *MODELS], rows, note)


def _difference(seeds: Sequence[Results], others: Sequence[Results], which: Which) -> Estimate | None:
    pairs = [(ours.mean(which), theirs.mean(which)) for ours, theirs in zip(seeds, others, strict=True)]
    return Estimate.of([a - b for a, b in pairs if a is not None and b is not None])


def _real_hospitals(schema: str, data: str, hospital: str, bench: Bench) -> Table:
    """One seed and one batch, since the time grows with the square of the members."""
    options = replace(_options(bench, schema, data_file(data), hospital), batches=1)
    results = bench.run({schema: partial(simulated, options)})[schema]
    records = sum(site.records for site in results.sites.values())
    row: list[Cell] = [f"{schema}.toml", len(results.sites), records, *map(results.mean, MODELS)]
    return Table(f"AUROC, divided by {hospital}", ["Schema", "Hospitals", "Records", *MODELS], [row], _TERMS)
