"""What a user asks of a run, checked before any data is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pandas import DataFrame

from wardmesh.models.privacy.ledger import DEFAULT_EPSILON
from wardmesh.models.registry import DEFAULT_STRATEGY
from wardmesh.node.setup.settings import DAY
from wardmesh.streams.documents import spell_duration
from wardmesh.streams.errors import InputError
from wardmesh.streams.schema import Schema

MAX_HOSPITALS = 500
MAX_BATCHES = 10_000
MAX_ROWS = 50_000_000
WEEK = 7 * DAY
DEFAULT_SPAN_WEEKS, MAX_SPAN_WEEKS = 104, 1040

Rows = Path | DataFrame


@dataclass(frozen=True)
class RunOptions:
    """The run options of the command line. With no data named, a run takes the built-in cohort."""

    schema: Path | Schema | None = None
    sites: Mapping[str, Rows] = field(default_factory=dict)
    test: Rows | None = None
    data: Rows | None = None
    mimic: tuple[Path, ...] = ()
    outcome: str | None = None
    hospitals: int | None = None
    split: str | None = None
    order: tuple[str, ...] = ()
    rows: int | None = None
    strategy: str = DEFAULT_STRATEGY
    settings: Mapping[str, Any] = field(default_factory=dict)
    batches: int = 20
    windows: int | None = None
    epsilon: float = DEFAULT_EPSILON
    no_privacy: bool = False
    seed: int = 0
    data_seed: int | None = None
    """Fixes the records and the test patients apart from `seed`, so that seeds can share their test rows."""
    span: float | None = None
    """In seconds. Each site's rows arrive evenly over it, and private windows close by a node's own rule."""
    backfill: bool = False
    """Each site's rows are history, which is released as one window with a node's budget."""
    mappings: Mapping[str, Path | str] = field(default_factory=dict)
    """The mapping of each site that has one. The names "data" and "test" stand for those files."""
    joint_noise: bool = False
    """Members add up their sums under masks, and each adds a share of the noise."""
    colluders: int | None = None
    """Under joint noise, how many members may collude or deviate. By default a third, rounded down."""

    def __post_init__(self) -> None:
        self._check_sources()
        self._check_calendar()
        if self.colluders is not None and not self.joint_noise:
            raise InputError("--colluders belongs to joint noise; add --joint-noise")
        if self.joint_noise and self.no_privacy:
            raise InputError("--joint-noise shares out the noise and --no-privacy drops it; give only one")
        for option, value, low, high in (
            ("--hospitals", self.hospitals, 1, MAX_HOSPITALS),
            ("--rows", self.rows, 10, MAX_ROWS),
            ("--batches", self.batches, 1, MAX_BATCHES),
            ("--windows", self.windows, 1, self.batches),
            ("--epsilon", self.epsilon, 0.01, 1000),
            ("--colluders", self.colluders, 0, MAX_HOSPITALS),
            ("--seed", self.seed, 0, 2**32 - 1),
        ):
            if value is not None and not low <= value <= high:
                raise InputError(f"{option} {value}: give a number from {low} to {high}")
        kind, _, column = (self.split or "paper").partition(":")
        if kind not in (("by", "bands", "apart") if column else ("paper", "even")):
            raise InputError(
                f"--split {self.split}: write paper, even, by:COLUMN, bands:COLUMN or apart:COLUMN"
            )

    def _check_sources(self) -> None:
        has_files = bool(self.sites) or self.data is not None
        if bool(self.sites) + (self.data is not None) + bool(self.mimic) > 1:
            raise InputError("give only one of --site, --data and --mimic")
        if has_files and self.schema is None:
            raise InputError("your own data needs --schema; `wardmesh schema draft FILE` writes a first one")
        if self.schema is not None and not has_files:
            raise InputError("--schema needs data: add --data FILE, or --site FILE for each hospital")
        if self.sites and not self.split and self.hospitals not in (None, len(self.sites)):
            raise InputError(
                f"--hospitals {self.hospitals} with {len(self.sites)} --site files; leave it out"
            )
        if len(self.mimic) > 2:
            raise InputError("--mimic takes one or two folders: MIMIC-IV-ED, and MIMIC-IV")

    def _check_calendar(self) -> None:
        given = {"--span": self.span is not None, "--backfill": self.backfill}
        named = [option for option, used in (given | {"--windows": self.windows is not None}).items() if used]
        if len(named) > 1:
            raise InputError(f"{' and '.join(named)} each decide when windows close; give only one")
        if self.span is None:
            return
        if not isinstance(self.span, int | float):
            raise InputError(f"span {self.span!r}: give a number of seconds, such as 104 * 7 * 86400")
        if not WEEK <= self.span <= MAX_SPAN_WEEKS * WEEK:
            raise InputError(
                f"--span {spell_duration(self.span)}: give a time from 1w to {MAX_SPAN_WEEKS}w, such as 104w"
            )

    def absolute(self) -> Self:
        """The same run for a process with another working folder."""

        def absolute_path(value: Any) -> Any:
            return value.absolute() if isinstance(value, Path) else value

        sites = {name: absolute_path(rows) for name, rows in self.sites.items()}
        files = {name: absolute_path(getattr(self, name)) for name in ("schema", "test", "data")}
        mappings = {name: Path(path).absolute() for name, path in self.mappings.items()}
        return replace(self, sites=sites, mappings=mappings, **files)

    @property
    def calendar_span(self) -> float | None:
        """A run follows a node's calendar unless it is told how its windows close."""
        return None if self.windows or self.backfill else self.span or DEFAULT_SPAN_WEEKS * WEEK

    @property
    def seed_of_data(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def split_column(self) -> str | None:
        return (self.split or "").partition(":")[2] or None
