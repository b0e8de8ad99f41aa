import asyncio
import base64
import gc
import getpass
import json
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import aiomqtt
import msgpack
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import program
from tests.streams.visits import ROW, SCHEMA
from wardmesh.streams import subscription
from wardmesh.streams.documents import validate
from wardmesh.streams.errors import InputError
from wardmesh.streams.feed import FeedSettings
from wardmesh.streams.inbox import Inbox
from wardmesh.streams.messages import MAX_MESSAGE_BYTES, check_messages
from wardmesh.streams.subscription import follow


def record(stay):
    return json.dumps(ROW | {"stay_id": stay})


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


class Broker:
    def __init__(self, mosquitto, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.mosquitto, self.folder, self.process = mosquitto, folder, None

    async def start(self, *lines):
        config = self.folder / "mosquitto.conf"
        usual = [f"user {getpass.getuser()}", "persistence true", f"persistence_location {self.folder}/"]
        listener = ["max_queued_messages 0", f"listener {self.port} 127.0.0.1"]
        config.write_text("\n".join([*usual, *listener, *(lines or ["allow_anonymous true"])]) + "\n")
        self.process = await asyncio.create_subprocess_exec(
            self.mosquitto, "-c", config, stderr=subprocess.DEVNULL
        )
        await until(self._listening)

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    async def stop(self):
        if self.process and self.process.returncode is None:
            self.process.terminate()
            await self.process.wait()

    async def publish(self, *payloads, qos=1, topic="ed/triage"):
        async with aiomqtt.Client("127.0.0.1", self.port, timeout=60) as client:
            for payload in payloads:
                await client.publish(topic, payload, qos)


@pytest.fixture
async def broker(mosquitto, tmp_path):
    broker = Broker(mosquitto, tmp_path)
    yield broker
    await broker.stop()


class Follower:
    def __init__(self):
        self.batches, self.reports, self.open = [], [], asyncio.Event()
        self.open.set()

    async def store(self, checked):
        await self.open.wait()
        self.batches.append(checked)

    @property
    def ids(self):
        return [int(stay) for batch in self.batches for stay in batch.records.ids]


@asynccontextmanager
async def following(broker, **keys):
    follower = Follower()
    settings = FeedSettings(**{"host": "127.0.0.1", "port": broker.port, "topic": "ed/#"} | keys)
    options = {"folder": broker.folder, "report": follower.reports.append}
    follower.task = asyncio.create_task(
        follow(settings, "node", SCHEMA, frozenset(), follower.store, **options)
    )
    try:
        await until(lambda: follower.reports or follower.task.done())
        yield follower
    finally:
        if follower.task.cancel():
            with suppress(asyncio.CancelledError):
                await follower.task


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
async def test_what_is_sent_while_the_node_is_down_comes_later_and_once(broker, protocol):
    await broker.start()
    async with following(broker, protocol=protocol):
        pass
    await broker.publish(record(1), msgpack.packb([ROW | {"stay_id": 2}, ROW | {"stay_id": 3}]), b"\xc1")
    async with following(broker, protocol=protocol) as follower:
        await until(lambda: any(batch.refused for batch in follower.batches))
        await broker.publish(record(4))
        await until(lambda: follower.ids == [1, 2, 3, 4])
    async with following(broker, protocol=protocol) as follower:
        await broker.publish(record(5))
        await until(lambda: 5 in follower.ids)
    assert follower.ids in ([5], [4, 5])  # The last acknowledgement races the disconnection.


async def test_a_node_killed_before_it_has_stored_loses_nothing(broker):
    await broker.start()
    script = f"""if True:
        import asyncio
        from tests.streams.visits import SCHEMA
        from wardmesh.streams.feed import FeedSettings
        from wardmesh.streams.subscription import follow
        async def store(checked):
            print("storing")
            await asyncio.sleep(600)
        settings = FeedSettings(host="127.0.0.1", port={broker.port}, topic="ed/#")
        asyncio.run(follow(settings, "node", SCHEMA, frozenset(), store, report=print))"""
    root = Path(__file__).parents[2]
    node = await asyncio.create_subprocess_exec(
        sys.executable, "-uc", script, cwd=root, stdout=subprocess.PIPE
    )
    try:
        assert await node.stdout.readline() == b"None\n"
        await broker.publish(record(1), record(2), record(3))
        assert await node.stdout.readline() == b"storing\n"
    finally:
        node.kill()
        await node.wait()
    async with following(broker) as follower:
        await until(lambda: follower.ids == [1, 2, 3])


async def test_a_store_that_fails_acknowledges_nothing(broker):
    await broker.start()
    async with following(broker) as follower:
        follower.batches = None
        await broker.publish(record(1))
        with pytest.raises(AttributeError):
            await follower.task
    async with following(broker) as follower:
        await until(lambda: follower.ids == [1])


async def test_it_outlasts_a_broker_that_starts_late_and_restarts(broker):
    async with following(broker) as follower:
        assert "refused" in follower.reports[0]
        await broker.start()
        await until(lambda: follower.reports[-1] is None)
        await broker.stop()
        await until(lambda: follower.reports[-1] is not None)
        await broker.start()
        await broker.publish(record(1))
        await until(lambda: follower.ids == [1])


async def test_another_topic_does_not_inherit_the_old_subscription(broker):
    await broker.start()
    async with following(broker):
        pass
    async with following(broker, topic="ward/#") as follower:
        await broker.publish(record(1))
        await broker.publish(record(2), topic="ward/7")
        await until(lambda: follower.ids)
    assert follower.ids == [2]


async def test_a_proxy_that_accepts_and_closes_costs_no_descriptors(broker, monkeypatch):
    monkeypatch.setattr(subscription, "_FIRST_RETRY_S", 0.001)
    monkeypatch.setattr(subscription, "_LONGEST_RETRY_S", 0.001)
    server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", broker.port)
    gc.disable()
    try:
        async with server, following(broker) as follower:
            before = psutil.Process().num_fds()
            await until(lambda: len(follower.reports) > 50)
            assert psutil.Process().num_fds() < before + 25
    finally:
        gc.enable()


@pytest.mark.parametrize("qos", [0, 1])
async def test_a_slow_store_gets_large_bounded_batches(broker, qos):
    await broker.start()
    async with following(broker) as follower:
        follower.open.clear()
        await broker.publish(*map(record, range(2500)), qos=qos)
        follower.open.set()
        await until(lambda: len(follower.ids) == 2500)
    assert follower.ids == list(range(2500))
    assert 1 < max(len(batch.records) for batch in follower.batches) <= 2000


def make_certificate(folder, stem):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, stem)])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    host = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    pem = serialization.Encoding.PEM
    (folder / f"{stem}.crt").write_bytes(
        builder.add_extension(host, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    plain = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / f"{stem}.key").write_bytes(key.private_bytes(pem, *plain))


async def test_tls_and_credentials(broker, tmp_path):
    make_certificate(tmp_path, "broker")
    make_certificate(tmp_path, "node")
    adding = [program("mosquitto_passwd"), "-b", "-c", tmp_path / "users", "node", "open sesame"]
    await (await asyncio.create_subprocess_exec(*adding)).wait()
    files = {
        "certfile": "broker.crt",
        "keyfile": "broker.key",
        "cafile": "node.crt",
        "password_file": "users",
    }
    await broker.start(
        "require_certificate true", *(f"{key} {tmp_path / name}" for key, name in files.items())
    )
    (tmp_path / "right").write_text("open sesame\n")
    (tmp_path / "wrong").write_text("guess\n")
    right = {"host": "localhost", "ca_file": "broker.crt", "cert_file": "node.crt", "key_file": "node.key"}
    right |= {"username": "node", "password_file": "right"}
    async with following(broker, **right) as follower:
        assert follower.reports == [None]
    for change, cause in [
        ({"password_file": "wrong"}, "refused the connection"),
        ({"ca_file": "node.crt"}, "certificate verify failed"),
        ({"host": "127.0.0.1"}, "mismatch"),
    ]:
        async with following(broker, **right | change) as follower:
            assert cause in follower.reports[0]
    async with following(broker, **right | {"password_file": "lost"}) as follower:
        with pytest.raises(InputError, match="cannot be read"):
            await follower.task


def test_records_cross_a_network_encrypted_unless_the_operator_says_not():
    assert FeedSettings(host="broker.example", topic="a").address == ("broker.example", 8883)
    assert not FeedSettings(host="broker.example", topic="a", tls=False).encrypted
    assert not FeedSettings(host="localhost", topic="a/+/#").encrypted
    with pytest.raises(InputError, match="whole level"):
        validate(FeedSettings, {"host": "localhost", "topic": "a/#/b"}, "node.toml")


@pytest.mark.parametrize(
    "payload",
    [
        b"{",
        b"7",
        b"\xc1",
        b"[" * 9999,
        b"\x91" * 9999,
        b"\xdd\xff\xff\xff\xff",
        b" " * MAX_MESSAGE_BYTES + b"{}",
    ],
    ids=lambda payload: repr(payload[:5]),
)
def test_an_undecodable_message_is_kept_whole_and_spoils_no_other(payload):
    checked = check_messages([record(1).encode(), payload, b""], SCHEMA, frozenset())
    assert len(checked.records) == 1
    assert [base64.b64decode(one.cells["base64"]) for one in checked.refused] == [payload]


def test_any_message_can_be_checked_and_quarantined(tmp_path):
    inbox = Inbox(tmp_path)
    scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | st.binary()
    keys = st.sampled_from([*ROW, b"temp", "Temp", "x"])
    nested = st.recursive(
        scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=8
    )

    @given(st.lists(st.dictionaries(keys, nested).map(msgpack.packb), max_size=3))
    def check(payloads):
        deep = b"\x82\xa4temp" + b"\x91" * 1000 + b"\x01\xa8admitted\x07"
        checked = check_messages([*payloads, deep], SCHEMA, frozenset())
        inbox.quarantine_rows("feed", checked.refused)
        assert (
            1 <= len(checked.records) + len(checked.late_labels) + len(checked.refused) <= len(payloads) + 1
        )

    check()
