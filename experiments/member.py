"""One simulated hospital: what a daemon does around its strategy, without the disk or the network."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from wardmesh.experiments.plan.splits import patient_codes
from wardmesh.experiments.waiting import WaitingRows
from wardmesh.models.classifier import Model, Probabilities
from wardmesh.models.driver import close_window
from wardmesh.models.privacy.ledger import releasable, repeat_cost
from wardmesh.models.privacy.noise import simulated
from wardmesh.models.privacy.schedule import NO_RECORDS, Awaiting, WindowRule, opened_at
from wardmesh.models.strategy import Context, Effects, Message, Rejected, Send, SetTimer, Strategy
from wardmesh.protocol.errors import Malformed
from wardmesh.protocol.messages.codec import pack, unpack
from wardmesh.streams.sources.recorded import Recording

Build = Callable[[Context], Strategy]


@dataclass
class Trace:
    """What one member did in a run, simulated or real."""

    models: dict[int, Model] = field(default_factory=dict)
    """The model served after a batch (from 0), for some batches. The latest is the final one."""
    messages: int = 0
    bytes_sent: int = 0
    """Of its messages' bodies, with a broadcast counted once."""
    rejected: int = 0
    """Peers' messages that it refused."""
    releases: int = 0
    """The windows that it closed, with those that only sent the last release again."""
    released_records: int = 0
    """Those that took part in a window."""
    votes: Probabilities | None = None
    """Under `vote`: the members' verdict on the test rows, as it came over the network."""

    def model_after(self, batch: int | None = None) -> Model | None:
        """The model that it served after `batch`, or at the end."""
        served = [each for each in self.models if batch is None or each <= batch]
        return self.models[max(served)] if served else None


class Member:
    def __init__(self, context: Context, replay: Recording, build: Build) -> None:
        self.strategy = build(context)
        self.trace = Trace()
        self.alive = True
        self.released = np.zeros(len(replay.records), np.bool_)
        """Which of its records have taken part in a window."""
        self._context, self._replay, self._build = context, replay, build
        # Seeded by name, so that a member's noise does not depend on who else takes part.
        self._rng = np.random.default_rng([context.seed, *context.name.encode()])
        self._noise = simulated(self._rng)
        self._patients = patient_codes(replay.records)
        self._spent = np.zeros(len(replay.records))
        self._next_batch = 0
        self._next_window = 1
        self._releasable = releasable(replay.records, context.schema)
        self._waiting = replay.calendar and WaitingRows(
            replay.calendar, context.budget, self._patients, self._releasable, self._spent
        )
        self._gathering = opened_at(0.0, 0.0)
        self._awaiting: Awaiting | None = None

    def learn(self, batch: int) -> Effects:
        """Learn what became known up to `batch`: several batches, after a time dead."""
        effects: list[Send | SetTimer] = []
        for each in range(self._next_batch, batch + 1):
            if len(rows := self._replay.learned_in(each)):
                effects += self.strategy.learn(self._replay.records[rows])
        self._next_batch = batch + 1
        return effects

    def close_window(self, index: int) -> Effects:
        """Close window `index`, together with any that passed while it was dead."""
        windows = [self._replay.window_rows(each) for each in range(self._next_window, index + 1)]
        return self._release(index, np.concatenate(windows))

    def end_period(self, rule: WindowRule, now: float) -> Effects:
        """Release if `rule` says so at `now` on the calendar, as `node/runtime/schedule.py` does."""
        waiting = self._waiting
        assert waiting, "only a recording with a calendar has periods"
        waiting.now = now
        decision = replace(rule, noise=self._noise).decide(now, self._gathering, self._awaiting, waiting)
        self._gathering, self._awaiting = decision.gathering, decision.awaiting
        if decision.due is None:
            return ()
        index = round(now / rule.period)
        if decision.due == NO_RECORDS:
            self.trace.releases += 1
            return close_window(self.strategy, index, None, self._noise)[0]
        return self._release(index, waiting.close(decision.due))

    def _release(self, index: int, rows: NDArray[np.intp]) -> Effects:
        records, budget = self._replay.records, self._context.budget
        repeats, visits, allowance = rows[:0], np.empty(0, np.int64), np.empty(0)
        if budget:
            rows = rows[self._releasable[rows]]
            rows = self._rng.permutation(rows) if budget.repeats else rows
            admitted = budget.admit(self._patients[rows], self._spent[self._patients[rows]])
            rows, repeats = np.sort(rows[admitted]), rows[~admitted & budget.repeats]
            patients = self._patients[repeats]
            visits, also = np.bincount(patients)[patients], np.isin(patients, self._patients[rows])
            allowance = budget.allowance(visits, self._spent[patients], also)
        chunks, repeat_visits = [records[rows]] if len(rows) else [], [(records[repeats], allowance)]
        effects, spend = close_window(self.strategy, index, chunks, self._noise, repeat_visits)
        if spend:
            self._spent[self._patients[rows]] += spend.admitted
            costs = repeat_cost(visits, allowance, spend.repeat_price)
            np.add.at(self._spent, self._patients[repeats], costs)
            rows = np.append(rows, repeats[costs > 0])
        self._next_window = index + 1
        self.released[rows] = True
        self.trace.releases += 1
        self.trace.released_records += len(rows)
        return effects

    def receive(self, sender: str, kind: str, payload: bytes) -> Effects:
        try:
            return self.strategy.receive(Message(sender, kind, unpack(payload)))
        except (Malformed, Rejected):
            self.trace.rejected += 1
            return ()

    def restart(self, members: tuple[str, ...]) -> Effects:
        """Go on as a new process would, from nothing but the saved state."""
        state = unpack(pack(self.strategy.state()), trusted=True)
        self.strategy = self._build(replace(self._context, members=members))
        self.strategy.restore(state, self._context.schema)
        self.alive = True
        return self.strategy.change_members(members)
