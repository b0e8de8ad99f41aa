"""What preparation read, left out and could not link, for the person who ran it."""

from dataclasses import dataclass, field
from typing import Literal, SupportsInt, get_args

Heading = Literal["Read", "Not linked", "Left out", "Kept", "Cleaned", "Outcomes"]


@dataclass(frozen=True)
class Line:
    heading: Heading
    count: int
    what: str


@dataclass
class Account:
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, heading: Heading, count: SupportsInt, what: str, *, always: bool = False) -> int:
        if always or int(count):
            self.lines.append(Line(heading, int(count), what))
        return int(count)

    def __str__(self) -> str:
        text = []
        for heading in get_args(Heading):
            lines = [f"{line.count:>11,}  {line.what}" for line in self.lines if line.heading == heading]
            text += [heading, *lines] if lines else []
        return "\n".join([*text, *self.notes])
