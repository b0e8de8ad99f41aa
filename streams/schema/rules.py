"""Columns that are worked out from others."""

from collections.abc import Mapping
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from wardmesh.streams.documents import Document, is_empty
from wardmesh.streams.schema.columns import Column
from wardmesh.streams.schema.comorbidities import Index

MAX_TERMS = 500

Cells = NDArray[np.float32]


class Match(Document):
    """What sets one flag of a `codes` or `text` column. The reader applies it, and keeps only the flag."""

    column: str
    type: Literal["codes", "text"]
    patterns: tuple[str, ...] = ()
    index: Index | None = None


class Points(Document):
    """What a score gains where a number is within bounds, a category has a value, or a flag is set."""

    column: str
    points: float = Field(1, ge=-1e6, le=1e6)
    at_least: float | None = None
    below: float | None = None
    among: tuple[str, ...] = ()

    def check(self, source: Column) -> None:
        bounded = self.at_least is not None or self.below is not None
        if (source.type == "number") != bounded or (source.type == "category") != bool(self.among):
            needs = {"number": "at_least or below", "category": "among", "flag": "no condition"}[source.type]
            raise ValueError(f"{self.column!r} is a {source.type}, so its points take {needs}")
        if source.type == "category" and (unknown := set(self.among) - set(source.values)):
            raise ValueError(f"{min(unknown)!r} is not among the values of {self.column!r}")

    def earned(self, source: Column, cells: Cells) -> Cells:
        if source.type == "category":
            met = np.isin(cells, [source.values.index(value) for value in self.among])
        elif source.type == "flag":
            met = cells == 1
        else:
            low = -np.inf if self.at_least is None else self.at_least
            met = (cells >= low) & (cells < (np.inf if self.below is None else self.below))
        return np.where(np.isnan(cells), cells, met * np.float32(self.points))


class Rule(Document):
    """A derived column: one of `band` with its `edges`, `sum` and `score`. A rule is data, never code."""

    band: str | None = None
    edges: tuple[float, ...] = ()
    """A number on an edge is in the band above it."""
    sum: tuple[str, ...] = Field((), max_length=MAX_TERMS)
    score: tuple[Points, ...] = Field((), max_length=MAX_TERMS)
    skip_missing: bool = False
    """Whether a missing term counts as nothing. Otherwise it makes the result missing."""
    match: Match | None = Field(None, exclude_if=is_empty)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = (self.band, self.sum, self.score, self.match)
        if sum(map(bool, kinds)) != 1 or bool(self.band) != bool(self.edges):
            raise ValueError("give one of: band with edges, sum, score")
        if list(self.edges) != sorted(set(self.edges)):
            raise ValueError("edges must rise; sort them and remove repeats")
        return self

    @property
    def sources(self) -> list[str]:
        return [self.band] if self.band else [*self.sum, *(term.column for term in self.score)]

    def check(self, result: Column, known: Mapping[str, Column]) -> None:
        if unknown := [name for name in self.sources if name not in known]:
            raise ValueError(f"{unknown[0]!r} is neither a recorded column nor one derived above it")
        if self.band:
            if known[self.band].type != "number":
                raise ValueError(f"only a number has bands, and {self.band!r} is none")
            if result.type != "category" or len(result.values) != len(self.edges) + 1:
                raise ValueError(f"declare it as a category with {len(self.edges) + 1} values, lowest first")
        elif self.match:
            if result.type != "flag":
                raise ValueError("declare it as a flag")
        elif result.type != "number":
            raise ValueError("declare it as a number, with the range that it can take")
        if categories := [name for name in self.sum if known[name].type == "category"]:
            raise ValueError(f"the category {categories[0]!r} cannot be summed; give it points in a score")
        for term in self.score:
            term.check(known[term.column])

    def result(self, columns: Mapping[str, Column], by_name: Mapping[str, Cells]) -> Cells:
        if self.band:
            cells = by_name[self.band]
            bands = np.searchsorted(np.array(self.edges, np.float32), cells, side="right")
            return np.where(np.isnan(cells), cells, bands.astype(np.float32))
        earned = [term.earned(columns[term.column], by_name[term.column]) for term in self.score]
        terms = np.array([*(by_name[name] for name in self.sum), *earned])
        unknown = np.isnan(terms).all(axis=0) if self.skip_missing else np.isnan(terms).any(axis=0)
        return np.where(unknown, np.float32("nan"), np.nansum(terms, axis=0))


def derive(rules: Mapping[str, Rule], columns: Mapping[str, Column], values: Cells) -> None:
    """Fill in the derived columns of `values`. A result outside its column's range is missing."""
    by_name = dict(zip(columns, values.T, strict=True))
    for name, rule in rules.items():
        if rule.match:
            continue
        cells, column = by_name[name], columns[name]
        cells[:] = rule.result(columns, by_name)
        if column.type == "number":
            cells[(cells < column.range[0]) | (cells > column.range[1])] = np.nan
