"""Nodes that trust each other, with their daemons and their Mosquittos."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from wardmesh.experiments.faults.node import Node
from wardmesh.experiments.faults.visits import SCHEMA
from wardmesh.experiments.launch.daemons import WARDMESH, Daemons, found_mesh
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.setup.settings import Consortium, JointTerms, NodeConfig
from wardmesh.streams.schema import Schema

PLUGIN = Path(__file__).with_name("plugin")
"""On a process's path, it registers the strategies `tally` and `bayes`."""


class Cluster(Daemons):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root

    def make(
        self,
        *names: str,
        strategy: str = "tally",
        schema: Schema = SCHEMA,
        settings: Mapping[str, Any] | None = None,
        every: float = 0.5,
        joint_noise: JointTerms | None = None,
        **config: Any,
    ) -> list[Node]:
        """Nodes that trust each other, not yet started. `config` holds tables of node.toml."""
        config = {"windows": {"release_every": every}} | config
        if joint_noise:
            config["privacy"] = {"joint_noise": True, "colluders": joint_noise.colluders} | config.get(
                "privacy", {}
            )
        configs = {self.root / name: NodeConfig(name=name, **config) for name in names}
        consortium = Consortium(
            name=schema.name, strategy=strategy, settings=dict(settings or {}), joint_noise=joint_noise
        )
        found_mesh(configs, consortium, schema)
        return [Node(path, self) for path in configs]

    def run(self, *names: str, **options: Any) -> list[Node]:
        return [node.start() for node in self.make(*names, **options)]

    def start_mosquitto(self, node: Node) -> "subprocess.Popen[bytes]":
        """Run `wardmesh broker` for a node. The first time, do so before the node starts."""
        setup, key = Setup.load(node.path), node.path / "mosquitto"
        if not setup.config.mosquitto:
            node.edit("node.toml", "name =", f'mosquitto = "{setup.card.listen}"\nname =')
        self.stop([key] if key in self.processes else [])
        command = [*WARDMESH, "broker", str(node.path)]
        with (node.path / "broker.log").open("ab") as log:
            self.processes[key] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        return self.processes[key]


def environment(**variables: str) -> AbstractContextManager[object]:
    """For the processes that are started inside it."""
    setting: AbstractContextManager[object] = patch.dict(os.environ, variables)
    return setting


@contextmanager
def scratch_cluster() -> Iterator[Cluster]:
    """In a temporary folder, with daemons that know `tally`."""
    path = os.pathsep.join(filter(None, [str(PLUGIN), os.environ.get("PYTHONPATH")]))
    with (
        tempfile.TemporaryDirectory() as root,
        environment(PYTHONPATH=path),
        patch.object(sys, "path", [*sys.path, str(PLUGIN)]),
        Cluster(Path(root)) as cluster,
    ):
        try:
            yield cluster
        except TimeoutError:
            # A daemon that has died explains more than the wait does, and its log is about to be deleted.
            for folder in cluster.processes:
                if folder.parent == cluster.root:
                    Node(folder, cluster).live()
            raise
