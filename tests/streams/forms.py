"""One small table, saved in the ways that people save it."""

import gzip
import io
import re
from tempfile import NamedTemporaryFile

import openpyxl
import pandas as pd
import pyreadstat

from tests.streams.visits import CLEAN, HEADER, ROWS


def frame():
    return pd.read_csv(io.StringIO(CLEAN), keep_default_na=False, na_values=[""], parse_dates=["intime"])


def saved(method, table=None, **options):
    out = io.BytesIO()
    getattr(frame() if table is None else table, method)(out, **options)
    return out.getvalue()


def packaged(extension, table=None, **options):
    """As a statistics package's own file."""
    with NamedTemporaryFile() as file:
        getattr(pyreadstat, f"write_{extension}")(frame() if table is None else table, file.name, **options)
        return file.read()


def workbook(*sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


CELLS = [line.split(",") for line in CLEAN.splitlines()]
FORMS = {
    "tabs": lambda: CLEAN.replace(",", "\t"),
    "bars": lambda: CLEAN.replace(",", "|"),
    "decimal commas": lambda: CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": lambda: CLEAN.replace(",", ";").replace(".", ",").replace("3250", "3.250"),
    "thousands commas": lambda: CLEAN.replace("3250", '"3,250"'),
    "thousands spaces": lambda: CLEAN.replace("3250", "3\u202f250"),
    "units": lambda: CLEAN.replace("36.6", "36.6 degC"),
    "windows line ends": lambda: CLEAN.replace("\n", "\r\n"),
    "old mac line ends": lambda: CLEAN.replace("\n", "\r"),
    "no last line end": lambda: CLEAN.rstrip(),
    "byte order mark": lambda: CLEAN.encode("utf-8-sig"),
    "utf-16": lambda: CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": lambda: CLEAN.encode("cp1252"),
    "separate accents": lambda: CLEAN.replace("ü", "u\u0308"),
    "upper case": lambda: CLEAN.upper(),
    "spaces": lambda: CLEAN.replace(",", " , ").replace("_", " "),
    "titles": lambda: f"sep=,\nVisits by temp, 2024\n\n{CLEAN}",
    "empty rows": lambda: "\n,,,,,,,,\n\n  \n".join(CLEAN.splitlines()) + "\n\n\n",
    "row of units": lambda: "\n".join([HEADER, ",,,degC,g,,,,", *ROWS]),
    "all quoted": lambda: saved("to_csv", index=False, quoting=1),
    "index column": lambda: saved("to_csv"),
    "other order": lambda: saved("to_csv", frame().iloc[:, ::-1], index=False),
    "separator after rows": lambda: HEADER + "\n" + ",\n".join(ROWS) + ",\n",
    "separator after header": lambda: "\n".join([HEADER + ",", *ROWS]),
    "whole numbers with a point": lambda: saved(
        "to_csv", frame().astype({"stay_id": float, "acuity": float, "admitted": float})
    ),
    "notes over lines": lambda: saved("to_csv", frame().assign(note='fell,\n2" cut')),
    "day first": lambda: saved("to_csv", date_format="%d/%m/%Y %H:%M"),
    "month first": lambda: saved("to_csv", date_format="%m/%d/%y %I:%M %p"),
    "month names": lambda: saved("to_csv", date_format="%d-%b-%Y %H:%M"),
    "hl7 times": lambda: saved("to_csv", date_format="%Y%m%d%H%M%S"),
    "time zone": lambda: CLEAN.replace("02 08:15:00", "02T09:45:00+01:30"),
    "spreadsheet days": lambda: saved(
        "to_csv", frame().assign(intime=[45293.34375, 45316.961805556, 45355.5])
    ),
    "gzip": lambda: gzip.compress(CLEAN.encode()),
    "parquet": lambda: saved("to_parquet"),
    "typed parquet": lambda: saved(
        "to_parquet",
        frame().astype({"temp": "float32", "town": "category", "admitted": bool, "stay_id": float}),
    ),
    "json lines": lambda: saved("to_json", orient="records", lines=True, date_format="iso"),
    "json list": lambda: saved("to_json", orient="records", date_format="iso", indent=2),
    "gzipped json lines": lambda: gzip.compress(
        saved("to_json", orient="records", lines=True, date_format="iso")
    ),
    "sqlcmd": lambda: "\n".join([HEADER, re.sub("[^,]", "-", HEADER), *ROWS, "", "(3 rows affected)", ""]),
    "psql": lambda: "\n".join([HEADER, "----+----", *ROWS, "(3 rows)", ""]).replace(",", " | "),
    "oracle times": lambda: saved("to_csv", date_format="%d-%b-%y %I.%M.%S.000000000 %p"),
    "db2 times": lambda: saved("to_csv", date_format="%Y-%m-%d-%H.%M.%S.000000"),
    "sql server times": lambda: saved("to_csv", date_format="%b %d %Y %I:%M:%S:000%p"),
    "sas times": lambda: saved("to_csv", date_format="%d%b%y:%H:%M:%S"),
    "stata times": lambda: saved("to_csv", date_format="%d%b%Y %H:%M:%S", na_rep=".b"),
    "spss seconds": lambda: saved(
        "to_csv", frame().assign(intime=[13923562500, 13925603100, 13928932800]), na_rep="#NULL!"
    ),
    "sas zeros": lambda: CLEAN.replace(",0,0", ",5.397605346934028e-79,5.397605e-79"),
    "redcap": lambda: (
        CLEAN.replace("h,1,", "h,Checked,").replace("k,0,", "k,Unchecked,").replace(",,", ",NASK,")
    ),
    "stata": lambda: packaged("dta"),
    "old stata": lambda: saved("to_stata", write_index=False),
    "stata with value labels": lambda: saved(
        "to_stata", frame().astype({"town": "category", "subject_id": "category"}), version=118
    ),
    "spss": lambda: packaged("sav"),
    "compressed spss": lambda: packaged("sav", compress=True),
    "sas transport": lambda: packaged("xport"),
    "xlsx": lambda: saved("to_excel", index=False, startrow=2, startcol=1),
    "xlsx with a cover sheet": lambda: workbook([["Export of", "temp"]], CELLS),
}

DECLARED = {
    "thousands points": {"decimal": ","},
    "thousands commas": {"decimal": "."},
    "day first": {"dates": "day-first"},
    "month first": {"dates": "month-first"},
    "spreadsheet days": {"dates": "spreadsheet"},
}
"""The forms with a cell that reads two ways, and the schema's key that settles it."""


def saved_as(form):
    content = FORMS[form]()
    return content if isinstance(content, bytes) else content.encode()
