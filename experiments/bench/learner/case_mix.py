"""Do the peers' figures in `wardmesh cohort` cover the true ones?"""

from dataclasses import dataclass, replace

import numpy as np

from wardmesh.experiments.bench.learner.trials import simulated
from wardmesh.experiments.bench.open_data import data_file, example
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.plan.plan import RunOptions, make_plan
from wardmesh.experiments.reports.page import Cell, Section, Table
from wardmesh.models.case_mix import ALL_MEMBERS, keys_of
from wardmesh.models.encoding import Encoding
from wardmesh.streams.records import Records

TABLES = {
    "nhamcs": ("nhamcs-admitted", "nhamcs/ed_visits.parquet", "region", None),
    "nhanes": ("nhanes-hsv2", "nhanes-sti/sti.parquet", "cycle_start", None),
    "ktas": ("ktas", "ktas/data.csv", "Group", None),
    "synthetic": (None, None, None, 30_000),
}
"""Each one's schema, its file, the column that names the hospital, and its rows."""
COMMON = 0.05


@dataclass(frozen=True)
class Coverage:
    """A value for each figure of each peer."""

    true: list[float]
    covered: list[bool]
    widths: list[float]


def run(bench: Bench) -> Section:
    runs = {}
    for name, (schema, data, hospital, rows) in bench.parts(TABLES).items():
        options = replace(bench.options, rows=rows, batches=1, hospitals=None if hospital else 4)
        if schema and data:
            options = replace(options, schema=example(schema), data=data_file(data), split=f"by:{hospital}")
        runs[name, "backfill"] = replace(options, backfill=True)
        runs[name, "104 weeks"] = options
        if name != "ktas":  # it has too few hospitals
            runs[name, "104 weeks, joint noise"] = replace(options, joint_noise=True)
    lines: list[list[Cell]] = []
    for key, seeds in bench.repeat(coverage, runs).items():
        true, covered, widths = (
            np.concatenate([getattr(each, field) for each in seeds])
            for field in ("true", "covered", "widths")
        )
        common = true >= COMMON
        lines.append([*key, len(true), covered.mean(), covered[common].mean(), float(np.median(widths))])
    columns = ["Table", "Calendar", "Figures", "Covered", f"Of those of {COMMON:.0%} or more", "Median width"]
    note = "The truth is the share among all of a peer's labelled visits, released or not."
    return Section("Peers' figures in Table 1", [Table("95% intervals", columns, lines, note)])


def coverage(options: RunOptions) -> Coverage:
    """As the smallest hospital sees its peers."""
    plan = make_plan(options)
    reader = min(plan.sites, key=lambda name: len(plan.sites[name].labelled))
    mixes = simulated(plan, [reader]).members[reader].strategy.case_mixes()
    found = Coverage([], [], [])
    for name, mix in mixes.items():
        records = plan.pooled if name == ALL_MEMBERS else plan.sites[name].labelled
        for key, true in true_shares(Encoding(plan.schema), records).items():
            if share := mix.shares.get(key):
                found.true.append(true)
                found.covered.append(share.low <= true <= share.high)
                found.widths.append(share.high - share.low)
    return found


def true_shares(encoding: Encoding, records: Records) -> dict[tuple[str, str], float]:
    keys = keys_of(encoding)
    places = np.append(encoding.cells(records.values), len(encoding.cell_keys) + records.labels)
    return dict(zip(keys, (np.bincount(places, minlength=len(keys)) / len(records)).tolist(), strict=True))
