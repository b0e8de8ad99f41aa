"""A real PostgreSQL on a free port of loopback, with its files in a temporary folder."""

import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psycopg
import sqlalchemy

OWNER = "owner"


def programs():
    """Debian keeps the server's programs off the PATH."""
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(each).parent for each in found if each), None)


class Server:
    def __init__(self, programs):
        self._programs, self._numbers = programs, itertools.count()
        self.password = secrets.token_hex(8) + "@/:%"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        # PostgreSQL refuses to run as root, and pytest's folders are closed to other users.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        (self._folder / "password").write_text(self.password)
        (self._folder / "password").chmod(0o644)
        options = "--auth=scram-sha-256 --pwfile=password --encoding=UTF8 --locale=C --no-sync"
        self._run("initdb", f"--username={OWNER}", *options.split())

    def start(self):
        settings = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off -c shared_buffers=16MB"
        self._run("pg_ctl", "start", "--wait", "--log=log", "-o", settings)

    def stop(self):
        """Cuts every connection."""
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def remove(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")
        shutil.rmtree(self._folder)

    def new_database(self):
        name = f"ehr{next(self._numbers)}"
        Database(self, "postgres").execute(f"CREATE DATABASE {name}")
        return Database(self, name)

    def _run(self, program, *arguments):
        command = [self._programs / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


@dataclass(frozen=True)
class Database:
    server: Server
    name: str

    @property
    def url(self):
        """Without the password, as node.toml has it."""
        return f"postgresql://{OWNER}@127.0.0.1:{self.server.port}/{self.name}"

    def connect(self, **options):
        return psycopg.connect(self.url, password=self.server.password, **options)

    def execute(self, statement, *parameters):
        """Commits, and returns the rows if there are any."""
        with self.connect(autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def engine(self):
        """For `DataFrame.to_sql` and `pandas.read_sql`."""
        return sqlalchemy.create_engine(
            "postgresql+psycopg://", creator=self.connect, poolclass=sqlalchemy.NullPool
        )

    def load(self, table, frame):
        """Make a table of a DataFrame."""
        frame.head(0).to_sql(table, self.engine(), index=False)
        cells = frame.astype(object).where(frame.notna(), None)
        with self.connect() as connection, connection.cursor().copy(f'COPY "{table}" FROM STDIN') as copy:
            for row in cells.itertuples(index=False):
                copy.write_row(row)
