"""The process that runs a query for `sql.fetch`. It alone loads SQLAlchemy and the database's driver.

It reads a request from standard input, writes the rows to the file that it was given, and prints an answer.
"""

import gc
import json
import math
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgpack
import sqlalchemy as sa

BLOCK_ROWS = 4096
_LOCAL = ("localhost", "127.0.0.1", "::1")
_READ_ONLY = {
    "postgresql": ("SET TRANSACTION READ ONLY", "SET LOCAL cursor_tuple_fraction = 1"),
    "sqlite": ("PRAGMA query_only = ON",),
    **dict.fromkeys(("mysql", "mariadb", "oracle"), ("SET TRANSACTION READ ONLY",)),
}


class _Failed(Exception):
    """A message that is safe to log, and perhaps the database's own words."""


@dataclass(frozen=True)
class Request:
    url: str
    password: str | None
    folder: str
    query: str
    watermark: str | None
    overlap: float
    since: list[Any] | None
    timeout: float
    rows: bool
    descriptor: int


class Watermark:
    """The highest value of a column. Times count by the day, which is the same in every spelling of one."""

    def __init__(self, name: str, names: list[str]) -> None:
        places = [at for at, each in enumerate(names) if each.lower() == name.lower()]
        if len(places) != 1:
            raise _Failed(f"sql.watermark: the query must have one column {name!r}; check its spelling")
        self.place, self._name = places[0], names[places[0]]
        self._kinds: set[str] = set()
        self._highest: Any = None

    def see(self, cells: Sequence[Any]) -> None:
        values = [cell for cell in set(cells) if cell not in (None, "")]
        self._kinds.update(map(_kind, set(map(type, values))))
        try:
            if len(self._kinds) > 1:
                raise ValueError
            if "number" in self._kinds:
                usable = list(filter(math.isfinite, values))
            else:  # A mistyped year must not carry the watermark past the rows that are yet to come.
                today = datetime.now(UTC).date()
                usable = [day for day in {date.fromisoformat(str(v)[:10]) for v in values} if day <= today]
        except ValueError:
            raise _Failed(
                f"sql.watermark: {self._name!r} must hold only times, only numbers, or only text such as "
                "2024-01-31 14:30; cast it in the query"
            ) from None
        self._highest = max(usable + [self._highest] * (self._highest is not None), default=None)

    def since(self, overlap: float) -> list[Any] | None:
        if self._highest is None:
            return None
        if "number" in self._kinds:
            return [self._name, "number", max(math.floor(self._highest) - math.ceil(overlap), -(2**63))]
        back = min(timedelta(days=math.ceil(overlap / 86400)), self._highest - date.min)
        return [self._name, *self._kinds, str(self._highest - back)]


def _kind(kind: type) -> str:
    return (
        "number" if issubclass(kind, int | float | Decimal) else "time" if issubclass(kind, date) else "text"
    )


def address(text: str, password: str | None) -> sa.URL:
    url = sa.make_url(text)
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite":  # Or a mistyped path would make an empty database.
        uri = Path(url.database or "").resolve().as_uri()
        return url.set(database=uri, query={"mode": "ro", "uri": "true"})
    if url.get_driver_name().startswith("psycopg"):
        # libpq would otherwise send the password and the records to whoever answers.
        hosts = url.normalized_query.get("host") or [url.host or "/"]
        if not all(host in _LOCAL or host.startswith("/") for host in hosts):
            url = url.update_query_dict({"sslmode": "verify-full", **url.query})
    return url.set(password=password)


def statement(request: Request) -> sa.Select[Any]:
    """Inside another SELECT, the query can be nothing but one SELECT itself."""
    # SQLAlchemy takes a bare colon for the start of a parameter.
    inner = sa.text("\n" + request.query.replace(":", r"\:") + "\n").columns().subquery("polled")
    whole: sa.Select[Any] = sa.select(sa.literal_column("*")).select_from(inner)
    if not request.rows:
        return whole.where(sa.false())
    if not request.since:
        return whole
    name, kind, value = request.since
    mark: sa.ColumnClause[Any] = sa.column(name)
    return whole.where((mark >= (date.fromisoformat(value) if kind == "time" else value)) | mark.is_(None))


@contextmanager
def _connected(request: Request) -> Iterator[sa.Connection]:
    """The transaction is never committed."""
    try:
        engine = sa.create_engine(address(request.url, request.password), poolclass=sa.NullPool)
        connection = engine.connect()
    except ImportError as error:
        package = "wardmesh[postgresql]" if "psycopg" in str(error) else error.name
        raise _Failed(f"the database's driver is missing; run `pip install '{package}'`") from None
    except Exception as error:  # No row has been read yet, so its words hold none.
        words = " ".join(str(getattr(error, "orig", error)).split())[:400]
        raise _Failed(f"cannot connect ({words}); check sql.url and sql.password_file") from None
    with connection:
        for setting in _READ_ONLY.get(engine.name, ()):
            connection.exec_driver_sql(setting)
        if engine.name == "postgresql":  # Or the server would go on with a query that we have given up.
            connection.exec_driver_sql(f"SET LOCAL statement_timeout = {1000 + int(1000 * request.timeout)}")
        yield connection


def _run(request: Request, alive: Callable[[], object]) -> dict[str, Any]:
    packer, sizes = msgpack.Packer(default=_plain), []
    alive()
    with _connected(request) as connection, os.fdopen(request.descriptor, "wb", closefd=False) as file:
        result = connection.execution_options(yield_per=BLOCK_ROWS).execute(statement(request))
        names = list(result.keys())
        watermark = Watermark(request.watermark, names) if request.watermark else None
        for rows in result.partitions():
            alive()
            columns = list(zip(*rows, strict=True))
            sizes.append([file.write(packer.pack(column)) for column in columns])
            if watermark:
                watermark.see(columns[watermark.place])
    return {"names": names, "sizes": sizes, "since": watermark and watermark.since(request.overlap)}


def _plain(cell: object) -> object:
    """What msgpack has no type for. A whole number stays exact, however long it is."""
    if isinstance(cell, datetime) and cell.tzinfo:  # so that it reads the same in any session's zone
        cell = cell.astimezone(UTC).replace(tzinfo=None)
    if not isinstance(cell, Decimal):
        return str(cell)
    if not cell.is_finite() or cell != (whole := int(cell)):
        return float(cell)
    return whole if abs(whole) < 2**63 else str(whole)


def answer(request: Request, alive: Callable[[], object]) -> dict[str, Any]:
    """`alive` is called at the start, and whenever rows have come."""
    try:
        return _run(request, alive)
    except _Failed as error:
        failed = list(error.args)
    except OSError as error:
        failed = [f"the rows cannot be written to the node's folder ({error.strerror}); mend that"]
    except Exception as error:
        cause = getattr(error, "orig", error)
        what = (
            "the connection was lost"
            if getattr(error, "connection_invalidated", False)
            else "the query failed"
        )
        failed = [f"{what} ({type(cause).__name__}); `wardmesh sql check` says more", str(cause)]
    return {
        "failed": [text.replace(request.password, "***") if request.password else text for text in failed]
    }


if __name__ == "__main__":
    gc.disable()  # Rows form no cycles, and looking for some would take a third of the time.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    asked = Request(**json.load(sys.stdin))
    os.chdir(asked.folder)
    # The timer's signal ends this process even inside a driver, and even if the node has died meanwhile.
    print(json.dumps(answer(asked, lambda: signal.setitimer(signal.ITIMER_REAL, asked.timeout))))
