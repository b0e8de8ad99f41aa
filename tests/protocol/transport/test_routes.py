"""Meshes through real nginx and Squid, and the cause that is named when a route fails."""

import asyncio
import os
import re
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import program
from tests.protocol.brokers import Mosquitto
from tests.protocol.consortium import TERMS, all_alive, until
from tests.protocol.proxy import Proxy as Relay
from wardmesh.experiments.bench.costs import routes
from wardmesh.experiments.faults.middleboxes import INSPECTOR, WEB_NAME, Nginx, Squid, location
from wardmesh.protocol.broker.embedded import BEHIND_WEB_SERVER
from wardmesh.protocol.broker.mosquitto import MosquittoConfig
from wardmesh.protocol.identity.roster import Roster
from wardmesh.protocol.mesh import Proxy
from wardmesh.protocol.names import Address, Endpoint
from wardmesh.protocol.probe import probe
from wardmesh.protocol.transport.causes import Cause

UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: upgrade\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


class Site:
    """Member a behind nginx, member b on a port of its own, and their guest g."""

    def __init__(self, consortium):
        for name in ("nginx", "squid"):
            program(name)
        self.consortium = consortium
        consortium.enrol("a", "b")
        consortium.enrol("g", hosts=("a", "b"))
        self.inside = consortium.cards["a"].listen
        careless = re.sub(r".*Upgrade.*\n", "", location("/careless", self.inside))
        others = "location = /private { deny all; } location / { return 200 'Welcome'; }"
        self.nginx = consortium.enter_context(
            Nginx(consortium.free_port(), location("/wardmesh", self.inside) + careless + others)
        )
        consortium.cards["a"] = consortium.identities["a"].card(self.url())

    def url(self, path="/wardmesh", host="127.0.0.1"):
        return f"wss://{host}:{self.nginx.address.port}{path}"

    def squid(self, *ports, inspects=False, **options):
        trusted = self.nginx.certificate if inspects is True else inspects or None
        ports = [self.nginx.address.port, *ports]
        made = Squid(self.consortium.free_port(), ports, inspects=trusted, **options)
        return self.consortium.enter_context(made)

    async def start_a(self):
        return await self.consortium.start("a", bind=self.inside)

    async def probe(self, listen=None, proxy=None, name="g", timeout_s=60):
        roster = self.consortium.roster(a=listen or self.url())
        return await probe(self.consortium.identities[name], roster, "a", timeout_s, proxy)


@pytest.fixture
def site(consortium):
    return Site(consortium)


@asynccontextmanager
async def answering(reply):
    async def answer(reader, writer):
        await reader.read(4096)
        writer.write(reply)
        if not reply:
            await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield Address(*server.sockets[0].getsockname())


async def test_a_guest_is_a_full_member_through_a_proxy_that_inspects_tls(site, consortium):
    squid = site.squid(inspects=True, users={"ward": "pä ss:@"})
    proxy = Proxy(squid.address, user="ward", password=lambda: "pä ss:@")
    a, b = await site.start_a(), await consortium.start("b")
    by_name = site.url(host=WEB_NAME)
    g = await consortium.start("g", roster=consortium.roster(a=by_name), proxy=proxy)
    await all_alive(a, g)
    large = os.urandom(3 << 20)
    a.release(1, large)
    g.release(1, large[::-1])
    assert (await g.gets("a", 1)).payload == large
    assert (await b.gets("g", 1)).payload == large[::-1]
    await until(lambda: "ask it for a card with a wss:// address" in g.peer("b").problem)
    diagnosis = await site.probe(by_name, proxy)
    assert diagnosis.ok and INSPECTOR in diagnosis.steps[1]


async def test_a_tunnel_needs_no_websocket_and_some_members_are_dialled_directly(site, consortium):
    squid = site.squid(consortium.address("b").port, secure=True)
    proxy = Proxy(squid.address, secure=True, ca_file=squid.certificate, direct=["a"])
    a, b, g = await site.start_a(), await consortium.start("b"), await consortium.start("g", proxy=proxy)
    await all_alive(a, b, g)
    await g.stop()
    await until(lambda: f"CONNECT {consortium.address('b')}" in squid.log.read_text())
    assert f"CONNECT {site.nginx.address}" not in squid.log.read_text()
    trusting = Proxy(squid.address, secure=True, ca_file=squid.certificate)
    assert (await site.probe(proxy=trusting)).ok
    assert (await site.probe(proxy=Proxy(squid.address, secure=True))).cause is Cause.PROXY_CERTIFICATE
    assert (await site.probe(proxy=Proxy(squid.address))).cause is Cause.NOT_A_PROXY


async def test_the_pinned_keys_decide_whatever_the_route(site, consortium):
    a = await site.start_a()
    consortium.enrol("stranger")
    assert (await site.probe(name="stranger")).cause is Cause.OUR_KEY_UNKNOWN
    swapped = consortium.roster(b=site.url())
    assert (await probe(consortium.identities["g"], swapped, "b", 60)).cause is Cause.THEIR_KEY_UNKNOWN
    assert (await site.probe(site.inside)).ok, "a peer may hold its earlier card"
    g = await consortium.start("g")
    await all_alive(a, g)
    await a.mesh.update(roster=Roster([consortium.cards["a"]]))
    await until(lambda: "it refuses our key" in (g.peer("a").problem or ""))


async def test_mosquitto_stands_behind_nginx(site, consortium, mosquitto):
    own = f"127.0.0.1:{consortium.free_port()}"
    broker = Mosquitto(consortium, "a", TERMS)
    broker.setup = MosquittoConfig(consortium.identities["a"], consortium.roster(), TERMS, site.inside, own)
    async with broker:
        unreachable = Proxy(Address("127.0.0.1", consortium.free_port()))
        a, g = await consortium.start("a", mosquitto=own, proxy=unreachable), await consortium.start("g")
        g.release(1, large := os.urandom(1 << 20))
        assert (await a.gets("g", 1)).payload == large
        await broker.change(consortium.roster("a", "g"))
        a.release(1)
        await g.gets("a", 1)
        assert (await site.probe(site.inside)).ok


async def test_it_names_what_is_wrong_with_a_web_server(site, consortium):
    down = await site.probe()
    assert down.cause is Cause.WEB_NO_ROUTE and "HTTP 502 from nginx" in down.message
    await site.start_a()
    for listen, cause in {
        site.url(): None,
        f"ws://{site.inside}": None,
        site.url("/careless"): Cause.NO_UPGRADE,
        site.url("/private"): Cause.WEB_FORBIDS,
        site.url("/other"): Cause.WRONG_PATH,
        f"wss://{site.inside}": Cause.NOT_HTTPS,
        f"wss://127.0.0.1:{consortium.free_port()}": Cause.CLOSED_PORT,
    }.items():
        assert (await site.probe(listen)).cause is cause, listen
    async with Relay(mode="mute") as mute:
        assert (await site.probe(f"wss://{mute.listen}", timeout_s=0.3)).cause is Cause.MUTE


async def test_it_names_what_is_wrong_with_a_proxy(site, consortium):
    await site.start_a()
    closed = consortium.free_port()
    squid = site.squid(closed, users={"ward": "right"})
    known = Proxy(squid.address, user="ward", password=lambda: "right")
    for listen, proxy, cause in [
        (None, known, None),
        (None, Proxy(squid.address), Cause.PROXY_LOGIN),
        (None, Proxy(Address("127.0.0.1", closed)), Cause.PROXY_DOWN),
        (None, Proxy(site.nginx.address), Cause.NOT_A_PROXY),
        (None, Proxy(squid.address, secure=True), Cause.NOT_A_PROXY),
        (site.inside, known, Cause.PROXY_FORBIDS_PORT),
        (f"wss://127.0.0.1:{closed}", known, Cause.PROXY_NO_ROUTE),
    ]:
        assert (await site.probe(listen, proxy)).cause is cause, (listen, proxy)
    for reply, cause in {
        b"HTTP/1.0 407 \r\nProxy-Authenticate: NTLM\r\n\r\n": Cause.PROXY_SCHEME,
        b"HTTP/1.1 403 No\r\nServer: \x1b[2Jfilter\r\n\r\n": Cause.PROXY_FORBIDS,
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * 100_000: Cause.NOT_A_PROXY,
        b"\x05\xff": Cause.NOT_A_PROXY,
        b"": Cause.PROXY_NO_ROUTE,
    }.items():
        async with answering(reply) as address:
            diagnosis = await site.probe(f"wss://{WEB_NAME}", Proxy(address), timeout_s=60 if reply else 0.3)
        assert diagnosis.cause is cause and diagnosis.message.isprintable(), reply[:60]


async def test_it_names_what_inspection_breaks(site):
    await site.start_a()
    strict = Proxy(site.squid(Address.parse(site.inside).port, inspects=True, websockets=False).address)
    assert (stripped := await site.probe(site.url(host=WEB_NAME), strict)).cause is Cause.NO_UPGRADE, (
        stripped.message
    )
    assert (await site.probe(site.inside, strict)).cause is Cause.INSPECTED


async def test_a_refused_password_is_sent_once_and_a_corrected_one_at_once(site, consortium):
    passwords = ["wrong"]
    squid = site.squid(consortium.address("b").port, users={"ward": "right"})
    a, b = await site.start_a(), await consortium.start("b")
    g = await consortium.start("g", proxy=Proxy(squid.address, user="ward", password=lambda: passwords[-1]))
    await until(lambda: all("refuses our user or password" in (g.peer(n).problem or "") for n in "ab"))
    await asyncio.sleep(0.5)
    passwords.append("right")
    await all_alive(a, b, g)
    assert squid.log.read_text().count("/407") == 1


async def test_tunnels_leave_nothing_open(site):
    await site.start_a()
    proxy = Proxy(site.squid().address)
    await site.probe(proxy=proxy)

    def held():
        return psutil.Process().num_fds() + len(asyncio.all_tasks())

    before = held()
    for _ in range(15):
        assert (await site.probe(proxy=proxy)).ok
        assert not (await site.probe(site.url("/careless"), proxy)).ok
    await until(lambda: held() <= before + 2)


async def test_bad_requests_and_a_flood_of_frames_leave_the_members_linked(consortium):
    consortium.enrol("a", "b")
    inside = consortium.address("a")
    consortium.cards["a"] = consortium.identities["a"].card(f"ws://{inside}")
    a, b = await consortium.start("a"), await consortium.start("b")
    await all_alive(a, b)

    async def call(request):
        reader, writer = await asyncio.open_connection(*inside)
        consortium.callback(writer.transport.abort)
        writer.write(request)
        return int((await reader.readuntil(b"\r\n\r\n"))[9:12]), reader, writer

    for request in (
        b"GET / HTTP/1.1\r\nHost: a\r\n\r\n",
        b"\xff\r\n\r\n",
        UPGRADE.replace(b": a", b": \xff"),
    ):
        assert (await call(request))[0] == 426
    for frame in (b"\x81\x81\0\0\0\0x", b"\x82\xff" + (1 << 62).to_bytes(8) + b"\0\0\0\0no TLS", b"\x8f\0"):
        status, reader, writer = await call(UPGRADE)
        writer.write(frame)
        assert status == 101 and await asyncio.wait_for(reader.read(), 20)
    *_, flood = await call(UPGRADE)
    flood.write(b"\x82\x80\0\0\0\0" * 2_000_000)
    for version in range(1, 5):
        await asyncio.sleep(0.2)
        a.release(version)
        await b.gets("a", version)
        assert b.peer("a").connected
    assert flood.transport.get_write_buffer_size()


def test_the_shipped_settings_for_nginx_are_those_that_are_tested():
    shipped = (Path(__file__).parents[3] / "compose" / "nginx.conf").read_text()
    assert location("/wardmesh", BEHIND_WEB_SERVER) in shipped


@pytest.mark.parametrize(
    ("text", "spelt", "port"),
    [
        ("WSS://ed.example", "wss://ed.example/", 443),
        ("wss://ed.example:443/a/b", "wss://ed.example/a/b", 443),
        ("ws://[::1]:443/a", "ws://[::1]:443/a", 443),
        ("ed.example:443", "ed.example:443", 443),
    ],
)
def test_an_address_has_one_spelling(text, spelt, port):
    assert (str(endpoint := Endpoint.parse(text)), endpoint.address.port) == (spelt, port)


@given(st.text("a1:/@?#%[]. \r\n", max_size=12))
def test_an_address_is_refused_or_fit_for_a_request(rest):
    with suppress(ValueError):
        endpoint = Endpoint.parse(f"wss://{rest}")
        assert not set(str(endpoint)) & set("@?# \r\n")
        assert Endpoint.parse(str(endpoint)) == endpoint


def test_the_benchmark_carries_messages_on_every_route():
    program("nginx"), program("squid")
    [table] = routes.run(SimpleNamespace(seeds=1), share=0.01).blocks
    assert len(table.rows) == 5 and all(float(cell) > 0 for row in table.rows for cell in row[1:])
