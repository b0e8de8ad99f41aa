"""Nodes for tests: real folders, real daemons, and the real command."""

import subprocess
import sys

from wardmesh.experiments.faults.cluster import PLUGIN, Cluster
from wardmesh.experiments.faults.node import Node, until
from wardmesh.experiments.faults.visits import SCHEMA, visits

__all__ = ["PLUGIN", "SCHEMA", "Cluster", "Node", "until", "visits", "wardmesh"]


def wardmesh(*arguments, status=0):
    """Run the command as a user would."""
    command = [sys.executable, "-P", "-m", "wardmesh.cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done
