"""The newest records, which a strategy without the guarantee may keep to train on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from wardmesh.models.classifier import State
from wardmesh.models.strategy import Fixed
from wardmesh.streams.records import Records, translate
from wardmesh.streams.schema import Schema


@dataclass(frozen=True, eq=False)
class Kept:
    records: Records
    """Values and labels only."""

    def after(self, chunk: Records, most: int) -> Self:
        return type(self)(Records.concat([self.records, Records(chunk.values, chunk.labels)])[-most:])

    @cached_property
    def state(self) -> Fixed:
        return Fixed(values=self.records.values, labels=self.records.labels)

    @classmethod
    def from_state(cls, state: State, before: Schema, schema: Schema) -> Self:
        return cls(Records(translate(state["values"], before, schema), state["labels"]))
