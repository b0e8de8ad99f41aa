"""The data files of Stata, SPSS and SAS, through ReadStat.

Every kind of missing value that the file declares is missing: Stata's and SAS's .a to .z, and SPSS's
user-defined codes. A number that is shown as a date is a time. A code with a value label is a `Labelled`.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyreadstat
from numpy.typing import NDArray

from wardmesh.streams.errors import InputError
from wardmesh.streams.formats import Format
from wardmesh.streams.formats.text import require_plausible_size
from wardmesh.streams.parsing import columns
from wardmesh.streams.parsing.cells import Labelled, ValueLabels, as_written
from wardmesh.streams.parsing.tables import Block, RawTable
from wardmesh.streams.parsing.times import DAYS_BEFORE_1970

_READERS: dict[Format, Any] = {
    "Stata": pyreadstat.read_dta,
    "SPSS": pyreadstat.read_sav,
    "SAS": pyreadstat.read_sas7bdat,
    "SAS transport": pyreadstat.read_xport,
}
_CHUNK_BYTES = 64 << 20
"""A compressed file is unpacked from its start for each chunk, so chunks are large."""
_CELL_BYTES = 32
"""Of a number as a Python object."""
_TRANSPORT_CARD = 80
"""A transport file is made of cards of so many bytes, and does not say how many rows it has."""
_DAY_S = 86_400


class _Clock(NamedTuple):
    formats: str
    """The display formats that show such a count as a date."""
    unit_s: float
    days_before_1970: int


_SAS_CLOCKS = (
    _Clock(
        r"DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]+|NLDATM|(IS|[BE])8601(D[NTXZ]|LX)", 1, DAYS_BEFORE_1970["sas"]
    ),
    _Clock(
        r"DATE|DDMMYY|MMDDYY|YYMM|MMYY|YYMON|MONYY|YYQ|JULIAN|(WEEK|WORD)DAT|NLDATE|EURDFD[DE]|(IS|[BE])8601DA",
        _DAY_S,
        DAYS_BEFORE_1970["sas"],
    ),
)
_CLOCKS: dict[Format, Sequence[_Clock]] = {
    "Stata": (
        _Clock(r"%-?t?d", _DAY_S, DAYS_BEFORE_1970["stata"]),
        _Clock(r"%-?t[cC](?![Hh])", 0.001, DAYS_BEFORE_1970["stata"]),
    ),
    "SPSS": (_Clock(r"[AEJS]?DATE|YMDHMS|MOYR|QYR|WKYR", 1, DAYS_BEFORE_1970["spss"]),),
    "SAS": _SAS_CLOCKS,
    "SAS transport": _SAS_CLOCKS,
}


class DataSet:
    """One such file."""

    def __init__(self, path: Path, kind: Format, legacy_encoding: str) -> None:
        self.path, self.kind, self._legacy_encoding = path, kind, legacy_encoding
        with path.open("rb") as file:
            unicode = re.match(rb"<stata_dta><header><release>(?!117)", file.read(32))
        self._names_no_encoding = kind == "SAS transport" or (kind == "Stata" and not unicode)
        if kind == "SAS transport" and path.stat().st_size % _TRANSPORT_CARD:
            raise self._damaged()
        self.about = self.read(metadataonly=True)[1]

    def read(self, **options: Any) -> tuple[dict[str, list[Any]], Any]:
        """Some columns as they are stored, and the library's description of them."""
        if self._names_no_encoding:
            options["encoding"] = "ISO-8859-1"  # It keeps every byte, for `decoded`.
        with self._explained():
            found = _READERS[self.kind](
                self.path.absolute(), output_format="dict", disable_datetime_conversion=True, **options
            )
        return found  # type: ignore[no-any-return]

    def decoded(self, cell: Any) -> Any:
        """Where the file names no encoding, each text is UTF-8 if it can be, and else in the legacy one."""
        if not (self._names_no_encoding and isinstance(cell, str)) or cell.isascii():
            return cell
        try:
            return cell.encode("latin-1").decode()
        except UnicodeDecodeError:
            return cell.encode("latin-1").decode(self._legacy_encoding)

    def table(self) -> RawTable:
        names = [self.decoded(name or "") for name in self.about.column_names]
        return RawTable(str(self.path), names, self._blocks, localized=True)

    def _blocks(self, places: Sequence[int]) -> Iterator[Block]:
        about, done = self.about, 0
        names = [about.column_names[place] for place in places] or about.column_names[:1]
        row_bytes = sum(_CELL_BYTES + about.variable_storage_width[name] for name in names)
        step, total = _CHUNK_BYTES // max(row_bytes, 1) or 1, about.number_rows
        labels = {name: self._value_labels(name) for name in names}
        while total is None or done < total:
            chunk = self.read(usecols=names, row_offset=done, row_limit=step)[0]
            count = max(map(len, chunk.values()), default=0)
            if chunk.keys() != set(names) or (total is not None and count < min(step, total - done)):
                raise self._damaged()
            require_plausible_size(self.path, (done + count) * len(names), self.path.stat().st_size)
            cells = {
                place: self._cells(name, chunk[name], labels[name])
                for place, name in zip(places, names, strict=False)
            }
            if count:
                yield Block(cells, np.arange(count) + done + 1, progress=(done + count) / (total or np.inf))
            if count < step:
                return
            done += count

    def _value_labels(self, name: str) -> ValueLabels:
        given = self.about.variable_value_labels.get(name, {})
        return ValueLabels({as_written(self.decoded(code)): self.decoded(given[code]) for code in given})

    def _cells(self, name: str, cells: list[Any], labels: ValueLabels) -> columns.Cells:
        stored_as = self.about.readstat_variable_types[name]
        if stored_as == "string":
            cells = list(map(self.decoded, cells)) if self._names_no_encoding else cells
        else:
            shown_as = self.about.original_variable_types.get(name) or ""
            for clock in _CLOCKS[self.kind]:
                if re.match(clock.formats, shown_as if self.kind == "Stata" else shown_as.upper()):
                    return _times(cells, clock)
        if labels.by_code:
            labelled = {cell: Labelled(as_written(cell), labels) for cell in set(cells) - {None}}
            return list(map(labelled.get, cells))
        if stored_as == "string":
            return cells
        # As a double, a float's 1.1 would be 1.10000002.
        numbers = np.fromiter(cells, np.float32 if stored_as == "float" else np.float64, len(cells))
        return _arrow(numbers, ~np.isnan(numbers), pa.from_numpy_dtype(numbers.dtype))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # of columns that share a name
                yield
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError, LookupError):
            raise self._damaged() from None

    def _damaged(self) -> InputError:
        return InputError(
            f"{self.path}: this {self.kind} file is damaged or cut short, or its text is not in the encoding "
            "that it names; copy it again, or export it as CSV"
        )


def _times(counts: list[Any], clock: _Clock) -> Any:
    seconds = np.array(counts, np.float64).clip(-1e15, 1e15) * clock.unit_s - clock.days_before_1970 * _DAY_S
    known = np.abs(seconds) < 3e10  # Within a thousand years. Beyond, it is a code for "never".
    micros = np.rint(np.where(known, seconds, 0) * 1000).astype(np.int64) * 1000
    return _arrow(micros, known, pa.timestamp("us"))


def _arrow(values: NDArray[Any], known: NDArray[np.bool_], kind: Any) -> Any:
    return pa.Array.from_buffers(
        kind, len(values), [columns.to_mask(known).buffers()[1], pa.py_buffer(values)]
    )
