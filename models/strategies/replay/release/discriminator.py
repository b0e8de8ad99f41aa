"""Training a row network by moment matching (Li, Swersky and Zemel 2015).

The best bounded quadratic discriminator has a closed form: the gap between real and generated moments. So
it needs no training, and sees records only through `Moments`. For cells with real shares s, variances v and
covariances C, and generated shares q, the network minimises

    Σ over pairs ij of (Aᵢⱼ - Cᵢⱼ)(Bᵢⱼ - Cᵢⱼ) / ((vᵢ + ε)(vⱼ + ε))  -  κ Σ s log q

A and B are the generated covariances in two halves of a sample. The square of one gap would be biased: it
would also reward the network for varying less.
"""

import numpy as np
import torch

from wardmesh.models.encoding import Floats
from wardmesh.models.glm.blocks import to_blocks
from wardmesh.models.nn.training import Adam, frozen, trainable
from wardmesh.models.strategies.replay.release.generator import (
    RowNetwork,
    cell_probabilities,
    columns_of,
    sample_latent,
)
from wardmesh.models.strategies.replay.release.moments import Cells, Moments

_STEP_VALUES, _POINTS = 1 << 17, (64, 256)  # bounds on a step's time: its probabilities, and its values of z
# The rest are tuned.
_RATE, _BETAS, _WARM_UP_STEPS = 0.03, (0.8, 0.95), 4
_SHARES_WEIGHT = 4.0  # κ
_RARE_VARIANCE = 0.02  # ε: pairs are compared as correlations, except among cells rarer than this
_USUAL_CORRELATION = 0.1  # the least that shrinkage expects of a pair
_NOISE_MARGIN = 4  # variances of noise that are taken off a covariance's square
_FITTING_ROUNDS, _FITTING_POINTS = 3, 4  # the points as a multiple of a step's


class Discriminator:
    def __init__(self, cells: Cells, shares: Floats, moments: Moments) -> None:
        """`shares` are those of all the encoding's cells. `moments` may be of only some of the records."""
        self._block_size = cells.size
        self._points = 2 * int(np.clip(_STEP_VALUES // len(cells.encoding.cell_keys), *_POINTS) // 2)
        self._columns = columns_of(cells.encoding)
        self._counted = torch.from_numpy(cells.counted)
        counted = to_blocks(shares[cells.counted], cells.size)
        variances = counted * (1 - counted)
        self._shares = torch.from_numpy(shares)
        covariance = _covariance(cells, moments, variances) * cells.pairs
        self._covariance = torch.from_numpy(covariance + covariance.mT)
        scale = (variances + _RARE_VARIANCE) ** -1
        compared = cells.pairs | cells.pairs.mT
        self._emphasis = torch.from_numpy(compared * scale[:, :, None] * scale[:, None, :])

    def train(self, network: RowNetwork, steps: int, rng: np.random.Generator) -> RowNetwork:
        """Go on from `network`, towards moments that cannot be told from the real ones."""
        weights = trainable(network.weights)
        optimiser = Adam(weights.values(), 0.0, betas=_BETAS)
        self._match_shares(weights, rng)
        for step in range(steps):
            optimiser.rate = _RATE * min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
            noise = sample_latent(self._points, rng)
            optimiser.step(self.surrogate_loss(cell_probabilities(weights, noise, self._columns)))
        self._match_shares(weights, rng)
        return RowNetwork(network.encoding, frozen(weights))

    def surrogate_loss(self, probabilities: torch.Tensor) -> torch.Tensor:
        """A number with the loss's gradient, which is cheaper to differentiate than the loss."""
        means = probabilities.mean(1)
        centred = (probabilities - means[:, None]).index_select(0, self._counted)
        padded = torch.nn.functional.pad(centred, (0, 0, 0, -len(centred) % self._block_size))
        halves = padded.view(-1, self._block_size, self._points).chunk(2, 2)
        with torch.no_grad():
            gaps = [torch.baddbmm(self._covariance, h, h.mT, beta=-1, alpha=2 / self._points) for h in halves]
            gradients = [gap.mul_(self._emphasis) @ h for gap, h in zip(gaps[::-1], halves, strict=True)]
        pairs = 2 / self._points * (torch.cat(gradients, 2).flatten(0, 1)[: len(centred)] * centred).sum()
        return pairs - _SHARES_WEIGHT * (self._shares * (means + 1e-9).log()).sum()

    @torch.no_grad()
    def _match_shares(self, weights: dict[str, torch.Tensor], rng: np.random.Generator) -> None:
        """Iterative proportional fitting, since gradient steps are slow to get a rare cell's share right."""
        noise = sample_latent(_FITTING_POINTS * self._points, rng)
        for _ in range(_FITTING_ROUNDS):
            means = cell_probabilities(weights, noise, self._columns).mean(1)
            weights["cell_bias"] += (self._shares / (means + 1e-9)).log()


def _covariance(cells: Cells, moments: Moments, variances: Floats) -> Floats:
    """Of the pairs of cells, each shrunk towards independence as far as it could be noise."""
    rows = max(1.0, moments.rows)
    means = to_blocks(moments.cells / rows, cells.size).clip(0, 1)
    seen = moments.pairs / rows - means[:, :, None] * means[:, None, :]
    most = variances[:, :, None] * variances[:, None, :]
    noise = moments.pair_noise / rows**2
    signal = np.clip(seen**2 - _NOISE_MARGIN * noise, _USUAL_CORRELATION**2 * most, most)
    return np.asarray(seen * signal / (signal + noise + 1e-20), np.float32)
