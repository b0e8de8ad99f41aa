"""A column's cells as a person would name them."""

from itertools import pairwise

from wardmesh.models.encoding import MISSING, bin_edges
from wardmesh.streams.schema import Category, Column, Number


def cell_names(column: Column) -> list[str]:
    """In the order of `Encoding.cells`."""
    if isinstance(column, Category):
        return ["other", *column.values, MISSING]
    if isinstance(column, Number):
        return [*band_names(bin_edges(column)[1:-1].tolist()), MISSING]
    return ["no", "yes", MISSING]


def band_names(edges: list[float]) -> list[str]:
    """The bands that `edges` divide, each closed on the left."""
    inner = [f"{low:.6g} to <{high:.6g}" for low, high in pairwise(edges)]
    return [f"<{edges[0]:.6g}", *inner, f"≥{edges[-1]:.6g}"]
