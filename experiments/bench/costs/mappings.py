"""What it costs to read records through a mapping, and lists of codes."""

import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from wardmesh.experiments.bench.costs.usage import cpu_seconds
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.reports.page import Cell, Section, Table
from wardmesh.streams.cohort import synthetic_cohort
from wardmesh.streams.export import write_csv
from wardmesh.streams.files import read_chunks
from wardmesh.streams.mapping.document import HospitalMapping
from wardmesh.streams.mapping.fitting import fitted
from wardmesh.streams.parsing.tables import fields
from wardmesh.streams.schema import Schema


def mapped(bench: Bench, visits: int = 100_000, lists: int = 1_000_000) -> Section:
    """What a mapping adds to the time of reading, and lists of codes against pandas merely reading them."""
    with tempfile.TemporaryDirectory() as scratch:
        clean, theirs, coded = (Path(scratch, f"{name}.csv") for name in ("clean", "theirs", "coded"))
        schema, cohort = synthetic_cohort(visits, 5, bench.options.seed)
        export, mapping = respelt(cohort[fields(schema)], schema)
        described, codes = code_lists(lists, bench.options.seed)
        for path, frame in ((clean, cohort[fields(schema)]), (theirs, export), (coded, codes)):
            with path.open("wb") as out:
                write_csv(frame, out)
        jobs: list[tuple[Any, ...]] = [(_read, theirs, fitted(schema, mapping)), (_read, clean, schema)]
        jobs += [(_read, coded, described), (pd.read_csv, coded)]
        times = np.min([[cpu_seconds(*job) for job in jobs] for _ in range(bench.seeds)], axis=0).tolist()
    rows: list[list[Cell]] = [
        [f"{visits:,} visits through a mapping", times[0], "the clean file", times[1], times[0] / times[1]],
        [f"{lists:,} lists of ICD codes", times[2], "pandas", times[3], times[2] / times[3]],
    ]
    header = ["CSV", "CPU s", "Against", "Its CPU s", "Ratio"]
    note = f"Synthetic data. The best of {bench.seeds} runs."
    return Section("Mappings and codes", [Table("Time to read", header, rows, note)])


def _read(path: Path, schema: Schema) -> None:
    deque(read_chunks(path, schema, purpose="learn"), 0)


def respelt(visits: pd.DataFrame, schema: Schema) -> tuple[pd.DataFrame, HospitalMapping]:
    """The built-in cohort with every column renamed, every flag recoded, °F, and 120/80."""
    flags = [schema.label, *(name for name, column in schema.columns.items() if column.type == "flag")]
    sbp, dbp = (visits[f"triage_{name}"].round().astype("Int64").astype("string") for name in ("sbp", "dbp"))
    theirs = visits.assign(
        **{name: 2 - visits[name] for name in flags},
        triage_temperature=(visits["triage_temperature"] * 1.8 + 32).round(10),
        triage_sbp=sbp + "/" + dbp,
    )
    entries: dict[str, dict[str, object]] = {str(name): {"from": f"ED_{name}"} for name in visits}
    for name in flags:
        entries[name] |= {"values": {"1": "1", "2": "0"}, "missing": ["9"]}
    entries["triage_temperature"]["unit"] = "degF"
    entries["triage_sbp"]["part"] = 1
    entries["triage_dbp"] = entries["triage_sbp"] | {"part": 2}
    mapping = HospitalMapping.model_validate({"columns": entries})
    return theirs.drop(columns="triage_dbp").add_prefix("ED_"), mapping


def code_lists(rows: int, seed: int) -> tuple[Schema, pd.DataFrame]:
    """Visits with 1 to 9 diagnoses each, from 20,000 made-up ICD codes of which some are far commoner."""
    rng = np.random.default_rng(seed)
    starts = [f"{letter}{number:02}" for letter in "0123456789ABCDEFGHIJKLMNORSTZ" for number in range(100)]
    known = pa.array([f"{starts[rng.integers(len(starts))]}.{rng.integers(100)}" for _ in range(20_000)])
    ends = np.cumsum([0, *rng.integers(1, 10, rows)])
    codes = known.take((len(known) ** rng.random(ends[-1])).astype(np.int64) - 1)
    lists = pc.binary_join(pa.ListArray.from_arrays(ends, codes), ";").to_pandas()
    frame = pd.DataFrame({"age": rng.integers(18, 99, rows), "dx": lists, "y": rng.integers(0, 2, rows)})
    columns = {"age": {"type": "number", "range": (0, 120)}, "dx": {"type": "codes", "groups": "elixhauser"}}
    return Schema.model_validate(
        {"name": "codes", "label": "y", "classes": ("0", "1"), "columns": columns}
    ), frame
