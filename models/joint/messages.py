"""The messages of joint noise. All are signed broadcasts, and a channel holds only its kind's latest."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BaseModel, Field, StrictBool, StrictBytes, StrictFloat, StrictInt, StrictStr

from wardmesh.models.bodies import MAX_MEMBERS, Count, MessageBody, Names
from wardmesh.models.joint.answers import MOST_QUESTIONS
from wardmesh.models.privacy.masking import Bytes32, PublicKey
from wardmesh.models.strategy import JOINT

Colluders = Annotated[StrictInt, Field(ge=0, lt=MAX_MEMBERS)]
Label = Annotated[StrictStr, Field(max_length=200)]


class Terms(MessageBody):
    """What the partners of a window must share, beside the consortium, the schema and the strategy."""

    epsilon: StrictFloat
    delta: StrictFloat
    revision: Label


class JointMessage(MessageBody):
    kind: ClassVar[str]


class Offer(JointMessage):
    """The sender will take part in the next window, under a key that it uses for that one alone."""

    kind = JOINT + "offer"
    terms: Terms
    colluders: Colluders
    """The fewest that it wants a window to bear."""
    key: PublicKey
    period: Count
    patients: Annotated[StrictFloat, Field(ge=-1e12, le=1e12)]
    overdue: StrictBool
    backfill: StrictBool
    hears: Annotated[dict[Label, Label], Field(max_length=MAX_MEMBERS)]
    """Once it finds the window due: the fingerprint of each member that it can reach, itself included."""


class Plan(JointMessage):
    """A window's partners, each with the key of its offer."""

    kind = JOINT + "plan"
    colluders: Colluders
    partners: Annotated[dict[Label, Bytes32], Field(max_length=MAX_MEMBERS)]


class Step(JointMessage):
    """Step 0 has no question: the partners only deal the secrets of step 1."""

    window: Bytes32
    step: Annotated[StrictInt, Field(ge=0, le=MOST_QUESTIONS + 1)]


class Framed(Step):
    kind = JOINT + "question"
    question: Any
    """None ends the window."""


class Dealt(MessageBody):
    """The Shamir shares of a key and a seed. `sealed` and `checks` have a part for each partner, in order."""

    public: PublicKey
    seed_check: Bytes32
    nonce: Annotated[StrictBytes, Field(min_length=12, max_length=12)]
    sealed: StrictBytes
    checks: StrictBytes


class Share(Step):
    """The sender's masked answer to the question of that digest, and the secrets of its next masks."""

    kind = JOINT + "share"
    key: Bytes32
    digest: Bytes32
    values: Any
    dealt: Dealt


class Vote(Step):
    """The one set of shares that the sender accepts for this question."""

    kind = JOINT + "vote"
    contributors: Names
    digest: Bytes32
    """Of their shares, each of which holds the question's."""


class Reveal(Step):
    """The sender's Shamir share of each contributor's seed, and of the key of each who dropped out."""

    kind = JOINT + "reveal"
    shares: Annotated[dict[Label, Bytes32], Field(max_length=MAX_MEMBERS)]


BODIES: dict[str, type[JointMessage]] = {b.kind: b for b in (Offer, Plan, Framed, Share, Vote, Reveal)}


def digest(*values: object) -> bytes:
    """The same for values that are the same on the wire."""
    hashed = hashlib.sha256()
    for token in _tokens(values):
        hashed.update(len(token).to_bytes(8))
        hashed.update(token)
    return hashed.digest()


def _tokens(value: object) -> Iterator[bytes]:
    if isinstance(value, BaseModel):
        yield from _tokens(dict(value))
    elif isinstance(value, Mapping):
        yield b"map"
        yield from _tokens(list(value.items()))
    elif isinstance(value, list | tuple):
        yield b"list %d" % len(value)
        for each in value:
            yield from _tokens(each)
    elif isinstance(value, np.ndarray):
        array = value.astype(value.dtype.newbyteorder("<"), copy=False)
        yield from (f"array {array.dtype.str} {array.shape}".encode(), array.tobytes())
    elif isinstance(value, bytes):
        yield from (b"bytes", value)
    else:
        yield repr(value.item() if isinstance(value, np.generic) else value).encode()
