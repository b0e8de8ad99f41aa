"""An attack on joint noise from the view of the members who may collude, and the same on planted bugs.

The members run the daemons' protocol, masks included. The colluders know every record but one patient's, pool
all that they hold, and run the network. What they can unmask is compared with the true sums, which measures
the noise that they could not remove. That patient's effect on the sums, over that noise, is the ρ they get.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal
from unittest.mock import patch

import numpy as np
from scipy.special import chdtri

from wardmesh.experiments.bench.learner.bounds import CONFIDENCE
from wardmesh.experiments.faults.partners import Partner, Partners
from wardmesh.experiments.plan.options import RunOptions
from wardmesh.experiments.plan.sources import load_source
from wardmesh.models.classifier import State
from wardmesh.models.encoding import Encoding
from wardmesh.models.joint.messages import Framed, Share
from wardmesh.models.joint.window import OpenWindow
from wardmesh.models.privacy.joint import Thresholds, usual_colluders
from wardmesh.models.privacy.ledger import Budget, epsilon_of
from wardmesh.models.privacy.mechanism import UNIT
from wardmesh.models.privacy.noise import Integers, discrete_gaussian, simulated
from wardmesh.models.strategies.replay.release.moments import Cells
from wardmesh.models.strategies.replay.release.questions import Question, Respondent
from wardmesh.protocol.messages.codec import pack, unpack
from wardmesh.streams.records import UNLABELLED, Records

RECORDS_EACH = 100

Attack = Literal["subtract", "isolate", "ask again"]
ATTACKS: dict[Attack, tuple[str, str]] = {
    "subtract": (
        "Cut off as many as a window bears, and subtract their own shares",
        "too small a share of noise",
    ),
    "isolate": ("Cut off all but a quorum", "a total unmasked with too few contributors"),
    "ask again": (
        "Restart the victim after each share, and put another question",
        "a question answered twice",
    ),
}
"""What the colluders do, and the planted bug that lets it work."""


@dataclass(frozen=True)
class View:
    """Sums with the victim's in them, as the colluders have them without masks."""

    question: Question
    noised: Integers
    members: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    views: int
    epsilon: float
    """At least, with `CONFIDENCE`. It is 0 if nothing was unmasked."""


@dataclass(frozen=True)
class _QuorumIsEnough(Thresholds):
    @property
    def honest(self) -> int:
        return Thresholds(self.partners, self.colluders).honest

    @property
    def fewest_contributors(self) -> int:
        return self.quorum


class Plot:
    def __init__(self, members: int, colluders: int, epsilon: float, seed: int, repeatable: bool) -> None:
        source = load_source(RunOptions(outcome="critical", rows=2 * members * RECORDS_EACH, seed=seed))
        labelled = source.records[source.records.labels != UNLABELLED]
        self.schema, self.cells = source.schema, Cells(Encoding(source.schema))
        encoding, names = self.cells.encoding, [f"member{number:03}" for number in range(members)]
        self.records = {
            name: Records(labelled.values, labelled.labels)[n::members] for n, name in enumerate(names)
        }
        self.colluders, self.victim, self.others = names[:colluders], names[colluders], names[colluders + 1 :]
        # Every column at its highest, with the rare outcome.
        highest = encoding.values((encoding.starts + encoding.sizes - 2)[None], np.random.default_rng(0))
        self.patient = Records(highest, np.ones(1, np.int64))
        self.records[self.victim] = Records.concat([self.records[self.victim], self.patient])
        self.budget, self.thresholds = Budget(epsilon, releases_per_patient=1), Thresholds(members, colluders)
        noise = simulated(np.random.default_rng(seed)) if repeatable else discrete_gaussian
        self.partners = Partners(self.schema, self.records, self.budget, colluders, noise)

    def totals(self, contributors: int, lenient: list[str]) -> Iterator[View]:
        """Lose the answers of all but so many. The `lenient` members take a quorum of them for enough."""
        cut = self.others[: len(self.records) - contributors]

        def network(sender: str, _: str, kind: str, body: State) -> State | None:
            return None if sender in cut and kind == Share.kind and body["step"] else body

        def alter() -> None:
            for name in lenient:
                if window := self.partners.members[name].participant.window:
                    window.thresholds = _QuorumIsEnough(len(self.records), len(self.colluders))

        self.partners.network = network
        self.partners.run(alter)
        windows = [_window(self.partners.members[name]) for name in self.colluders]
        for step, asked in windows[0].asked.items():
            if asked.total is not None:
                ours = sum(window.asked[step].own for window in windows)
                yield View(
                    Question(**asked.question), asked.total - ours, (self.victim, *self.others[len(cut) :])
                )

    def differences(self, *, forgets: bool) -> Iterator[View]:
        """Two shares under the same masks differ by their sums, and the second question here keeps no record.

        A victim that `forgets` has let a share leave before it stored that it had answered.
        """
        partners, victim = self.partners, self.partners.members[self.victim]
        while not victim.ended:
            before, last = victim.saved(), victim.sent.get(Share.kind)
            partners.turn()
            window, first = victim.participant.window, victim.sent.get(Share.kind)
            if not (window and first and first is not last and window.asked):
                continue
            at, after = window.position, victim.saved()
            question = window.asked[at.step].question
            again = Framed(window=at.window, step=at.step, question=question | {"kept": 1e-300})
            victim.restart(self._before_question(before, after) if forgets else after)
            for name in at.maskers:  # as from whoever's turn it is to frame
                if name != self.victim:
                    partners.deliver(name, self.victim, Framed.kind, again.model_dump())
            for kind, body in victim.turn(partners.now, set(self.records) - {self.victim}):
                if kind == Share.kind and body["step"] == at.step and question["kind"] != "counts":
                    difference = (unpack(first)["values"] - body["values"]).astype(np.int64)
                    yield View(Question(**question), difference, (self.victim,))
            victim.restart(after)

    def finding(self, views: list[View]) -> Finding:
        """Each view's noise is measured against what its question would have with a curator."""
        squares = count = rho = 0.0
        for view in views:
            question = view.question
            exact, effect = (
                Respondent(self.cells, self.schema, records, None).sums(question) / UNIT
                for records in ([self.records[name] for name in view.members], [self.patient])
            )
            variance = question.sensitivity(self.cells) ** 2 / (
                2 * self.budget.rho_per_release * question.share
            )
            squares += float(np.square(view.noised / UNIT - exact).sum()) / variance
            count, rho = count + len(exact), rho + float(effect @ effect) / (2 * variance)
        most = squares / chdtri(count, CONFIDENCE) if views else math.inf
        return Finding(len(views), epsilon_of(rho / most, self.budget.delta) if views else 0.0)

    @staticmethod
    def _before_question(before: bytes, after: bytes) -> bytes:
        """The state after a share, with that share and its question taken out."""
        old, new = (unpack(each, trusted=True) for each in (before, after))
        step = new["position"]["step"]
        new["position"] |= {"phase": Framed.kind, "secrets": old["position"]["secrets"]}
        return pack({name: part for name, part in new.items() if not name.endswith(f" {step}")})


def _window(member: Partner) -> OpenWindow:
    window = member.ended or member.participant.window
    assert window, "every member joins"
    return window


def attack(
    name: Attack, bug: bool, members: int, epsilon: float, seed: int, *, repeatable: bool = False
) -> Finding:
    plot = Plot(members, usual_colluders(members), epsilon, seed, repeatable)
    if name == "ask again":
        return plot.finding(list(plot.differences(forgets=bug)))
    if name == "isolate":
        return plot.finding(
            list(plot.totals(plot.thresholds.quorum, list(plot.records) if bug else plot.colluders))
        )
    # The bug divides the noise among all partners, as if none could collude or drop out.
    with patch.object(Thresholds, "honest", members) if bug else nullcontext():
        return plot.finding(list(plot.totals(plot.thresholds.fewest_contributors, [])))
