"""wardmesh beside Flower: five sites on loopback with TLS, in CPU seconds of every process."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from wardmesh.experiments.bench._contest import Contest, Outcome
from wardmesh.experiments.page import Cell, Section, Table
from wardmesh.experiments.rivals.environment import Environment
from wardmesh.experiments.rivals.flower import REQUIREMENT
from wardmesh.experiments.sources import COHORT_VISITS
from wardmesh.experiments.workbench import Bench

OWN_DATA = True

ROUNDS = 20
IDLE_ROUNDS = 100
SUPERLINK_ROUNDS = 3
IDLE_VISITS = 100
"""Our sites need some records to take part, and each makes one step on its few. Flower's make none."""

OURS = "wardmesh fedavg"
PRIVATE = "wardmesh replay, the default"
TORCH = "Flower start_server, PyTorch"
NUMPY = "Flower start_server, numpy"
CLASSIC = "Flower start_server"
SUPERLINK = "Flower SuperLink"

Runs = Mapping[str, Callable[[Path], Outcome]]


def run(bench: Bench) -> Section:
    folder, seed = bench.runner.folder / "flower", bench.options.seed
    flower = Environment.holding(REQUIREMENT, folder / "environment")
    one, many = Contest(COHORT_VISITS, 1, seed), Contest(COHORT_VISITS, ROUNDS, seed)
    idle, brief = Contest(IDLE_VISITS, IDLE_ROUNDS, seed), Contest(IDLE_VISITS, SUPERLINK_ROUNDS, seed)
    measure = partial(_measure, Path(tempfile.mkdtemp(prefix="logs-", dir=folder)))
    trained = measure(
        "trained",
        {
            OURS: many.on_wardmesh,
            TORCH: partial(many.on_flower, flower, "start_server", "torch"),
            NUMPY: partial(many.on_flower, flower, "start_server", "numpy"),
        },
    )
    empty = measure(
        "empty",
        {
            OURS: idle.on_wardmesh,
            CLASSIC: partial(idle.on_flower, flower, "start_server", "none"),
            SUPERLINK: partial(brief.on_flower, flower, "SuperLink", "none"),
        },
    )
    # Our nodes train the alone model for all of a window's rounds before the first, so these have only one.
    first = measure("first", {OURS: one.on_wardmesh, PRIVATE: partial(one.on_wardmesh, fedavg=False)})
    first |= {TORCH: trained[TORCH], NUMPY: trained[NUMPY], f"{SUPERLINK}, no training": empty[SUPERLINK]}
    whole = _table(
        f"{ROUNDS} rounds of FedAvg", "CPU seconds", {n: o.cost.last.cpu_s for n, o in trained.items()}
    )
    memory = {OURS: trained[OURS], PRIVATE: first[PRIVATE]} | {n: o for n, o in first.items() if n != OURS}
    return Section(
        "Speed",
        [
            f"Five sites share {COHORT_VISITS:,} synthetic visits and a model of 100 KB. wardmesh signs, "
            "encrypts and commits every message, and also trains each site's alone model. Flower "
            f"({REQUIREMENT}) is handed its keys and its encoded rows, and keeps nothing on disk. "
            "Each figure is of one run.",
            _table(
                "From the first command to the first shared model",
                "CPU seconds",
                {name: each.cost.first.cpu_s for name, each in first.items()},
            ),
            _table("A round with no training", "CPU seconds", {n: o.cost.round_s for n, o in empty.items()}),
            Table(
                whole.title,
                [*whole.columns, "AUROC"],
                [[*row, each.auroc] for row, each in zip(whole.rows, trained.values(), strict=True)],
            ),
            _table("Peak memory of the largest site", "MiB", {n: o.cost.site_mib for n, o in memory.items()}),
        ],
        {"trained": trained, "empty": empty, "first": first},
    )


def _measure(logs: Path, title: str, runs: Runs) -> dict[str, Outcome]:
    """One after another, so that none competes with another for the processor."""
    outcomes = {}
    for place, (name, start) in enumerate(runs.items()):
        print(f"Measuring {name} ({title})", file=sys.stderr)
        outcomes[name] = start(logs / f"{title}-{place}")
    return outcomes


def _table(title: str, unit: str, figures: Mapping[str, float]) -> Table:
    rows: list[list[Cell]] = [[name, figure, figure / figures[OURS]] for name, figure in figures.items()]
    return Table(title, ["", unit, f"Times {OURS}"], rows)
