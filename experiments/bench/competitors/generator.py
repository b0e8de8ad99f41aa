"""Our generator beside CTGAN's defaults: the time to fit, and what the rows are worth to a classifier."""

import hashlib
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wardmesh.experiments.bench.competitors.environment import Environment
from wardmesh.experiments.bench.references import Boosting
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.evaluation import auroc_of
from wardmesh.experiments.plan.sources import load_source
from wardmesh.experiments.plan.splits import patient_codes
from wardmesh.experiments.reports.page import NO_GUARANTEE, Cell, Estimate, Section, Table
from wardmesh.models.dsn_training import fit_dsn
from wardmesh.models.encoding import Encoding
from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.privacy.mechanism import Mechanism
from wardmesh.models.privacy.noise import discrete_gaussian
from wardmesh.models.strategies.replay.release.builder import ReleaseBuilder
from wardmesh.models.strategy import Window
from wardmesh.streams.errors import InputError
from wardmesh.streams.records import UNLABELLED, Records
from wardmesh.streams.schema import Schema

CTGAN = "ctgan==0.12.1"
HOSPITAL_ROWS = 15_000
CTGAN_SAMPLED_ROWS = 100_000
CTGAN_BATCH = 500


@dataclass(frozen=True)
class Fitted:
    """A generator's cost, and as many of its rows as it was given."""

    cpu_s: float | None
    rows: Records


def run(bench: Bench) -> Section:
    source, seed = load_source(bench.options), bench.options.seed
    schema, seeds = source.schema, range(seed, seed + bench.seeds)
    training, test = split(source.records, seed, bench.options.rows or HOSPITAL_ROWS)
    budget = Budget(bench.options.epsilon, releases_per_patient=1)
    ours, theirs = f"wardmesh, ε = {budget.epsilon:g}", f"{CTGAN.replace('==', ' ').upper()}{NO_GUARANTEE}"
    fits = {
        "the real rows": [Fitted(None, training)] * len(seeds),
        theirs: fit_ctgan(schema, training, seeds, bench.runner.folder / "ctgan"),
        ours: [fit_ours(schema, training, budget, each) for each in seeds],
    }
    seconds = {name: Estimate.of([fit.cpu_s for fit in each]) for name, each in fits.items()}
    rows: list[list[Cell]] = [
        [name, seconds[name], *_aurocs(schema, each, test, seeds)] for name, each in fits.items()
    ]
    slow, quick = (each.mean for each in seconds.values() if each)
    return Section(
        "Fitting a generator",
        [
            f"Both learn from the same {len(training):,} {'synthetic ' * schema.synthetic}rows, "
            f"cut into the bins of {schema.name}. CTGAN takes {slow / quick:,.0f} times the CPU time.",
            Table(
                f"Classifiers trained on {len(training):,} generated rows, scored on {len(test):,} real ones",
                ["Rows from", "CPU seconds to fit", "AUROC, DSN", "AUROC, boosting"],
                rows,
                "One thread; imports are not counted, and OpenDP's noise is. CTGAN is fitted once, "
                "and sampled for each seed.",
            ),
        ],
        {"cpu_ratio": slow / quick},
    )


def split(records: Records, seed: int, most: int = HOSPITAL_ROWS) -> tuple[Records, Records]:
    """One hospital's worth of rows to learn from, and the rest to test on. Each patient gives one."""
    records = records[records.labels != UNLABELLED]
    records = records[np.sort(np.unique(patient_codes(records), return_index=True)[1])]
    order, count = np.random.default_rng(seed).permutation(len(records)), min(most, len(records) * 4 // 5)
    if count < CTGAN_BATCH:
        raise InputError(f"{count} patients to learn from are fewer than one of CTGAN's batches; give more")
    return records[order[:count]], records[order[count:]]


def fit_ours(schema: Schema, training: Records, budget: Budget, seed: int) -> Fitted:
    discrete_gaussian(np.zeros(1, np.int64), 1.0)  # loads OpenDP
    start = time.process_time()
    builder = ReleaseBuilder(schema, frozenset())
    builder.build(Window(seed, [training], Mechanism(budget.rho_per_release)))
    seconds = time.process_time() - start
    return Fitted(seconds, builder.release.generator.sample(len(training), np.random.default_rng(seed)))


def fit_ctgan(schema: Schema, training: Records, seeds: range, folder: Path) -> list[Fitted]:
    """It takes no missing numbers, so it gets the cells that ours sees. Its fit is kept in `folder`."""
    encoding = Encoding(schema)
    table = np.column_stack([encoding.cells(training.values), training.labels]).astype(np.int32)
    kept = folder / f"{hashlib.sha256(table.tobytes() + CTGAN.encode()).hexdigest()[:16]}-{seeds[0]}.npz"
    if not kept.exists():
        environment = Environment.holding(CTGAN, folder / "environment")
        print("Fitting CTGAN, which takes about a minute for 1,000 rows", file=sys.stderr)
        given, fitted = folder / "given.npy", folder / "fitted.npz"
        folder.chmod(0o700)
        np.save(given, table)
        driver = Path(__file__).with_name("ctgan_fit.py")
        command = [environment.program("python"), "-I", driver, given, fitted, CTGAN_SAMPLED_ROWS, seeds[0]]
        try:
            subprocess.run(list(map(str, command)), env=environment.variables(), check=True)
        finally:
            given.unlink()
        fitted.rename(kept)
    with np.load(kept) as saved:
        sampled, seconds = saved["sampled"].astype(np.intp), float(saved["fit_s"])
    fits = []
    for place, rng in enumerate(map(np.random.default_rng, seeds)):
        cells = rng.choice(sampled, len(training), replace=False)
        fits.append(
            Fitted(None if place else seconds, Records(encoding.values(cells[:, :-1], rng), cells[:, -1]))
        )
    return fits


def _aurocs(schema: Schema, fits: list[Fitted], test: Records, seeds: range) -> list[Estimate | None]:
    pairs = list(zip(fits, seeds, strict=True))
    return [
        Estimate.of([auroc_of(train(schema, fit.rows, seed), test) for fit, seed in pairs])
        for train in (fit_dsn, Boosting)
    ]
