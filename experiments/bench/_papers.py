"""The open data, and the table of scores, that the benchmarks of three papers share."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from wardmesh.experiments.evaluation import Judged
from wardmesh.experiments.options import RunOptions
from wardmesh.experiments.page import Cell, Estimate
from wardmesh.experiments.workbench import Bench
from wardmesh.streams.errors import InputError

HEART_HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
SCORES = ("Accuracy", "F1", "AUROC")


def heart(bench: Bench) -> RunOptions:
    sites = {name: _data(f"heart-disease/processed.{name}.data") for name in HEART_HOSPITALS}
    return _run(bench, "heart-disease", sites=sites)


def nhamcs(bench: Bench, rows: int) -> RunOptions:
    """A sample of `rows` visits unless --rows asks for another, with the four regions as hospitals."""
    data = _data("nhamcs/ed_visits.parquet")
    return _run(bench, "nhamcs-admitted", data=data, split="by:region", rows=bench.options.rows or rows)


def nhanes(bench: Bench, members: int) -> RunOptions:
    return _run(bench, "nhanes-hsv2", data=_data("nhanes-sti/sti.parquet"), hospitals=members, split="even")


def under(options: RunOptions, strategy: str, **settings: Any) -> RunOptions:
    return replace(options, strategy=strategy, settings=settings)


def scores(seeds: Sequence[Judged]) -> list[Cell]:
    return [
        Estimate.of([each.accuracy for each in seeds]),
        Estimate.of([_f1(each) for each in seeds]),
        Estimate.of([each.auroc for each in seeds]),
    ]


def _f1(judged: Judged) -> float:
    precision, recall = judged.precision or 0.0, judged.recall or 0.0
    return 2 * precision * recall / (precision + recall or 1)


def _run(bench: Bench, schema: str, **source: Any) -> RunOptions:
    """As in the papers, each member has all its records from the start."""
    path = Path(__file__).parents[2] / "examples" / f"{schema}.toml"
    if not path.is_file():
        raise InputError(f"{path}: not found; run this benchmark from a checkout, which has examples/")
    return RunOptions(schema=path, batches=1, no_privacy=True, seed=bench.options.seed, **source)


def _data(name: str) -> Path:
    path = Path(os.environ.get("WARDMESH_DATA", "../shared/data")).absolute() / name
    if not path.is_file():
        raise InputError(f"{path}: not found; set WARDMESH_DATA to the folder that holds {name}")
    return path
