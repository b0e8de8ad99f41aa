"""What either standard has said, reduced to what the mapping reads.

An event is one version of an *item*: a visit, a result or a patient. It has no name, address, raw code or
free text. Times are seconds since 1970 on the sender's clock.
"""

from enum import IntEnum

from msgspec import Struct

from wardmesh.streams.mapping.events import Standard

Key = str | int
"""Text as it was read, or a keyed hash once a node has stored it."""
Cell = float | bool | str | list[str] | None
"""In the schema's terms. A `codes` or `text` column has the names of the flags that are set."""
Cells = dict[str, Cell]


class Step(IntEnum):
    """What a version does to those before it. Of two results with one stamp, the higher is the later."""

    UPDATE = 0
    """Changes what it states, and leaves the rest."""
    OPEN = 1
    TRANSFER = 2
    END = 3
    CORRECT = 4
    """Replaces an earlier result, which it may date otherwise."""
    REPLACE = 5
    """Is the whole item, as each version of a FHIR resource is."""
    CANCEL_OPEN = 6
    CANCEL_TRANSFER = 7
    CANCEL_END = 8
    WITHDRAW = 9
    """The item should never have been there."""


class Event(Struct, tag=True, array_like=True, gc=False):
    item: Key
    person: Key | None = None
    visit: Key | None = None
    stamp: float | None = None
    """When this version was written. If one has none, an item's versions count in order of coming."""
    step: Step = Step.REPLACE


class Deletion(Event):
    """Its step is `WITHDRAW`, and it may not know what kind of item it ends."""


class Visit(Event):
    known: float = 0.0
    standard: Standard = "fhir"
    id: Key = ""
    """As the row has it."""
    named: bool = True
    """False if `person` is only a reference, and the Patient that has the number must come too."""
    classes: tuple[str, ...] = ()
    """The present one first."""
    selected: bool = False
    arrived: float | None = None
    ended: float | None = None
    born: float | None = None
    cells: Cells = {}
    """Of fields, and whether each condition on a field holds."""
    scope: str = ""
    """The authority of the patient's number. Two numbers that are alike under two are two people's."""
    absorbs: Key | None = None
    """A visit that turned out to be this one."""
    serial: str = ""
    """Tells a second discharge from a repeat of the first, within one tick of the sender's clock."""


class Result(Event):
    """An observation, or some diagnoses."""

    time: float | None = None
    known: float | None = None
    """None for a diagnosis with no date, which is taken to be known once its visit is over."""
    cells: Cells = {}
    assumed: bool = False
    """Nothing said when it was recorded, so `known` is `time`."""
    parents: tuple[Key, ...] = ()
    """The items that it is part of."""
    panels: tuple[str, ...] = ()
    """Those codes of what it is part of that the mapping names."""
    order: Key | None = None
    scope: str = ""
    diagnosis: bool = False
    row: Key | None = None
    """The settled visit whose row has its value."""


class Panel(Event):
    """Something that results are part of, such as a triage."""

    codes: tuple[str, ...] = ()


class Patient(Event):
    name: Key | None = None
    """The number by which files know them, if `person` is a reference."""
    born: float | None = None
    died: float | None = None
    cells: Cells = {}


class Merge(Event):
    """`person` has turned out to be `survivor`."""

    survivor: Key = ""


AnyEvent = Deletion | Visit | Result | Panel | Patient | Merge


class Unreadable(ValueError):
    """A message or a resource that cannot be used. The text quotes none of it."""
