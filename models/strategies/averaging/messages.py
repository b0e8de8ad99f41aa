"""The messages of a round. Each phase has its own kind, since a channel holds only its latest value."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field, StrictInt

from wardmesh.models.bodies import MAX_MEMBERS, Count, MessageBody, Names, parsed
from wardmesh.models.privacy.masking import MAX_MAGNITUDE, TRAILER, Bytes32, PublicKey
from wardmesh.models.strategy import Message, Rejected
from wardmesh.models.tensors import checked


class RoundId(NamedTuple):
    window: Annotated[StrictInt, Field(ge=-1, lt=2**62)]
    step: Count


class ModelId(NamedTuple):
    """Identifies a shared model. Of two models, members keep the one with the greater id."""

    round: RoundId
    digest: Bytes32


class RoundMessage(MessageBody):
    kind: ClassVar[str]
    round: RoundId


class Keys(MessageBody):
    """The sender's public key for this round, and the recipient's shares of its two secrets."""

    public: PublicKey
    key_share: Bytes32
    seed_share: Bytes32


class Offer(RoundMessage):
    """The sender takes part in this round, and holds the model `holds`."""

    kind = "offer"
    revision: str
    holds: ModelId
    magnitude: Annotated[StrictInt, Field(ge=0, le=MAX_MAGNITUDE)]
    """See `masking.magnitude`. Zero from a member with no records, which only votes and reveals."""
    keys: Keys | None


class Update(RoundMessage):
    """The sender's weights, trained from `start`, for the partners whose offers have this digest."""

    kind = "update"
    start: ModelId
    partners: Bytes32
    weights: Any
    records: Annotated[StrictInt, Field(ge=1, lt=16**MAX_MAGNITUDE)] | None
    """None where the weights are masked, and the count with them."""


class RoundVote(RoundMessage):
    """The one set of contributors that the sender accepts in this round; empty if there is none."""

    kind = "vote"
    partners: Bytes32
    contributors: Names


class Reveal(RoundMessage):
    """The sender's share of each agreed contributor's seed, and of every other partner's key."""

    kind = "reveal"
    shares: Annotated[dict[str, Bytes32], Field(max_length=MAX_MEMBERS)]


class SharedModel(RoundMessage):
    """The model that a round gave. It travels only when somebody may have missed it."""

    kind = "model"
    revision: str
    number: Count
    """How many rounds have gone into it."""
    contributors: Names
    weights: Any


BODIES: dict[str, type[RoundMessage]] = {b.kind: b for b in (Offer, Update, RoundVote, Reveal, SharedModel)}


@dataclass(frozen=True)
class RoundTerms:
    """What a peer's message must fit."""

    revision: str
    size: int
    rounds: int
    masked: bool

    def read(self, message: Message) -> RoundMessage:
        body = parsed(message, BODIES, "a round has no such kind of message")
        if body.round.step >= self.rounds:
            raise Rejected("the sender runs more rounds a window; agree on the settings")
        if isinstance(body, Offer | SharedModel) and body.revision != self.revision:
            raise Rejected("the sender has another revision of the schema")
        if (isinstance(body, Offer) and self.masked != (body.keys is not None)) or (
            isinstance(body, Update) and self.masked != (body.records is None)
        ):
            raise Rejected("only one of us masks updates; agree on the roster and the settings")
        if isinstance(body, Update) and self.masked:
            ring, size = body.weights, self.size + TRAILER
            if not isinstance(ring, np.ndarray) or ring.dtype != np.uint32 or ring.shape != (size,):
                raise Rejected(f"a masked update is {size} integers of 32 bits")
        elif isinstance(body, Update | SharedModel):
            return body.model_copy(update=checked({"weights": body.weights}, {"weights": (self.size,)}))
        return body
