"""Steps in a row, and what they have fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, TypeAdapter

from wardmesh.models.classifier import State
from wardmesh.models.preprocessing.selection import DropConstant, DropCorrelated, DropSparse, Select
from wardmesh.models.preprocessing.steps import Impute, OneHot, Scale, Step, Winsorise
from wardmesh.streams.records import Records, Values, translate
from wardmesh.streams.schema import Schema

AnyStep = Annotated[
    Impute | Winsorise | Scale | OneHot | DropSparse | DropConstant | DropCorrelated | Select,
    Field(discriminator="step"),
    BeforeValidator(lambda given: {"step": given} if isinstance(given, str) else given),
]
Steps = Annotated[tuple[AnyStep, ...], Field(max_length=20)]
"""As a setting: each is a step's name, or a table with that name under `step`."""

_STEPS: TypeAdapter[Steps] = TypeAdapter(Steps)


def schemas_along(schema: Schema, steps: Sequence[Step]) -> list[Schema]:
    """What goes into each step, and last what comes out."""
    return list(accumulate(steps, lambda before, step: step.describe(before), initial=schema))


@dataclass(frozen=True, eq=False)
class Pipeline:
    schema: Schema
    steps: Sequence[Step]
    fitted: Sequence[Values]
    rows: int
    """How many records it was fitted on."""

    @classmethod
    def fit(cls, schema: Schema, steps: Sequence[Step], records: Records) -> Self:
        fitted: list[Values] = []
        for step, incoming in zip(steps, schemas_along(schema, steps), strict=False):
            fitted.append(step.fit(incoming, records))
            records = Records(step.apply(incoming, fitted[-1], records.values), records.labels)
        return cls(schema, steps, fitted, len(records))

    @cached_property
    def schemas(self) -> list[Schema]:
        return schemas_along(self.schema, self.steps)

    def apply(self, values: Values) -> Values:
        for step, incoming, fitted in zip(self.steps, self.schemas, self.fitted, strict=False):
            values = step.apply(incoming, fitted, values)
        return values

    def under(self, schema: Schema) -> Self:
        """For a later revision. It knows nothing of a new column, so it counts as not yet fitted."""
        if schema.revision == self.schema.revision:
            return self
        moves = zip(self.fitted, self.schemas, schemas_along(schema, self.steps), strict=False)
        return type(self)(schema, self.steps, [translate(*move) for move in moves], 0)

    def state(self) -> State:
        steps = [step.model_dump() for step in self.steps]
        return {"steps": steps, "fitted": list(self.fitted), "rows": self.rows}

    @classmethod
    def from_state(cls, schema: Schema, state: State) -> Self:
        return cls(schema, _STEPS.validate_python(state["steps"]), state["fitted"], state["rows"])
