"""The files of Stata, SPSS and SAS, which keep their labels, display formats and kinds of missing value."""

from pathlib import Path
from string import ascii_lowercase
from typing import IO, Any

import numpy as np
import pyreadstat

from wardmesh.streams.erasure.search import Search, Writer
from wardmesh.streams.errors import InputError
from wardmesh.streams.formats import format_of
from wardmesh.streams.formats.statistical import DataSet
from wardmesh.streams.parsing import columns

MAX_CELLS = 50_000_000
"""The library writes a file from memory."""


def search_file(path: Path, search: Search) -> Writer:
    kind = format_of(path)
    data = DataSet(path, kind, search.schema.encoding)
    table, theirs, rows = data.table(), set[int](), 0
    whole = search.layout(tuple(table.names))
    places = sorted({*whole.patient, *whole.id, *whole.others})
    layout = search.layout(tuple(table.names[place] for place in places))
    for block in table.blocks(places) if places else ():
        cells = (columns.pick(block.cells[place], np.ones(len(block.rows), bool)) for place in places)
        numbered = enumerate(zip(*cells, strict=True), rows)
        theirs.update(place for place, row in numbered if search.holds(place + 1, layout, row))
        rows += len(block.rows)

    def write(out: IO[bytes]) -> None:
        if kind == "SAS" or rows * len(table.names) > MAX_CELLS:
            what = (
                "only SAS can write a sas7bdat file" if kind == "SAS" else f"it has over {MAX_CELLS:,} cells"
            )
            raise InputError(f"{what}; the patient's first row is {min(theirs) + 1:,}")
        kept = _write_without(data, theirs, out.name)  # The library writes only to a path.
        if _content(DataSet(Path(out.name), kind, "utf-8"))[0] != kept:
            raise InputError("the other rows cannot be written again exactly as they are")

    return write


def _content(data: DataSet) -> tuple[dict[str, list[Any]], Any]:
    content, about = data.read(**{} if data.kind == "SAS transport" else {"user_missing": True})
    return {data.decoded(name): list(map(data.decoded, cells)) for name, cells in content.items()}, about


def _dtype(stored_as: str, cells: list[Any]) -> str:
    if stored_as == "string" or str in map(type, cells):
        return "object"
    return "Int32" if stored_as.startswith("int") else "float64"


def _write_without(data: DataSet, theirs: set[int], target: str) -> dict[str, list[Any]]:
    import pandas as pd

    (content, about), text = _content(data), data.decoded
    kept = {name: [c for n, c in enumerate(cells) if n not in theirs] for name, cells in content.items()}
    stored_as = {text(name): kind for name, kind in about.readstat_variable_types.items()}
    frame = pd.DataFrame(
        {name: pd.Series(cells, dtype=_dtype(stored_as[name], cells)) for name, cells in kept.items()}
    )
    options = {
        "file_label": text(about.file_label or ""),
        "column_labels": list(map(text, about.column_labels)),
        "variable_format": {text(name): one for name, one in about.original_variable_types.items() if one},
    }
    # A label that only the erased rows had may be the patient's number or name.
    labels = {}
    for name, given in about.variable_value_labels.items():
        gone = set(content[text(name)]) - set(kept[text(name)])
        labels[text(name)] = {code: text(label) for code, label in given.items() if code not in gone}
    if data.kind == "Stata":
        # Among numbers, a letter is one of the missing values .a to .z.
        letters = {
            name: {*cells, *labels.get(name, ())} & set(ascii_lowercase) for name, cells in kept.items()
        }
        tagged = {
            name: sorted(tags) for name, tags in letters.items() if tags and stored_as[name] != "string"
        }
        options |= {"variable_value_labels": labels, "missing_user_values": tagged}
        pyreadstat.write_dta(frame, target, version=14, **options)
    elif data.kind == "SPSS":
        options |= {"variable_value_labels": labels, "missing_ranges": about.missing_ranges}
        options |= {"variable_measure": about.variable_measure, "note": about.notes or None}
        pyreadstat.write_sav(frame, target, row_compress=True, **options)
    else:
        pyreadstat.write_xport(frame, target, table_name=about.table_name, **options)
    return kept
