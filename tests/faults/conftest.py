import os

import pytest

from tests.conftest import program, unavailable
from wardmesh.experiments.faults.cluster import Cluster


@pytest.fixture
def root():
    """For a test that makes namespaces of its own."""
    program("ip")
    if os.geteuid():
        unavailable("namespaces need root")


@pytest.fixture
def cluster(cluster):
    with Cluster(cluster.root) as daemons:
        yield daemons
