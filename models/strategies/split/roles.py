"""A member's state in a turn, as the host of the top layers and as a guest. Field names are stored keys."""

from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import BaseModel

from wardmesh.models.strategies.split.messages import Activations, CutGradient, LogitGradient, Logits, Top
from wardmesh.models.strategies.split.network import Segment, SplitNetwork, SplitSettings
from wardmesh.models.strategy import Rejected


class GuestProgress(BaseModel):
    """How far one guest has come."""

    more: bool
    steps: int = 0
    rows: int = 0
    """Of each of its steps."""
    done: bool = False
    activations: Any = None
    """The current step's, until its `LogitGradient` has come."""
    weights: Any = None
    """The top that gave its logits. Its gradient is taken there, as other guests move the top meanwhile."""


class Host(BaseModel):
    turn: int
    expected: list[str]
    weights: Any
    velocity: Any
    visits: dict[str, GuestProgress] = {}
    rows: int = 0
    total: Any = 0
    """The count and the sum of the activations that have come in this turn."""

    @classmethod
    def open(cls, top: Top, expected: list[str]) -> Self:
        weights, velocity = Segment.at(top.tensor)
        return cls(turn=top.turn + 1, expected=expected, weights=weights, velocity=velocity)

    def forward(self, guest: str, body: Activations, network: SplitNetwork) -> Logits | None:
        progress = self.visits.get(guest, GuestProgress(more=body.more))
        if progress.done or progress.steps != body.step or progress.activations is not None:
            return None
        self.visits[guest], progress.more = progress, body.more
        if not len(body.tensor):
            progress.done = True
            return None
        progress.activations, progress.weights, progress.rows = body.tensor, self.weights, len(body.tensor)
        self.rows, self.total = self.rows + progress.rows, self.total + body.tensor.sum(axis=0)
        return Logits(turn=self.turn, step=body.step, tensor=network.logits(self.weights, body.tensor))

    def backward(
        self, guest: str, body: LogitGradient, network: SplitNetwork, settings: SplitSettings
    ) -> CutGradient | None:
        progress = self.visits.get(guest)
        if progress is None or progress.steps != body.step or progress.activations is None:
            return None
        if len(body.tensor) != len(progress.activations):
            raise Rejected("the slope is not for as many rows as the activations")
        gradient, returned = network.top_gradients(progress.weights, progress.activations, body.tensor)
        # Each guest moves the top by its share of the rows, so that every record counts the same.
        guests = max(1, len(self.expected))
        usual = max(1, sum(each.rows for each in self.visits.values())) / len(self.visits)
        gradient *= progress.rows / usual
        centre = self.total / self.rows if self.rows else progress.activations.mean(axis=0)
        penalty = settings.penalty_for(usual * guests * settings.steps)
        direction = network.top_direction(self.weights, gradient, centre, penalty)
        moved = Segment(self.weights, self.velocity).descend(
            direction, settings.rate_after(self.turn - 1) / guests
        )
        self.weights, self.velocity = moved
        progress.activations = progress.weights = None
        progress.steps += 1
        progress.done = progress.steps >= settings.steps
        return CutGradient(turn=self.turn, step=body.step, tensor=returned)

    def due(self, members: Collection[str]) -> set[str]:
        done = {name for name, progress in self.visits.items() if progress.done}
        return {*self.expected, *self.visits}.intersection(members) - done

    def close(self) -> Top:
        visits = sorted(self.visits.items())
        return Top(
            turn=self.turn,
            tensor=self.weights,
            guests=tuple(name for name, progress in visits if progress.steps),
            rows=tuple(max(1, progress.rows) for _, progress in visits if progress.steps),
            continuing=tuple(name for name, progress in visits if progress.done and progress.more),
        )


class Guest(BaseModel):
    """How far this member has come as a guest."""

    hosts: list[str]
    """The members that it has asked to host. The last is the current host."""
    step: int = 0
    awaits: Literal["logits", "gradient", "top"] = "logits"

    def expects(self, sender: str, step: int, kind: str) -> bool:
        return (self.hosts[-1], self.step, self.awaits) == (sender, step, kind)


class TurnState(BaseModel):
    top: Top
    owed: int = 0
    """How many more turns the current records get."""
    window_closed: bool = False
    guest: Guest | None = None
    host: Host | None = None
    overtaking: Top | None = None
    """The turn's top, if it has come before the turn's last gradient."""
    early: dict[str, Activations] = {}
    """Activations for a later turn, whose starting top has not come here yet."""
