"""Building a release: which questions a window is asked, and what becomes of the noised answers.

Nothing here sees a record. It has the schema, its own earlier noised state and the shares that peers have
released, and every count that it divides by or branches on is a noised one. The questions' shares of ρ add
up to 1, so a release is ρ-zCDP by composition (Bun and Steinke 2016). They are, in order:

1. the counts of records, classes and cells;
2. the same counts of the repeat visits, which have a budget of their own;
3. the pairs of cells, if the window is large enough to show them through the noise;
4. gradients of the outcome, each read at the best head so far.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from wardmesh.models.classifier import State
from wardmesh.models.encoding import Encoding, Floats
from wardmesh.models.glm.logistic import scores_of
from wardmesh.models.glm.prior import Prior
from wardmesh.models.privacy.mechanism import Noised
from wardmesh.models.strategies.replay.columns import encoding_of, recorded, stored_encoding
from wardmesh.models.strategies.replay.release.discriminator import Discriminator
from wardmesh.models.strategies.replay.release.generator import Generator
from wardmesh.models.strategies.replay.release.moments import Cells, Moments
from wardmesh.models.strategies.replay.release.questions import Question, Respondent
from wardmesh.models.strategies.replay.release.readings import Reading, curvature_at, levelled, newton_step
from wardmesh.models.strategies.replay.release.release import MEMORIES, Release
from wardmesh.models.strategies.replay.release.shares import Shares, independent_rows
from wardmesh.models.strategies.replay.release.whitening import Whitening
from wardmesh.models.strategy import Window
from wardmesh.streams.schema import Schema

HORIZON = 100_000
"""A window of n records fades the earlier ones by HORIZON / (HORIZON + n), and a larger one is thinned."""
# Bounds on time and memory: a window's values, its records times the head's weights, and the noised values.
_MAX_VALUES, _MAX_WORK, _NOISED_VALUES = 1 << 24, 1 << 29, 1 << 17
_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 17, (256, 1024)
COUNTS_SHARE, MOMENTS_SHARE = 0.1, 0.07
_PAIR_ERROR = 0.05
_REPEAT_ERROR = 0.025
_FEWEST_READINGS, _MOST_READINGS, _READINGS_A_DOUBLING = 3, 10, 1.5
_GROWTH = 1.3
_STIFFNESS = 2.0
_STEP_RADIUS, _HEAD_RADIUS = 0.6, 1.5
_HEAD_PRECISION = 5.0
_LEAST_STEPS, _FURTHER_STEPS = 10, 90


@dataclass(frozen=True, eq=False)
class Totals:
    """All that a builder keeps of past windows."""

    release: Release
    moments: Moments
    repeats: Shares
    records: float = 0.0
    repeat_visits: float = 0.0
    """These two are noised counts, faded as the sums are."""

    @classmethod
    def initial(cls, cells: Cells) -> Self:
        return cls(Release.initial(cells.encoding), Moments.empty(cells), Shares.unknown(cells.encoding))

    @property
    def visits(self) -> Shares:
        """Of all visits. Repeat visits are taken to be like the others, in a column where they may be."""
        shares, repeats = self.release.shares, max(0.0, self.repeat_visits)
        return shares.mixed(
            self.repeats.shrunk(shares + self.repeats), repeats / max(1, self.records + repeats)
        )


class Inquiry:
    """One window's questions. Call `ask` and `take` in turn; `totals` may end it after any answer.

    It is fixed by the answers so far, so it can be taken up again from a record of them.
    """

    def __init__(
        self,
        cells: Cells,
        earlier: Totals,
        peers: Shares | None,
        index: int,
        variance: float,
        repeats: float | None,
    ) -> None:
        """`variance` is the noise's on a sum of sensitivity 1 for the window's whole budget, and `repeats` is
        the same for the repeat visits, if they have a budget."""
        self._cells, self._totals, self._peers = cells, earlier, peers
        self._variance, self._repeats = variance, repeats
        self._rng = np.random.default_rng(abs(index))
        self._plan = [Question("counts", COUNTS_SHARE)]
        self._records = self._new_pairs = 0.0
        self._shares = earlier.release.shares
        self._samples = np.empty((0, 0), np.float32)
        self._read: list[tuple[float, float, Floats, Floats]] = []

    def ask(self) -> Question | None:
        if not self._plan or self._plan[0].kind != "gradient":
            return next(iter(self._plan), None)
        reading = self._totals.release.readings[-1] + self._reading()
        head = _head(reading, self._shares, self._shares, self._samples, _STIFFNESS, _STEP_RADIUS)
        return replace(self._plan[0], shares=self._shares.cells, head=head)

    def take(self, question: Question, noised: Noised) -> None:
        """`question` is the one that was answered: that of `ask`, or one that a peer has framed."""
        totals, cells = self._totals, self._cells
        del self._plan[:1]
        if question.kind == "counts":
            self._take_counts(*Shares.of_counts(cells, noised))
        elif question.kind == "repeats":
            shares, visits = Shares.of_counts(cells, noised)
            self._totals = replace(
                totals, repeats=totals.repeats + shares, repeat_visits=totals.repeat_visits + visits
            )
        elif question.kind == "moments":
            measured = Moments.of(cells, noised)
            self._totals = replace(totals, moments=totals.moments + measured)
            self._new_pairs = measured.rows / self._totals.moments.rows
        else:
            assert question.shares is not None and question.head is not None, "a gradient needs both"
            whitening = Whitening(cells.encoding, question.shares)
            scale = self._records * whitening.mean_gain(self._samples, question.head)
            gradient = whitening.gradient(noised.sums) / np.float32(scale)
            self._read.append((question.share, noised.variance / scale**2, gradient, question.head))

    def totals(self) -> Totals:
        """With this window's answers, and a generator that is fitted to them."""
        totals, release, encoding = self._totals, self._totals.release, self._cells.encoding
        if not self._records:
            return totals
        reading = self._reading()
        pairs = zip(release.readings, MEMORIES, strict=True)
        readings = (
            tuple(each * memory + reading for each, memory in pairs) if self._read else release.readings
        )
        visits, steps = totals.visits, round(_LEAST_STEPS + _FURTHER_STEPS * self._new_pairs)
        discriminator = Discriminator(self._cells, visits.cells, totals.moments)
        rows = discriminator.train(release.generator.rows, steps if totals.moments.rows else 0, self._rng)
        samples = encoding.features(rows.sample(len(self._samples), self._rng))
        head = _head(readings[-1], self._shares, visits, samples, 1.0, _HEAD_RADIUS)
        generator = Generator(rows, head, readings[-1].worth)
        return replace(totals, release=Release(generator, release.shares, readings))

    def _take_counts(self, shares: Shares, count: float) -> None:
        cells, encoding, totals = self._cells, self._cells.encoding, self._totals
        if count < 1:
            return
        weights = totals.release.generator.head.size
        self._records = min(count, HORIZON, _MAX_VALUES // len(encoding.sizes), _MAX_WORK // weights)
        release, fading = totals.release, HORIZON / (HORIZON + self._records)
        shares = release.shares * fading + shares
        self._totals = Totals(
            Release(release.generator, shares, tuple(each * fading for each in release.readings)),
            totals.moments * fading,
            totals.repeats * fading,
            totals.records * fading + count,
            totals.repeat_visits * fading,
        )
        self._shares = shares.shrunk(shares + self._peers) if self._peers else shares
        rows = int(np.clip(_SAMPLE_VALUES // weights, *_SAMPLE_ROWS))
        self._samples = encoding.features(independent_rows(encoding, self._shares.cells, rows, self._rng))

        kept, left = self._records / count, 1 - COUNTS_SHARE
        if self._repeats is not None:
            share = self._repeats * (cells.counts_sensitivity / (_REPEAT_ERROR * count)) ** 2
            self._plan.append(Question("repeats", min(1.0, share)))
        if self._variance / MOMENTS_SHARE * cells.moments_sensitivity**2 < (_PAIR_ERROR * self._records) ** 2:
            self._plan.append(Question("moments", MOMENTS_SHARE, kept))
            left -= MOMENTS_SHARE
        parts = _GROWTH ** np.arange(self._readings_due(weights))
        self._plan += [Question("gradient", share, kept) for share in (left * parts / parts.sum()).tolist()]

    def _readings_due(self, weights: int) -> int:
        far = self._records > self._totals.records / 2 or not self._totals.release.readings[-1].worth.any()
        large = self._records**2 > _LARGE**2 * self._variance
        return int(np.clip(_NOISED_VALUES // weights, _FEWEST_READINGS, _DUE[far][large]))

    def _reading(self) -> Reading:
        """This window's gradients as one. They share its records, so only their noise averages out."""
        if not self._read:
            return Reading.empty(self._cells.encoding)
        shares, noises, gradients, heads = map(np.array, zip(*self._read, strict=True))
        weights = (shares / shares.sum()).astype(np.float32)
        gradient, anchor = (np.tensordot(weights, each, 1) for each in (gradients, heads))
        rates = self._shares.classes[-len(anchor) :]
        return Reading.of(gradient, anchor, float(weights**2 @ noises), self._records, rates)


_LARGE, _DUE = 1000, ((3, 5), (6, 10))


def _head(
    reading: Reading, whitened_by: Shares, wanted: Shares, samples: Floats, stiffness: float, radius: float
) -> Floats:
    """The best head within `radius` of the reading's anchor, which gives `samples` the `wanted` classes."""
    encoding, head = wanted.encoding, levelled(reading.anchor, samples, wanted.classes)
    if not reading.worth.any():
        return head
    curvature = curvature_at(head, samples) * stiffness
    noise = Whitening(encoding, whitened_by.cells).noise_covariance(curvature.size)
    step = newton_step(reading, curvature, noise, Prior.of(encoding) * _HEAD_PRECISION)
    length = float(scores_of(step, samples).var(axis=0).mean()) ** 0.5
    return levelled(head + step * (radius / max(length, radius)), samples, wanted.classes)


class ReleaseBuilder:
    def __init__(self, schema: Schema, absent: frozenset[str]) -> None:
        self._schema = schema
        self.cells = Cells(Encoding(recorded(schema, absent)))
        self.totals = Totals.initial(self.cells)

    @property
    def release(self) -> Release:
        return self.totals.release

    def build(self, window: Window, peers: Shares | None = None) -> State:
        """The release for this window, with this node's own noise. `peers` are their released shares."""
        mechanism, repeats = window.mechanism, window.repeats
        variances = mechanism.variance(1), repeats and repeats.variance(1)
        inquiry = Inquiry(self.cells, self.totals, peers, window.index, *variances)
        respondent = Respondent(self.cells, self._schema, window.records, repeats)
        while not window.empty and (question := inquiry.ask()):
            payer = repeats if repeats and question.kind == "repeats" else mechanism
            sensitivity = question.sensitivity(self.cells)
            inquiry.take(question, payer.measure(respondent.sums(question), sensitivity, question.share))
        self.totals = inquiry.totals()
        return self.release.body()

    def state(self) -> State:
        totals = self.totals
        return {
            "generator": totals.release.body(),
            "moments": totals.moments.state(),
            "history": totals.records,
            "repeats": {"shares": totals.repeats.state(), "visits": totals.repeat_visits},
        }

    def restore(self, state: State, saved: Schema | None = None) -> None:
        columns, encoding = state["generator"]["columns"], self.cells.encoding
        release = Release.from_body(state["generator"], encoding_of(columns).schema)
        before = stored_encoding(columns, saved or self._schema, self._schema)
        generator = replace(release.generator, rows=replace(release.generator.rows, encoding=before))
        release = replace(release, generator=generator, shares=replace(release.shares, encoding=before))
        repeats = state.get("repeats", {"shares": Shares.unknown(before).state(), "visits": 0.0})
        self.totals = Totals(
            release.under(encoding),
            Moments.from_state(state["moments"], Cells(before), self.cells),
            Shares.from_state(repeats["shares"], before).under(encoding),
            state["history"],
            repeats["visits"],
        )
