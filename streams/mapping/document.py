"""What mapping.toml may say. It describes one hospital's records, and never leaves that hospital."""

import hashlib
import math
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field, field_validator

from wardmesh.streams.documents import Document, Listed, Name, Spelt
from wardmesh.streams.mapping.events import FhirMapping, Hl7Mapping, Standard, Timing
from wardmesh.streams.mapping.units import Conversion, conversion

MAX_SOURCES = 500
MAX_VALUES = 100_000

_Heading = Annotated[str, Field(min_length=1, max_length=5_000)]
"""REDCap's exports with labels have a whole question over each column."""


class Spelling(Document):
    """The keys that describe a hospital's files. A schema's are defaults, which a mapping overrides."""

    missing: tuple[str, ...] = ()
    header: tuple[Name, ...] | None = None
    label_map: dict[str, str] = Field(default_factory=dict)
    decimal: Literal[".", ","] | None = None
    """Settles whether 1,234 is a little over one."""
    dates: Literal["day-first", "month-first", "spreadsheet", "sas", "stata", "days", "seconds"] | None = None
    """Settles 01/02/2024, and the unit and epoch of a time such as 45323."""
    encoding: str = "cp1252"
    """Of text files that are not Unicode."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding; name one such as cp1250 or cp949") from None
        return name


class ColumnMapping(Document):
    """How one column is read. The steps apply in this order."""

    sources: Annotated[tuple[_Heading, ...], Listed] = Field((), alias="from", max_length=MAX_SOURCES)
    """The cells of several are joined."""
    part: int | None = Field(None, ge=1, le=100)
    separator: str = Field("/", min_length=1, max_length=10)
    missing: Annotated[tuple[str, ...], Listed] = Field((), max_length=MAX_VALUES)
    """Besides the spellings that hold for every column."""
    values: dict[str, Spelt] = Field(default_factory=dict, max_length=MAX_VALUES)
    factor: float | None = Field(None, ge=1e-20, le=1e20)
    unit: Name | None = None
    icd: Literal[9, 10] | None = None
    """Settles the few codes that both revisions have."""

    def conversion_to(self, unit: str | None) -> Conversion:
        """Raises ValueError if there is none."""
        factor = self.factor or 1.0
        known = conversion(self.unit, unit) if self.unit and unit else None
        if known is None:
            if self.unit and self.factor is None:
                theirs = f"to {unit}" if unit else "since the schema gives this column no unit"
                raise ValueError(
                    f"{self.unit} cannot be converted {theirs}; check its spelling, or give the `factor` "
                    "that turns your numbers into the schema's"
                )
            return Conversion(factor)
        if known.factor != 1 and math.isclose(factor, known.factor, rel_tol=0.02) and self.factor:
            raise ValueError(f"`unit` and `factor` would each convert it to {unit}; keep only `unit`")
        return Conversion(factor * known.factor, known.offset)


_Renamed = BeforeValidator(lambda given: {"from": given} if isinstance(given, str | list) else given)


class HospitalMapping(Spelling):
    columns: dict[Name, Annotated[ColumnMapping, _Renamed]] = Field(default_factory=dict)
    """By the schema's names, which include its id, patient, times and label."""
    visits: Timing = Timing()
    hl7: Hl7Mapping | None = None
    fhir: FhirMapping | None = None

    @property
    def standards(self) -> list[Standard]:
        """Those of the health record that it has a table for."""
        return [each for each in get_args(Standard) if getattr(self, each)]

    @property
    def digest(self) -> str | None:
        """For the audit log. None if it says nothing."""
        said = self.model_dump_json(exclude_unset=True)
        return None if said == "{}" else hashlib.sha256(said.encode()).hexdigest()[:12]
