"""Scores each batch before it is learned, so that every figure is one on patients the models had not seen.

Only counts are kept, they stay in the hospital, and no strategy reads them.
"""

import numpy as np

from wardmesh.models.classifier import Classifier, Probabilities
from wardmesh.models.encoding import Encoding
from wardmesh.node.folder import Setup
from wardmesh.node.scoring import periods
from wardmesh.node.scoring.drift import Profile
from wardmesh.node.scoring.groups import Groups
from wardmesh.node.scoring.periods import Period
from wardmesh.node.scoring.tally import Tally, keys_of
from wardmesh.node.store import versions
from wardmesh.node.store.database import Database
from wardmesh.node.store.versions import Version
from wardmesh.protocol.codec import pack, unpack
from wardmesh.streams.records import Records, translate

MOST_CELLS = 1_000_000
"""Of one batch. A larger one is sampled, so that scoring stays a small part of learning."""


class Monitor:
    def __init__(self, database: Database, setup: Setup) -> None:
        self._database = database
        self._schema = setup.schema
        self._schema_id = database.schema_id(setup.schema)
        self._encoding = Encoding(setup.schema)
        self._groups = Groups(setup.schema, setup.config.monitor.groups)
        self._pinned: Version | None = None

    def observe(self, batch: Records, latest: Version | None, now: float) -> None:
        """Call it in the transaction that marks `batch` as learned, with a model that has not learned it."""
        database = self._database
        if len(batch) > (most := MOST_CELLS // len(self._schema.columns)):
            batch = batch[np.random.default_rng(0).choice(len(batch), most, replace=False)]
        cells = self._encoding.cells(batch.values)
        Profile.under(database, self._schema).plus(cells).save(database, self._schema_id)
        if latest is None:
            return
        mesh = self._predict(latest, latest.model.mesh, batch)
        keys = keys_of(batch.labels, mesh, self._predict(latest, latest.model.alone, batch))
        apart = self._groups.split(batch.values, cells, self._encoding)
        groups = {(column, name): Tally.of(keys[rows]) for column, name, rows in apart}
        periods.add(database, Period(now, now, Tally.of(keys), groups))
        if (number := database.fact("pinned")) is not None:
            if self._pinned is None or self._pinned.number != number:
                self._pinned = versions.load(database, number)
            keys = keys_of(batch.labels, mesh, self._predict(self._pinned, self._pinned.model.mesh, batch))
            content = pack([number, *Tally.sum([since_pinning(database), Tally.of(keys)]).state()])
            database.execute("INSERT OR REPLACE INTO summaries VALUES ('pinned', ?)", (content,))

    def _predict(self, version: Version, classifier: Classifier, batch: Records) -> Probabilities:
        return classifier.predict(translate(batch.values, self._schema, version.schema))


def since_pinning(database: Database) -> Tally:
    """Whichever model was the latest against the pinned one. Empty if none is pinned."""
    content = database.value("SELECT content FROM summaries WHERE name = 'pinned'")
    number, *state = unpack(content, trusted=True) if content else (0,)
    return Tally(*state) if number == database.fact("pinned") else Tally.sum([])
