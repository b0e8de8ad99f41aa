"""Nodes for tests: real folders, real daemons, and the real command."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from wardmesh.experiments.daemons import Daemons, found_mesh
from wardmesh.node.config import Consortium, NodeConfig
from wardmesh.node.folder import Folder, Setup
from wardmesh.node.live import Live
from wardmesh.node.status import read_status
from wardmesh.protocol.codec import unpack
from wardmesh.streams.schema import Schema

PLUGIN = Path(__file__).parents[2] / "experiments" / "faults" / "plugin"

SCHEMA = Schema(
    name="visits",
    label="admitted",
    classes=("0", "1"),
    id="visit",
    patient="patient",
    columns={
        "serial": {"type": "number", "range": (0, 10_000_000)},
        "age": {"type": "number", "range": (0, 110), "bins": (18, 40, 60, 80)},
        "sex": {"type": "category", "values": ("F", "M")},
        "ambulance": {"type": "flag"},
    },
)


def visits(start, count):
    """Made-up visits numbered from `start`, each of another patient. The old are admitted more often."""
    rng = np.random.default_rng(start)
    serials, age = np.arange(start, start + count), rng.integers(0, 100, count)
    ambulance = rng.random(count) < 0.3
    risk = 1 / (1 + np.exp(4 - age / 20 - 1.5 * ambulance))
    return pd.DataFrame(
        {
            "visit": [f"v{serial}" for serial in serials],
            "patient": [f"p{serial}" for serial in serials],
            "serial": serials,
            "age": age,
            "sex": rng.choice(["F", "M"], count),
            "ambulance": ambulance.astype(int),
            "admitted": (rng.random(count) < risk).astype(int),
        }
    )


def wardmesh(*arguments, status=0):
    """Run the command as a user would."""
    command = [sys.executable, "-P", "-m", "wardmesh.cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def until(condition, seconds=90):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


class Node:
    def __init__(self, path, daemons):
        self.path, self.name, self.folder, self._daemons = path, path.name, Folder(path), daemons

    def start(self):
        self._daemons.start(self.path)
        return self

    def stop(self):
        self._daemons.stop([self.path])

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def process(self):
        return self._daemons.processes[self.path]

    @property
    def log(self):
        return (self.path / "node.log").read_text()

    def status(self):
        with self.folder.open() as database:
            return read_status(Setup.load(self.path), database, Live.read(self.folder))

    def peer(self, name):
        return next(peer for peer in self.status().peers if peer.name == name)

    def drop(self, frame, name=None):
        """Put a file in the inbox."""
        name = name or f"{time.time_ns()}.csv"
        frame.to_csv(self.path / name, index=False)
        (self.path / name).rename(self.path / "inbox" / name)

    def state(self, part):
        with self.folder.open() as database:
            content = database.value("SELECT content FROM state WHERE part = ?", (part,))
        return unpack(content, trusted=True) if content else {}

    def heard(self, name):
        """With strategy `tally`: the serials that a peer has released, as this node holds them."""
        return sorted(self.state("peers").get(name, ()))

    def edit(self, file, old, new):
        text = (self.path / file).read_text()
        assert old in text
        (self.path / ".edited").write_text(text.replace(old, new, 1))
        os.replace(self.path / ".edited", self.path / file)  # noqa: PTH105


class Cluster(Daemons):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def make(self, *names, strategy="tally", schema=SCHEMA, settings=None, every=0.5, **config):
        """Nodes that trust each other, not yet started. `config` holds tables of node.toml."""
        config = {"windows": {"release_every": every}} | config
        configs = {self.root / name: NodeConfig(name=name, **config) for name in names}
        found_mesh(configs, Consortium(name=schema.name, strategy=strategy, settings=settings or {}), schema)
        return [Node(path, self) for path in configs]

    def run(self, *names, **options):
        return [node.start() for node in self.make(*names, **options)]
