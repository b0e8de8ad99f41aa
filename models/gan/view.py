"""Generated cells as the features that a classifier reads, and gradients the other way."""

import numpy as np

from wardmesh.models.encoding import Encoding, Floats, Indices

_PROBES = 16


class View:
    """A cell stands for the mean features of the values in it, so neighbouring bins look alike."""

    def __init__(self, encoding: Encoding) -> None:
        self._starts = encoding.starts
        rng = np.random.default_rng(0)
        cells = np.minimum(np.arange(encoding.sizes.max())[:, None], encoding.sizes - 1) + encoding.starts
        table = np.zeros((len(cells), encoding.width), np.float32)
        for _ in range(_PROBES):
            table += encoding.features(encoding.values(cells, rng)) / _PROBES
        self._bounds = np.flatnonzero(np.diff(encoding.feature_columns, prepend=-1, append=-1)).tolist()
        spans = zip(encoding.sizes, self._bounds, self._bounds[1:], strict=False)
        self._blocks = [table[:size, start:end].copy() for size, start, end in spans]
        """For each column, a row for each of its cells and a column for each of its features."""

    def features(self, cells: Indices) -> Floats:
        local = (cells - self._starts).T
        return np.concatenate([block.take(its, 0) for block, its in zip(self._blocks, local, strict=True)], 1)

    def pull(self, slope: Floats) -> Floats:
        """From a gradient in the features to one in the cells, with a row for each cell."""
        spans = zip(self._blocks, self._bounds, self._bounds[1:], strict=False)
        return np.concatenate([block @ slope[:, start:end].T for block, start, end in spans])
