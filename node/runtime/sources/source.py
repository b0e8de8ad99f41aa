"""What every source of records does.

To add one, subclass `Source`, list it in this package, and give `NodeConfig` a section of the same name. The
daemon then runs it, its problem is an alarm of that name, and `doctor` examines it.

A source delivers at least once, and the store drops what comes twice. So it must never let go of a record
before that is on disk: it moves its cursor, acknowledges the message or moves the file only once `submit` has
returned. A source whose position is a value passes that to `submit`, which commits it with the records, and
finds it in `cursor` after a kill or a restore.
"""

import secrets
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from wardmesh.node.runtime.receiving import Receiving
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store.intake.imports import SubmissionReceipt
from wardmesh.streams.checked import Checked
from wardmesh.streams.errors import InputError
from wardmesh.streams.schema import Schema


class Source(ABC):
    name: ClassVar[str]
    """Of its section in node.toml, its alarm, its imports and its cursor."""

    def __init__(self, receiving: Receiving) -> None:
        self.receiving = receiving

    @abstractmethod
    async def run(self) -> None:
        """Bring records until cancelled. A fault that an operator can mend goes to `report`."""

    @classmethod
    def in_use(cls, setup: Setup) -> bool:
        return getattr(setup.config, cls.name) is not None

    @classmethod
    def require_fit(cls, setup: Setup) -> None:
        """Raise if the node must not start."""
        if not setup.schema.id:
            raise InputError(
                f"{setup.folder.schema}: [{cls.name}] may deliver a record twice, so it needs an `id` column"
            )

    @classmethod
    def examine(cls, setup: Setup) -> str | None:
        """For `doctor`: try the source without taking a record, and say what works, or raise."""
        return None

    def report(self, problem: str | None) -> None:
        """None says that the source works."""
        self.receiving.live.report(self.name, problem)

    async def cursor(self) -> Any:
        """The last one that was stored, or None."""
        return await self.receiving.call(self.receiving.intake.cursor, self.name)

    async def submit(self, checked: Checked, schema: Schema, cursor: Any = None) -> SubmissionReceipt:
        """Returns once the records are on disk, together with `cursor`, which is any JSON value."""
        return await self.receiving.submit(checked, schema, self.name, secrets.token_bytes(16), cursor)
