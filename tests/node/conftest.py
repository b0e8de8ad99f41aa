import pytest

from tests.node.desk import Desk


@pytest.fixture
def make_desk(cluster):
    """A node with 100-second windows and one peer, driven by hand."""
    desks = []

    def make(**options):
        names = f"ours{len(desks)}", f"theirs{len(desks)}"
        desks.append(Desk(cluster.make(*names, every=100, **options)[0]))
        return desks[-1]

    yield make
    for desk in desks:
        desk.stop()


@pytest.fixture
def desk(make_desk):
    return make_desk()
