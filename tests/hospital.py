"""A hospital's database of visits, on SQLite or PostgreSQL."""

import json
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from wardmesh.streams.sources import query, sql

NOW = datetime.now(UTC).replace(tzinfo=None, microsecond=0)


def ago(days):
    return NOW - timedelta(days)


def query_in_this_process(monkeypatch):
    """Spares each poll the start of Python."""

    def ask(request, stopping):
        answer = json.loads(json.dumps(query.answer(query.Request(**request), lambda: None)))
        if "failed" in answer:
            raise sql.QueryFailed(*answer["failed"])
        return answer

    monkeypatch.setattr(sql, "_ask", ask)


class Hospital:
    def __init__(self, folder, postgres=None):
        self.postgres, path = postgres, folder / "ehr.db"
        self.settings = {"url": f"sqlite:///{path}", "query": "SELECT * FROM visits", "watermark": "changed"}
        self.engine = postgres.engine() if postgres else sa.create_engine(self.settings["url"])
        if postgres:
            (folder / "password").write_text(postgres.server.password + "\n")
            self.settings |= {"url": postgres.url, "password_file": str(folder / "password")}
        types = {"visit": sa.BigInteger, "patient": sa.BigInteger, "serial": sa.Integer, "age": sa.Numeric}
        types |= {"sex": sa.Text, "ambulance": sa.Boolean, "admitted": sa.Integer, "changed": sa.DateTime}
        self.table = sa.Table("visits", sa.MetaData(), *(sa.Column(*each) for each in types.items()))
        self.table.create(self.engine)

    @staticmethod
    def row(serial, **cells):
        """Neighbouring ids are one and the same as floats."""
        ids = {"visit": 2**62 + serial, "patient": -(2**62) - serial, "serial": serial}
        return ids | {"age": 50, "sex": "F", "ambulance": False, "admitted": 0, "changed": ago(5)} | cells

    def add(self, *serials, **cells):
        self.execute(self.table.insert(), [self.row(serial, **cells) for serial in serials])

    def change(self, serial, **cells):
        self.execute(self.table.update().where(self.table.c.serial == serial).values(cells))

    def execute(self, statement, *parameters):
        with self.engine.begin() as connection:
            result = connection.execute(
                sa.text(statement) if isinstance(statement, str) else statement, *parameters
            )
            return result.all() if result.returns_rows else None
