"""Building a release: the one place where records reach anything that leaves the hospital.

The builder gets the window's records, the schema, the absent columns, its budget with a source of noise, and
its own earlier noised state. It reads the records only to hand sums to the `Mechanism`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from wardmesh.models.classifier import State
from wardmesh.models.encoding import Encoding
from wardmesh.models.privacy.mechanism import Mechanism
from wardmesh.models.privacy.noise import Noise
from wardmesh.models.replay.columns import pieces, recorded
from wardmesh.models.replay.discriminator import Discriminator
from wardmesh.models.replay.generator import Generator
from wardmesh.models.replay.head import move_head
from wardmesh.models.replay.knobs import K
from wardmesh.models.replay.linear import outputs_of
from wardmesh.models.replay.moments import Cells, Moments
from wardmesh.models.strategy import Window
from wardmesh.streams.records import Records
from wardmesh.streams.schema import Schema

WANTED_RECORDS = 2000
MAX_PERIODS = 8
HORIZON = 100_000


@dataclass(frozen=True)
class _Pieces:
    chunks: Iterable[Records]
    schema: Schema
    encoding: Encoding

    def __iter__(self) -> Iterator[Records]:
        return pieces(self.chunks, self.schema, self.encoding)


class ReleaseBuilder:
    def __init__(self, schema: Schema, absent: frozenset[str], rho: float | None, noise: Noise) -> None:
        self._schema = schema
        self._rho = rho
        self._noise = noise
        self._cells = Cells(Encoding(recorded(schema, absent)))
        self.generator = Generator.initial(self._cells.encoding, np.random.default_rng(0))
        self.moments = Moments.empty(self._cells)
        self._history = 0.0
        self._rates: list[float] = []
        self._index: int | None = None

    def build(self, window: Window) -> State:
        """The release for this window. It spends `rho` at most on each of the window's records."""
        mechanism = Mechanism(self._rho, self._noise)
        chunks = _Pieces(window.records, self._schema, self._cells.encoding)
        noised = mechanism.total((np.ones((len(chunk), 1)) for chunk in chunks), 1, K.shares[0])
        count = float(noised.sums[0])
        periods = 1 if self._index is None else max(1, window.index - self._index)
        self._rates, self._index = [*self._rates[-4:], count / periods], window.index
        # A window that looks empty would add nothing but noise, so the last release goes out again.
        if count > 0.5 + 3.5 * noised.variance**0.5:
            self._take_in(chunks, count, mechanism, np.random.default_rng(abs(window.index)))
        return self.generator.body()

    def _take_in(self, chunks: _Pieces, count: float, mechanism: Mechanism, rng: np.random.Generator) -> None:
        generator, fading = self.generator, HORIZON / (HORIZON + count)
        measured = Moments.measure(self._cells, chunks, mechanism, K.shares[1:3])
        # All windows carry the same noise, so a small one counts for less than its records.
        weight = count / (count + 0.5 * measured.pair_noise)
        self.moments = self.moments * fading + measured * weight
        self._history = self._history * fading + count
        novelty = measured.rows * weight / self.moments.rows
        rows = Discriminator(self._cells, self.moments).train(
            generator.rows, round(K.gsteps * novelty**0.7) + 10, rng
        )
        generator = replace(generator, rows=rows, worth=generator.worth * fading)
        if not generator.worth.any():
            generator = self._start_head(generator, chunks, count, mechanism)
        self.generator = move_head(
            generator,
            chunks,
            mechanism,
            share=1 - mechanism.spent,
            count=count,
            history=self._history,
            rng=rng,
        )

    def _start_head(
        self, generator: Generator, chunks: _Pieces, count: float, mechanism: Mechanism
    ) -> Generator:
        """Start from how common each class is."""
        classes = len(self._schema.classes)
        noised = mechanism.total((np.eye(classes)[chunk.labels] for chunk in chunks), classes, K.shares[3])
        logs = np.log(noised.sums.clip(0) + 1 + noised.variance**0.5)
        head = np.zeros_like(generator.head)
        head[:, 0] = logs[1] - logs[0] if outputs_of(classes) == 1 else logs - logs.mean()
        return replace(generator, head=head)

    def periods(self) -> int:
        """How many periods the next window had best span: several where records come steadily but slowly."""
        spread = Mechanism(self._rho, self._noise).variance(K.shares[0]) ** 0.5
        rate = float(np.median(self._rates)) if len(self._rates) == 5 else 0.0
        if not spread or min(rate, self._rates[-1] if rate else 0) < 1.5 * spread:
            return 1
        return int(np.clip(WANTED_RECORDS / rate, 1, MAX_PERIODS))

    def state(self) -> State:
        return {
            "generator": self.generator.body(),
            "moments": dict(vars(self.moments)),
            "history": self._history,
            "rates": self._rates,
            "index": self._index,
        }

    def restore(self, state: State) -> None:
        generator = Generator.from_body(state["generator"], self._schema)
        self.generator = generator.under(self._cells.encoding)
        self.moments = Moments(**state["moments"]).under(self._cells, Cells(generator.encoding))
        self._history, self._rates, self._index = state["history"], list(state["rates"]), state["index"]
