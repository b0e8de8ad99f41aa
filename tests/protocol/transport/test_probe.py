from datetime import timedelta

import pytest

from tests.protocol.brokers import Embedded
from tests.protocol.consortium import TERMS
from tests.protocol.proxy import Proxy
from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.identity.roster import Roster
from wardmesh.protocol.probe import probe
from wardmesh.protocol.transport.causes import Cause


async def cause(consortium, name, host, roster=None, timeout_s=60):
    return (await probe(consortium.identities[name], roster or consortium.roster(), host, timeout_s)).cause


async def test_a_probe_leaves_the_running_nodes_session_alone(consortium, broker_kind):
    consortium.enrol("a", "b")
    async with broker_kind(consortium, "a", TERMS) as broker:
        running = await broker.connect("b")
        diagnosis = await probe(consortium.identities["b"], consortium.roster(), "a", 60)
        assert diagnosis.ok
        assert (diagnosis.clock_offset_s is not None) == (broker_kind is Embedded)
        assert await running.messages() == {}


async def test_it_says_whose_key_is_unknown_or_expired(consortium, broker_kind, tmp_path):
    consortium.enrol("a", "b", "stranger")
    consortium.enrol("old", days=-1)
    async with broker_kind(consortium, "a", TERMS, consortium.roster("a", "b", "old")):
        assert await cause(consortium, "stranger", "a") is Cause.OUR_KEY_UNKNOWN
        assert await cause(consortium, "old", "a") is Cause.OUR_KEY_EXPIRED
        namesake = Identity.create(tmp_path / "namesake", "a").card(consortium.cards["a"].listen)
        outdated = Roster([namesake, consortium.cards["b"]])
        assert await cause(consortium, "b", "a", outdated) is Cause.THEIR_KEY_UNKNOWN
        swapped = consortium.roster(stranger=consortium.cards["a"].listen)
        assert await cause(consortium, "b", "stranger", swapped) is Cause.THEIR_KEY_UNKNOWN


async def test_it_tells_an_expired_certificate_from_a_wrong_clock(consortium, monkeypatch):
    consortium.enrol("b")
    consortium.enrol("old", days=-1)
    monkeypatch.setattr("wardmesh.protocol.identity.roster._BACKDATED", timedelta(days=-1))
    consortium.enrol("early")
    for name, expected in [("old", Cause.THEIR_KEY_EXPIRED), ("early", Cause.CLOCK)]:
        await consortium.start(name)
        assert await cause(consortium, "b", name) is expected


@pytest.mark.parametrize(
    ("mode", "expected"), [("http", Cause.NOT_TLS), ("hang up", Cause.HUNG_UP), ("mute", Cause.MUTE)]
)
async def test_it_says_what_is_there_instead_of_a_broker(consortium, mode, expected):
    consortium.enrol("a", "b")
    assert await cause(consortium, "b", "a") is Cause.CLOSED_PORT
    async with Proxy(mode=mode) as other:
        roster = consortium.roster(a=other.listen)
        assert await cause(consortium, "b", "a", roster, 1 if mode == "mute" else 60) is expected
