"""FedCIL (Qi, Zhao and Li, ICLR 2023) for tables, with a window as a task and no server."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from pydantic import Field

from wardmesh.models.averaging.strategy import Averaging, Learner, RoundSettings
from wardmesh.models.dsn import softmax
from wardmesh.models.encoding import Encoding, Floats
from wardmesh.models.gan.duel import ROWS, Counts, Duel, Pair, Pool, class_shares, real_or_fake
from wardmesh.models.mlp import MLP, Weights
from wardmesh.models.strategy import Context
from wardmesh.streams.documents import validate
from wardmesh.streams.records import Records

_RAREST = 1e-6
K = dict(s=1.3, first=3, p=0.5, floor=0.1, aux=0.0, cw=1.0, cp=0.3, pd=1)


class FedCILSettings(RoundSettings):
    rounds: int = Field(1, ge=1, le=1000)
    effort: float = Field(1.0, gt=0, le=100)
    """What the number of local steps is multiplied by."""
    consolidation_steps: int = Field(50, ge=0, le=10_000)
    generated_consistency: float = Field(0.0, ge=0, le=10)
    """The weight of the divergence between the class head on the shared and the local generator's rows."""
    real_consistency: float = Field(0.0, ge=0, le=10)
    """The same between the shared generator's rows and real ones."""
    shared_classification: float = Field(0.0, ge=0, le=10)
    """The weight of the class head's cross-entropy on the shared generator's rows."""


class AuxiliaryGan(Learner):
    """A GAN whose discriminator also has a class head, which is the classifier.

    The weights are the generator's, the discriminator's, and each class's prevalence. The head is trained
    with the log of the share at which each class is drawn added to its scores, and serves with the log of
    the prevalence instead. So neither rare classes nor balanced consolidation distort the risks.
    """

    def __init__(self, encoding: Encoding, settings: FedCILSettings) -> None:
        super().__init__(encoding)
        self._settings = settings
        self._classes = len(encoding.schema.classes)
        self._duel = Duel(encoding, 2 * self._classes)

    def initial(self, rng: np.random.Generator) -> Weights:
        return _join(self._duel.initial(rng), np.zeros(self._classes))

    def train(
        self, start: Weights, past: Weights | None, records: Records, number: int, rng: np.random.Generator
    ) -> Weights:
        settings, generator = self._settings, self._duel.generator
        pair, prevalence = self._split(start)
        new = np.bincount(records.labels, minlength=self._classes) / len(records)
        frozen, old = self._split(past) if past is not None else (pair, np.zeros(self._classes))
        size = math.sqrt(np.clip(len(records), 50, 1e5))
        steps = math.ceil(settings.effort * K["s"] * size * (1 if number else K["first"]))
        pool = Pool.of(generator, records, frozen.generator, new, old, steps * ROWS, rng)
        if not number:
            pair = pair._replace(generator=generator.match(pair.generator, pool.cells[0]))
        elif settings.generated_consistency or settings.real_consistency or settings.shared_classification:
            shared = generator.cells(pair.generator, pool.labels, pool.noise)
            pool = replace(pool, cells=np.stack([pool.cells[0], shared]))
        pace = max((number + 1) ** -K["p"], K["floor"])
        pair = self._duel.train(
            pair, pool, steps, rng, partial(self._judge, class_shares(new + old)), pace, pace ** K["pd"]
        )
        return _join(pair, prevalence + max(1 / (number + 1), K["floor"]) * (new - prevalence))

    def refine(self, averaged: Weights, updates: Sequence[Weights], rng: np.random.Generator) -> Weights:
        """Consolidation: train the average on class-balanced rows from every contributor's generator."""
        steps, generator = self._settings.consolidation_steps, self._duel.generator
        pair, prevalence = self._split(averaged)
        if len(updates) == 1 or not steps or not prevalence.any():
            return averaged
        shares = (prevalence > 0) / np.count_nonzero(prevalence)
        labels = rng.choice(self._classes, min(steps, 50) * ROWS, p=shares)
        noise = generator.noise(len(labels), rng)
        parts = zip(updates, *(np.array_split(each, len(updates)) for each in (labels, noise)), strict=True)
        cells = np.concatenate(
            [generator.cells(self._split(own)[0].generator, *rest) for own, *rest in parts]
        )
        pool = Pool(labels, noise, cells[None])
        return _join(
            self._duel.train(
                pair, pool, steps, rng, partial(self._judge, shares), K["cp"], K["cp"] * K.get("cd", 1)
            ),
            prevalence,
        )

    def classifier(self, weights: Weights) -> MLP:
        pair, prevalence = self._split(weights)
        layers = self._duel.discriminator
        head = layers.carry_outputs(pair.discriminator, np.arange(self._classes, 2 * self._classes))
        head[-self._classes :] += np.log(prevalence + _RAREST)
        return MLP(self.encoding, layers.sizes[1:-1], head)

    def carry(self, weights: Weights, before: Encoding) -> Weights:
        pair, prevalence = AuxiliaryGan(before, self._settings)._split(weights)
        return _join(self._duel.carry(pair, before), prevalence)

    def _judge(self, shares: Counts, scores: Floats, classes: Floats) -> tuple[Floats, Floats]:
        settings = self._settings
        its, theirs = real_or_fake(scores[..., : self._classes], classes)
        heads = scores[..., self._classes :] + np.log(shares + _RAREST).astype(np.float32)
        risks = softmax(heads.reshape(-1, self._classes)).reshape(heads.shape)
        slopes = np.zeros_like(risks)
        generated, real, *shared = risks
        slopes[1] = real - classes
        if shared:
            slopes[0] = settings.generated_consistency * (generated - shared[0])
            slopes[2] = settings.real_consistency * (shared[0] - real)
            slopes[2] += settings.shared_classification * (shared[0] - classes)
        return np.concatenate([its, K["cw"] * slopes], axis=2), np.hstack(
            [theirs, K["aux"] * (generated - classes)]
        )

    def _split(self, weights: Weights) -> tuple[Pair, Counts]:
        generator, discriminator, prevalence = np.split(
            weights, [self._duel.generator.layers.size, -self._classes]
        )
        return Pair(generator, discriminator), prevalence.clip(0, 1).astype(np.float64)


def _join(pair: Pair, prevalence: Counts) -> Weights:
    return np.concatenate([*pair, prevalence], dtype=np.float32)


class FedCIL(Averaging):
    name = "fedcil"
    discloses = (
        "Every member gets this hospital's count of records, its share of each class, and a generator and "
        "a classifier trained on its records with no noise and no mask, which can reveal who was among them."
    )

    def __init__(self, context: Context) -> None:
        settings = validate(FedCILSettings, context.settings, "the settings of fedcil")
        # Consolidation samples each member's own generator, so a masked sum would not do.
        super().__init__(context, settings, AuxiliaryGan(Encoding(context.schema), settings), masked=False)
