"""What the papers' systems do for a member of 40 records among three larger peers."""

from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from wardmesh.experiments.bench.papers.small_tables import DEVELOPMENT, HELD_OUT
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.evaluation import Holdout
from wardmesh.experiments.plan.options import RunOptions
from wardmesh.experiments.plan.plan import Plan, make_plan
from wardmesh.experiments.reports.page import NO_GUARANTEE, Cell, Estimate, Section, Table
from wardmesh.experiments.simulator import Simulator
from wardmesh.streams.records import Records
from wardmesh.streams.sources.recorded import Recording

SMALL_ROWS = 40
PEER_ROWS = (1500, 1000, 500)
"""On a smaller table, the peers divide what there is in this ratio."""
STRATEGIES = ("fedavg", "gan", "split")
TABLES = HELD_OUT | DEVELOPMENT


@dataclass(frozen=True)
class Aurocs:
    small: float | None
    peers: float | None


def run(bench: Bench) -> Section:
    base = replace(bench.options, hospitals=1 + len(PEER_ROWS), split="even", no_privacy=True)
    rows: list[list[Cell]] = []
    for table, source in bench.parts(TABLES).items():
        seeds = bench.each_seed(scores, replace(source(base), strategy=STRATEGIES[0]))
        small, peers = (
            [Estimate.of([getattr(each[strategy], who) for each in seeds]) for strategy in STRATEGIES]
            for who in ("small", "peers")
        )
        rows.append([table, "held out" if table in HELD_OUT else "development", *small, *peers])
    columns = [f"{who}: {strategy}" for who in ("Small", "Peers") for strategy in STRATEGIES]
    note = "Mesh models. Each seed holds out another 20% of the patients, and deals the rest anew."
    title = f"AUROC of a member of {SMALL_ROWS} records, and the mean of its peers{NO_GUARANTEE}"
    return Section("A small member", [Table(title, ["Table", "Used as", *columns], rows, note)])


def scores(options: RunOptions) -> dict[str, Aurocs]:
    plan = dealt(make_plan(options))
    return {strategy: aurocs(replace(plan, strategy=strategy)) for strategy in STRATEGIES}


def dealt(plan: Plan) -> Plan:
    """The plan with its records shuffled, and dealt to a small first member and three peers."""
    records = plan.pooled[np.random.default_rng(plan.seed).permutation(len(plan.pooled))]
    scale = min(1, (len(records) - SMALL_ROWS) / sum(PEER_ROWS))
    ends = np.cumsum([0, SMALL_ROWS, *(int(rows * scale) for rows in PEER_ROWS)])
    sites = {
        name: replace(
            site, replay=Recording.of(records[start:end], batches=plan.batches, windows=plan.windows)
        )
        for (name, site), start, end in zip(plan.sites.items(), ends, ends[1:], strict=False)
    }
    return replace(plan, sites=sites)


def aurocs(plan: Plan) -> Aurocs:
    holdout = Holdout.of(plan.schema, plan.test, Records.empty(plan.schema))
    models = [trace.model_after() for trace in Simulator(plan, keep=()).run().values()]
    small, *peers = (holdout.score(model.mesh).auroc for model in models if model)
    known = [each for each in peers if each is not None]
    return Aurocs(small, fmean(known) if known else None)
