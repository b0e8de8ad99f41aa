"""Daemons that start in a fraction of a second, and write down each share of a joint window as they make it
and as they send it. That record is kept apart from the node's store, so it can be held against the ledger."""

import hashlib
import json
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

from wardmesh.experiments.faults.cluster import Cluster
from wardmesh.experiments.launch.daemons import STOP_S
from wardmesh.models.joint.answers import Answers
from wardmesh.models.joint.messages import Share
from wardmesh.models.joint.window import OpenWindow
from wardmesh.models.privacy.noise import Integers
from wardmesh.models.strategy import Query
from wardmesh.node import daemon
from wardmesh.protocol.mesh import Mesh
from wardmesh.protocol.messages.codec import unpack
from wardmesh.protocol.messages.envelope import Envelope
from wardmesh.streams.records import Records

WITNESS = "witness.jsonl"
RUBBISH = "rubbish"
"""A daemon whose folder has a file of this name answers every question with random numbers."""

_IMPORTS = [__name__, "wardmesh.models.strategies.replay.strategy"]


class Witnessed(Cluster):
    """Each daemon is a copy of one process that has done the imports."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([*_IMPORTS, "opendp.measurements"])
        self._stdin, self._lifeline = self._context.Pipe(duplex=False)
        self._forks: dict[Path, multiprocessing.context.ForkServerProcess] = {}
        self._dead_cpu_s = 0.0

    def __exit__(self, *_: object) -> None:
        self.stop(list(self._forks))
        self._stdin.close()
        self._lifeline.close()

    def start(self, folder: Path) -> None:
        self._forks[folder] = self._context.Process(target=_run, args=[folder, self._stdin])
        self._forks[folder].start()

    def status(self, folder: Path) -> int | None:
        return self._forks[folder].exitcode

    def kill(self, folder: Path) -> None:
        self._dead_cpu_s += _cpu_s(fork := self._forks.pop(folder))
        fork.kill()
        fork.join()

    def stop(self, folders: Sequence[Path]) -> None:
        stopping = [self._forks.pop(folder) for folder in folders]
        for fork in stopping:
            fork.terminate()
        for fork in stopping:
            fork.join(STOP_S)
            fork.kill()
            fork.join()

    def require_running(self) -> None:
        for folder, fork in self._forks.items():
            if fork.exitcode is not None:
                raise ChildProcessError(
                    f"{folder.name} ended by itself: {(folder / 'node.log').read_text()[-1500:]}"
                )

    def cpu_s(self) -> float:
        """Of all daemons so far, but for those that were stopped."""
        return self._dead_cpu_s + sum(map(_cpu_s, self._forks.values()))


def witness(folder: Path) -> list[dict[str, Any]]:
    """Its lines, but for one that a kill has cut short."""
    path = folder / WITNESS
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}")]


def _cpu_s(fork: multiprocessing.context.ForkServerProcess) -> float:
    return sum(psutil.Process(fork.pid).cpu_times()[:2])


def _run(folder: Path, stdin: Connection) -> None:
    os.setsid()  # as `Daemons` does, so that Ctrl-C reaches only the parent
    with (folder / "node.log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    with _watching(folder):
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        threading.Thread(target=_stop_with_parent, args=[stdin], daemon=True).start()
        daemon.run(folder)


def _stop_with_parent(stdin: Connection) -> None:
    stdin.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def _watching(folder: Path) -> Iterator[None]:
    bring, share, send, publish = Answers.bring, Answers.share, OpenWindow._send, Mesh.publish
    brought: list[Iterable[Records]] = [()]

    def note(**line: object) -> None:
        with (folder / WITNESS).open("a") as file:
            file.write(f"\n{json.dumps(line)}")

    def brings(self: Answers, records: Iterable[Records], repeat_visits: Any) -> None:
        brought[0] = records
        bring(self, records, repeat_visits)

    def shares(self: Answers, query: Query) -> Integers:
        own = share(self, query)
        return np.random.default_rng().integers(2**63, size=len(own)) if (folder / RUBBISH).exists() else own

    def sends(self: OpenWindow, body: Any, query: Query | None = None) -> None:
        if query:
            serials = [int(serial) for chunk in brought[0] for serial in chunk.values[:, 0]]
            note(made=_name(body.values), cost=self.answers.cost(query).admitted, serials=serials)
        send(self, body, query)

    def publishes(self: Mesh, kind: str, to: str | None, sealed: bytes) -> None:
        if kind == Share.kind:
            body = unpack(Envelope.parse(sealed).body)
            note(sent=_name(body["values"]), window=body["window"].hex(), step=body["step"])
        publish(self, kind, to, sealed)

    with (
        patch.multiple(Answers, bring=brings, share=shares),
        patch.object(OpenWindow, "_send", sends),
        patch.object(Mesh, "publish", publishes),
    ):
        yield


def _name(values: Any) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()
