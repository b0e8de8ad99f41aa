"""A strategy's state in the store."""

import hashlib
from collections.abc import Mapping

from wardmesh.models.classifier import State
from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.registry import strategy_named
from wardmesh.models.strategy import Context, Fixed, Strategy
from wardmesh.node.folder import Setup
from wardmesh.node.store.database import Database
from wardmesh.protocol.codec import pack, unpack
from wardmesh.streams.errors import InputError


class Memory:
    """Each strategy's state is kept under its name, so trying another destroys nothing."""

    def __init__(self, database: Database, setup: Setup) -> None:
        self._database = database
        self._setup = setup
        self._kind = strategy_named(setup.consortium.strategy)
        self.budget: Budget | None = setup.budget(self._kind)
        # What was summed without noise must never pass for noised when consent is withdrawn.
        self._name = self._kind.name + (" without noise" if self._kind.private and not self.budget else "")
        self._digests: dict[str, bytes] = {}
        self._fixed: dict[str, Fixed] = {}

    def recall(self, replaced: Mapping[str, State | None] = {}) -> Strategy:
        """The strategy as last committed, but for the `replaced` parts."""
        setup = self._setup
        context = Context(
            setup.schema,
            setup.config.name,
            setup.roster.names,
            setup.consortium.seed,
            self.budget,
            setup.consortium.settings,
            setup.config.intake.absent,
        )
        strategy = self._kind(context)
        rows = self._database.rows(
            "SELECT part, schema, content FROM state WHERE strategy = ?", (self._name,)
        )
        self._digests, self._fixed = {part: b"" for part, _, _ in rows}, {}
        if rows:
            parts = {part: unpack(content, trusted=True) for part, _, content in rows} | dict(replaced)
            kept = {part: state for part, state in parts.items() if state is not None}
            strategy.restore(kept, self._database.schema(rows[0][1]))
        return strategy

    def keep(self, strategy: Strategy, schema_id: int) -> bool:
        """Write the parts that changed, inside the caller's transaction.

        Returns whether a `Fixed` one has gone, which may have held records.
        """
        state = strategy.state()
        for part in self._digests.keys() - state.keys():
            self._database.execute("DELETE FROM state WHERE strategy = ? AND part = ?", (self._name, part))
            del self._digests[part]
        for part, content in state.items():
            if content is self._fixed.get(part):
                continue
            packed = pack(content)
            digest = hashlib.sha256(packed).digest()
            if digest != self._digests.get(part):
                self._database.execute(
                    "INSERT OR REPLACE INTO state VALUES (?, ?, ?, ?)", (self._name, part, schema_id, packed)
                )
                self._digests[part] = digest
        gone = any(state.get(part) is not content for part, content in self._fixed.items())
        self._fixed = {part: content for part, content in state.items() if isinstance(content, Fixed)}
        return gone


def require_same_schema(database: Database, setup: Setup) -> None:
    """A schema may gain columns and categories. Any other change would give stored data a new meaning."""
    used = database.fact("schema")
    if used is None or not (database.counts() or database.value("SELECT 1 FROM held")):
        return
    before, now = database.schema(used), setup.schema
    changes = [
        *(change.replace(" here ", " now ").replace(" there", " before") for change in now.conflicts(before)),
        *(f"{lost} is gone" for lost in before.additions(now)),
        *(
            f"{role} is {getattr(now, role)!r} now and was {getattr(before, role)!r}"
            for role in ("id", "patient")
            if getattr(now, role) != getattr(before, role)
        ),
    ]
    if changes:
        raise InputError(
            f"{setup.folder.schema}: {'; '.join(changes)}. A schema may only gain columns or categories; "
            "undo this, or make a new node for the new schema"
        )
    if now.revision != before.revision and database.value("SELECT 1 FROM outbox WHERE leaves IS NULL"):
        raise InputError(
            f"{setup.folder.schema}: it changed while a release awaits approval; undo that until the node "
            "has acted on your decision"
        )
