"""The choices on which the benchmark of Xie et al. (2022, Sci Data 9:658) and our corrections differ."""

from dataclasses import dataclass

from wardmesh.streams.errors import InputError


@dataclass(frozen=True)
class Definitions:
    """Which rules build the features and labels. docs/mimic.md lists the differences."""

    corrected: bool = True
    coding_delay: float = 0.0
    """Seconds from a discharge until its billing codes can be seen at triage."""

    @classmethod
    def named(cls, name: str, coding_delay: float = 0.0) -> "Definitions":
        if name not in ("corrected", "xie2022"):
            raise InputError(f"there are no definitions named {name!r}; choose corrected or xie2022")
        return cls(name == "corrected", coding_delay)

    @property
    def version(self) -> str:
        """Part of each schema's name, so that members who label differently cannot learn together."""
        return "corrected-v1" if self.corrected else "xie2022"
