import pytest

from tests.node.ehr.ward import Ward


@pytest.fixture
def make_ward(make_desk):
    return lambda mapping=None, **options: Ward(make_desk, mapping, **options)


@pytest.fixture
def ward(make_ward):
    return make_ward()
