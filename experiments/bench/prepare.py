"""`prepare mimic` at MIMIC's full size, against pandas merely reading the same files."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from wardmesh.experiments.page import Cell, Section, Table
from wardmesh.experiments.workbench import Bench
from wardmesh.streams.mimic.layout import DEPARTURE_TABLES

OWN_DATA = True
FULL_SIZE = 425_000

_PREPARE = ("-m", "wardmesh.cli", "prepare")
_READ = ("-c", "import sys, pandas; tables = [pandas.read_csv(path) for path in sys.argv[1:]]")


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    wall_seconds: float
    peak_mib: int


def run(bench: Bench, visits: int = FULL_SIZE) -> Section:
    with tempfile.TemporaryDirectory() as scratch:
        raw = Path(scratch, "raw")
        _measure([*_PREPARE, "cohort", "--visits", str(visits), "--out", raw])
        rows = _compare("all nine", raw, bench.seeds)
        for name in DEPARTURE_TABLES:
            (raw / "ed" / f"{name}.csv.gz").unlink()
        rows += _compare("the six for triage", raw, bench.seeds)
    table = Table(
        f"{visits:,} synthetic stays in gzipped CSV",
        ["Tables", "Job", "CPU s", "Wall s", "Peak MiB", "CPU against pandas"],
        rows,
        f"Whole processes, start included. Times are medians of {bench.seeds}; memory is the highest.",
    )
    return Section("Preparing MIMIC-IV-ED", [table])


def _compare(tables: str, raw: Path, repeats: int) -> list[list[Cell]]:
    theirs, ours = [], []
    for _ in range(repeats):
        theirs.append(_measure([*_READ, *sorted(raw.glob("*/*.csv.gz"))]))
        with tempfile.TemporaryDirectory() as out:
            ours.append(_measure([*_PREPARE, "mimic", raw, "--out", out]))
    reference = median(cost.cpu_seconds for cost in theirs)
    rows: list[list[Cell]] = []
    for job, costs in (("pandas.read_csv", theirs), ("prepare mimic", ours)):
        cpu, wall = median(c.cpu_seconds for c in costs), median(c.wall_seconds for c in costs)
        rows.append([tables, job, cpu, wall, max(c.peak_mib for c in costs), cpu / reference])
    return rows


def _measure(arguments: Sequence[str | Path]) -> Cost:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-W", "ignore", *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), process.args)
    peak = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, peak)
