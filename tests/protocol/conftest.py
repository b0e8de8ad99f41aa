import pytest
import uvloop

from tests.protocol.brokers import Embedded, Mosquitto
from tests.protocol.consortium import Consortium


def pytest_asyncio_loop_factories():
    """The daemon's loop."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def consortium(tmp_path, caplog):
    async with Consortium(tmp_path) as made:
        yield made
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


@pytest.fixture(params=["embedded", "mosquitto"])
def broker_kind(request):
    if request.param == "embedded":
        return Embedded
    request.getfixturevalue("mosquitto")
    return Mosquitto
