"""Each file format, read as a `RawTable`, and told from the others by how the file starts."""

import gzip
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Literal

from wardmesh.streams.errors import InputError

GZIP, PARQUET, ZIP = b"\x1f\x8b", b"PAR1", b"PK\x03\x04"
UTF_16 = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}

Format = Literal["text", "Parquet", "xlsx", "Stata", "SPSS", "SAS", "SAS transport"]

_READ: dict[Format, bytes] = {
    "Parquet": PARQUET,
    "xlsx": ZIP,
    "Stata": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",
    "SPSS": rb"\$FL[23]",
    "SAS": rb"\0{12}\xc2\xea\x81\x60",
    "SAS transport": rb"HEADER RECORD\*{7}LIB",
}
_NOT_READ = {
    "an old or password-protected workbook": rb"\xd0\xcf\x11\xe0",
    "an OpenDocument file": rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis",
    "packed with zstd": rb"\x28\xb5\x2f\xfd",
    "packed with xz": rb"\xfd7zX",
    "packed with bzip2": rb"BZh\d1AY",
    "a 7-Zip archive": rb"7z\xbc\xaf",
    "a RAR archive": rb"Rar!\x1a",
    "a tar archive": rb".{257}ustar(\0|  \0)",
    "a PDF": rb"%PDF",
    "a SAS catalog of formats": rb"\0{12}\xc2\xea\x81\x63",
    "a SAS CPORT file": rb"\*\*COMPRESSED\*\*|LIB CONTROL ",
    "an SPSS portable file": rb".{40}ASCII SPSS PORT FILE",
    "a password-protected SPSS file": rb"\x1c\0{7}ENCRYPTED",
    "an R data file": rb"RD[ABX][23]\n|X\n\0\0\0",
    "an Arrow or Feather file": rb"ARROW1\0|FEA1\0",
    "an Avro file": rb"Obj\x01",
    "an HDF5 file": rb"\x89HDF",
    "a MATLAB file": rb"MATLAB \d\.\d MAT",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an SQLite database": rb"SQLite format 3\0",
    "an Access database": rb"\0\x01\0\0Standard (Jet|ACE)",
    "XML or a web page": rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table)\b",
}
_START_BYTES = 512


def format_of(path: Path) -> Format:
    """The content decides, since names mislead. A format that is known but not read is refused by name."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if packed := start.startswith(GZIP):
        with suppress(OSError, EOFError, zlib.error), gzip.open(path) as stream:  # The reader reports damage.
            start = stream.read(_START_BYTES)
    for kind, magic in _NOT_READ.items():
        if re.match(magic, start, re.DOTALL):
            raise InputError(
                f"{path}: it is {kind}, a format that wardmesh does not read; save it as CSV, Parquet, "
                "JSON Lines or xlsx"
            )
    found = next((name for name, magic in _READ.items() if re.match(magic, start)), None)
    if found and packed:
        raise InputError(f"{path}: it is a gzipped {found} file; unpack it")
    return found or "text"
