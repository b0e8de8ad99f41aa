"""The protocol of joint noise among members in one process, with real masks, on a network in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from wardmesh.models.classifier import State
from wardmesh.models.joint.answers import Answers
from wardmesh.models.joint.messages import Terms
from wardmesh.models.joint.participant import Participant, Rules
from wardmesh.models.joint.schedule import Standing
from wardmesh.models.joint.window import OpenWindow
from wardmesh.models.privacy.joint import Thresholds
from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.privacy.noise import Noise
from wardmesh.models.registry import DEFAULT_STRATEGY, strategy_named
from wardmesh.models.strategy import Context, Message, Rejected
from wardmesh.protocol.messages.codec import pack, unpack
from wardmesh.streams.records import Records
from wardmesh.streams.schema import Schema

DEADLINE = 10.0
"""In turns, each of which is a virtual second."""

Network = Callable[[str, str, str, State], State | None]
"""From the sender, the receiver, the kind and the body to what arrives, or None to lose it."""


@dataclass(eq=False)
class Partner:
    context: Context
    colluders: int
    records: Records
    noise: Noise
    alive: bool = True
    rejected: int = 0
    ended: OpenWindow | None = None
    sent: dict[str, bytes] = field(default_factory=dict)
    """The latest message of each kind."""

    def __post_init__(self) -> None:
        self.strategy = strategy_named(DEFAULT_STRATEGY)(self.context)
        self.restart(pack({}))

    def saved(self) -> bytes:
        return pack({name: part.model_dump() for name, part in self.participant.parts().items()})

    def restart(self, saved: bytes) -> None:
        context, budget = self.context, self.context.budget
        assert budget
        terms = Terms(epsilon=budget.epsilon, delta=budget.delta, revision=context.schema.revision)
        rules = Rules(context.name, dict.fromkeys(context.members, ""), terms, self.colluders, 0, DEADLINE, 1)

        def answers(window: bytes, thresholds: Thresholds) -> Answers:
            found = Answers(self.strategy, window, budget, thresholds, noise=self.noise)
            found.bring([self.records], ())
            return found

        self.participant = Participant(unpack(saved, trusted=True))
        self.participant.start(rules, answers)

    def turn(self, now: float, alive: set[str]) -> list[tuple[str, State]]:
        """It takes part in one window, which it calls as a backfill does."""
        participant = self.participant
        if window := participant.window:
            participant.advance(now, alive)
            if window.ending:
                self.ended = window
                participant.leave()
        else:
            participant.seek_window(now, alive, 0, Standing(), backfill=not self.ended)
        return [(each.body.kind, each.body.model_dump()) for each in participant.take_outgoing()]


class Partners:
    def __init__(
        self, schema: Schema, records: Mapping[str, Records], budget: Budget, colluders: int, noise: Noise
    ) -> None:
        names = tuple(sorted(records))
        self.members = {
            name: Partner(Context(schema, name, names, budget=budget), colluders, records[name], noise)
            for name in names
        }
        self.network: Network = lambda sender, receiver, kind, body: body
        self.now = 0.0
        self._delivered: dict[tuple[str, str, str], bytes] = {}

    def turn(self) -> None:
        """Each living member gets its peers' latest messages, and then acts."""
        living = {name: member for name, member in self.members.items() if member.alive}
        for name in living:
            for sender in living.keys() - {name}:
                for kind, payload in living[sender].sent.items():
                    if self._delivered.get((sender, name, kind)) is not payload:
                        self._delivered[sender, name, kind] = payload
                        self.deliver(sender, name, kind, self.network(sender, name, kind, unpack(payload)))
        for name, member in living.items():
            member.sent |= {kind: pack(body) for kind, body in member.turn(self.now, living.keys() - {name})}
        self.now += 1

    def deliver(self, sender: str, receiver: str, kind: str, body: State | None) -> None:
        try:
            if body is not None:
                self.members[receiver].participant.receive(Message(sender, kind, body))
        except Rejected:
            self.members[receiver].rejected += 1

    def run(self, between: Callable[[], object] = lambda: None, turns: int = 400) -> None:
        """Until every living member has left its window, or `turns` have passed."""
        for _ in range(turns):
            self.turn()
            between()
            if all(member.ended for member in self.members.values() if member.alive):
                return
