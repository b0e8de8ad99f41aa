"""Peers and a long past for one node, made up so that it can be timed."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from wardmesh.experiments.bench.costs.workloads import Workload
from wardmesh.models.strategy import RELEASE, Send
from wardmesh.node.oversight.approval import content
from wardmesh.node.runtime.engine import Engine
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store.sharing.releases import add_fate
from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.mesh import Received
from wardmesh.protocol.messages.codec import pack


@contextmanager
def absent_peers(folder: Path, count: int) -> Iterator[list[Path]]:
    """Their cards. Each one's port is held but takes no connection, as when a hospital is down."""
    with ExitStack() as held:
        cards = [folder / f"peer{n}" / "card.toml" for n in range(count)]
        for card in cards:
            port = held.enter_context(socket.socket())
            port.bind(("127.0.0.1", 0))
            card.parent.mkdir()
            identity = Identity.create(card.parent, card.parent.name)
            card.write_text(identity.card(f"127.0.0.1:{port.getsockname()[1]}", ()).to_toml())
        yield cards


def give_past(setup: Setup, workload: Workload) -> int:
    """Repeat the node's one release: in its ledger, and as each peer's. Returns one that awaits approval.

    The hashes of the past records are random numbers, as real ones are.
    """
    with setup.folder.open() as database:
        now, peers = time.time(), [name for name in setup.roster.names if name != setup.config.name]
        engine, release = Engine(database, setup, now), content(database, setup.identity(), 1)
        payload, revision = pack(release), setup.schema.revision
        engine.receive([Received(name, RELEASE, None, 1, 1, payload, revision, b"") for name in peers], now)
        engine.settle(now)
        with database.transaction():
            for _ in range(workload.releases):
                engine.outbox.put(Send(RELEASE, release), now, now)
                engine.outbox.clear(now)
            database.execute("INSERT INTO confirmed SELECT entry, sender FROM ledger, held ORDER BY 1, 2")
            keys = np.unique(np.random.default_rng(0).integers(-(2**63), 2**63, workload.past_records))
            rows = [(key,) for key in keys.tolist()]
            database.connection.executemany("INSERT INTO seen (key, seq) VALUES (?, 0)", rows)
            database.connection.executemany("INSERT INTO spent VALUES (2, ?1, ?1, NULL)", rows)
            waiting = engine.outbox.put(Send(RELEASE, release), now, now)
            add_fate(database, [waiting], "held", now)
            database.execute("INSERT INTO windows VALUES (2, ?)", (len(rows),))
        engine.outbox.journal()
    return waiting
