"""The messages of `forest`, and the check of a peer's trees, after which any traversal stays in bounds."""

from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictBool, StrictBytes, StrictStr, TypeAdapter, ValidationError

from wardmesh.models.bodies import MAX_MEMBERS, Count, parsed
from wardmesh.models.classifier import State
from wardmesh.models.preprocessing.variables import COMMONEST_VALUES, Variable
from wardmesh.models.strategies.forest.trees import ARRAYS, LEAF, MAX_DEPTH, MAX_TREES, Grove
from wardmesh.models.strategy import Fixed, Message, Rejected
from wardmesh.streams.documents import Document
from wardmesh.streams.schema import MAX_COLUMNS

Digest = Annotated[StrictBytes, Field(max_length=32)]

_VARIABLES = TypeAdapter(Annotated[list[Variable], Field(max_length=MAX_COLUMNS * COMMONEST_VALUES)])


class ForestOffer(Document):
    """A broadcast that describes the sender's forest once a window has closed."""

    window: Count
    growing: StrictBool
    """The sender is waiting to hear which columns its peers lack; another offer will follow."""
    digest: Digest
    """Empty while there is no forest to share."""
    size: Count
    quality: float = Field(ge=0, le=1)
    absent: tuple[StrictStr, ...] = Field(max_length=MAX_COLUMNS)
    links: dict[str, Annotated[float, Field(ge=1)]] = Field(max_length=MAX_MEMBERS)
    """The bytes a second at which the sender's messages have lately reached each peer."""


class Request(Document):
    """Asks for the recipient's forest."""

    digest: Digest


class Delivery(Document):
    digest: Digest
    records: Annotated[Count, Field(ge=1, le=5_000_000)]
    grove: Any

    def body(self) -> State:
        return {"digest": self.digest, "records": self.records, "grove": self.grove.state()}

    @cached_property
    def state(self) -> Fixed:
        return Fixed(self.body())

    @classmethod
    def stored(cls, body: State) -> Self:
        return cls(**body | {"grove": Grove.from_state(body["grove"])})


BODIES: dict[str, type[ForestOffer | Request | Delivery]] = {
    "offer": ForestOffer,
    "request": Request,
    "forest": Delivery,
}


def read(message: Message, classes: int) -> ForestOffer | Request | Delivery:
    body = parsed(message, BODIES, "forests have no such kind of message")
    if isinstance(body, Delivery):
        return body.model_copy(update={"grove": checked_grove(body.grove, classes)})
    return body


def checked_grove(state: object, classes: int) -> Grove:
    if not isinstance(state, dict) or state.keys() != {"variables", *ARRAYS}:
        raise Rejected(f"a forest is its variables and the arrays {', '.join(ARRAYS)}")
    for name, form in ARRAYS.items():
        if not isinstance(state[name], np.ndarray) or (state[name].dtype, state[name].ndim) != form:
            raise Rejected(f"a forest's {name} is not an array of the right type")
    try:
        grove = Grove.from_state(state | {"variables": _VARIABLES.validate_python(state["variables"])})
    except ValidationError:
        raise Rejected("a forest's variables are not a list of columns and values") from None
    splits = int((grove.tests != LEAF).sum())
    _require(1 <= len(grove.sizes) <= MAX_TREES, f"it must have from 1 to {MAX_TREES} trees")
    _require(grove.sizes.min() > 0 and grove.sizes.sum() == len(grove.tests), "its sizes miscount its nodes")
    _require(len(grove.thresholds) == len(grove.missing_right) == splits, "its splits are miscounted")
    _require(grove.leaves.shape == (len(grove.tests) - splits, classes), "its leaves have the wrong shape")
    _require((grove.tests >= LEAF) & (grove.tests < len(grove.variables)), "a split names no variable")
    is_split, children = grove.tests != LEAF, grove.children
    counts = np.add.reduceat(is_split, grove.roots, dtype=np.intp)
    _require(2 * counts + 1 == grove.sizes, "a split's child lies outside its tree")
    _require(children[is_split] > np.flatnonzero(is_split), "a split leads back to itself or above: a cycle")
    level = grove.roots
    for _ in range(MAX_DEPTH):
        lefts = children[level[is_split[level]]]
        level = np.concatenate([lefts, lefts + 1])
    _require(~is_split[level], f"a tree is over {MAX_DEPTH} deep")
    _require(np.isfinite(grove.thresholds), "a threshold is not finite")
    _require((grove.leaves >= 0) & (grove.leaves <= 1), "a leaf holds a share outside 0 to 1")
    _require(np.abs(grove.leaves.sum(axis=1) - 1) < 1e-3, "a leaf's shares do not sum to one")
    return grove.first(len(grove.sizes))


def _require(holds: bool | np.bool_ | NDArray[Any], fault: str) -> None:
    if not np.all(holds):
        raise Rejected(f"malformed forest: {fault}")
