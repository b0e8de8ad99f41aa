"""The messages between a guest and its host. Each has its own kind, since a channel holds only one value."""

from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, StrictBool, StrictInt, model_validator

from wardmesh.models.bodies import Count, Names, parsed
from wardmesh.models.nn.mlp import Layers
from wardmesh.models.strategy import Message, Rejected
from wardmesh.models.tensors import checked
from wardmesh.streams.documents import Document

MAX_ROWS = 4096


class TurnMessage(Document):
    kind: ClassVar[str]
    turn: Count


class StepMessage(TurnMessage):
    step: Count
    tensor: Any
    """A row for each record of the step."""


class Activations(StepMessage):
    """The output of the guest's first layer. No rows mean that it has nothing to learn in this turn."""

    kind = "activations"
    more: StrictBool
    """Whether the guest wants the next turn too."""


class Logits(StepMessage):
    kind = "logits"


class LogitGradient(StepMessage):
    kind = "slope"


class CutGradient(StepMessage):
    """The loss's gradient in the activations."""

    kind = "gradient"


class Top(TurnMessage):
    """The layers above the first, after a turn. They are broadcast, since any member may host next."""

    kind = "top"
    tensor: Any
    guests: Names
    """The members whose steps went into this turn."""
    rows: tuple[Annotated[StrictInt, Field(ge=1, le=MAX_ROWS)], ...] = ()
    """Of a step of each guest. Where there are none, the guests counted alike."""
    continuing: Names
    """The members that want the next turn. If any do, nobody else is waited for in it."""

    @model_validator(mode="after")
    def _rows_are_the_guests(self) -> Self:
        if len(self.rows) not in (0, len(self.guests)):
            raise ValueError("a top has a count of rows for each guest")
        return self

    @property
    def shares(self) -> dict[str, float]:
        """Of the turn's rows, by guest."""
        rows = self.rows or (1,) * len(self.guests)
        return {name: count / sum(rows) for name, count in zip(self.guests, rows, strict=True)}

    @property
    def rank(self) -> tuple[int, int, tuple[str, ...]]:
        """After a network partition, members keep the top with the greater rank."""
        return self.turn, len(self.guests), self.guests


_KINDS = (Activations, Logits, LogitGradient, CutGradient, Top)
BODIES: dict[str, type[StepMessage | Top]] = {body.kind: body for body in _KINDS}


def read(message: Message, top: Layers, steps: int) -> StepMessage | Top:
    body = parsed(message, BODIES, "split learning has no such kind of message")
    shape: tuple[int, ...] = (top.size,)
    if isinstance(body, StepMessage):
        if body.step >= steps:
            raise Rejected("the sender takes more steps in a turn; agree on the settings")
        rows = len(body.tensor) if isinstance(body.tensor, np.ndarray) and body.tensor.ndim else 0
        shape = (min(rows, MAX_ROWS), top.sizes[-1 if isinstance(body, Logits | LogitGradient) else 0])
    return body.model_copy(update=checked({"tensor": body.tensor}, {"tensor": shape}))
