"""Either broker behind one interface, and a bare MQTT client to try it with."""

import asyncio
import gc
import multiprocessing
import socket
import ssl
from contextlib import suppress
from dataclasses import replace

import mqtt5
import psutil
import uvloop

from wardmesh.protocol.broker.embedded import Broker, listen
from wardmesh.protocol.broker.mosquitto import MosquittoConfig, run_mosquitto
from wardmesh.protocol.broker.topics import Acl
from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.probe import probe
from wardmesh.protocol.tasks import cancel
from wardmesh.protocol.transport import tls

PATIENCE_S = 60


class Served:
    """The broker of `host`, in a process of its own so that its memory can be told from the test's."""

    def __init__(self, consortium, host, terms, roster=None):
        self.consortium, self.host = consortium, host
        self.setup = MosquittoConfig(consortium.identities[host], roster or consortium.roster(), terms)

    async def __aenter__(self):
        self.start()
        await self.ready()
        return self

    async def ready(self, check=lambda: True):
        async with asyncio.timeout(PATIENCE_S):
            while not (check() and (await probe(self.setup.identity, self.setup.roster, self.host)).ok):  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    async def connect(self, name, *, identity=None, small_buffer=False, **options):
        """A client whose CONNECT was accepted, or else ConnectionError or SSLError."""
        context = tls.context(identity or self.consortium.identities[name], self.setup.roster, server=False)
        client = await Bare.open(self.setup.address, context, small_buffer)
        self.consortium.callback(client.close)
        return await client.greet(name, **options)


class Mosquitto(Served):
    def start(self):
        self.folder = self.consortium.folder / self.host / "mosquitto"
        self.task = asyncio.create_task(run_mosquitto(self.folder, lambda: self.setup, poll_s=0.05))

    @property
    def process(self):
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.name() == "mosquitto" and any(
                    each.laddr.port == self.setup.address.port for each in child.net_connections()
                ):
                    return child
        return None

    async def change(self, roster):
        before = self.process
        self.setup = replace(self.setup, roster=roster)
        await self.ready(lambda: not before.is_running())

    async def __aexit__(self, *_):
        await cancel([self.task])


class Embedded(Served):
    def start(self):
        self.pipe, theirs = multiprocessing.Pipe()
        arguments = (theirs, self.setup.identity.path.parent, self.setup.roster, self.setup.terms)
        self.child = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
        self.child.start()
        self.process = psutil.Process(self.child.pid)

    async def change(self, roster):
        self.pipe.send(roster.names)
        await asyncio.to_thread(self.pipe.recv)

    async def __aexit__(self, *_):
        self.child.kill()
        self.child.join()


def _serve(pipe, folder, roster, terms):
    # The objects of earlier tests would put off the collection of the broker's own garbage.
    gc.freeze()
    gc.collect()

    async def serve():
        identity = Identity.load(folder)
        broker = Broker(identity, Acl(identity.name, roster, terms), lambda *_: None, lambda *_: None)

        def change():
            names = pipe.recv()
            kept = type(roster)(card for card in roster if card.name in names)
            broker.update(identity, Acl(identity.name, kept, terms))
            pipe.send("done")

        asyncio.get_running_loop().add_reader(pipe.fileno(), change)
        await broker.serve(listen(MosquittoConfig(identity, roster, terms).address))

    uvloop.run(serve())


class Bare:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.buffer = reader, writer, bytearray()

    @classmethod
    async def open(cls, address, context, small_buffer=False):
        plain = await tls.dial(address)
        if small_buffer:
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
        return cls(*await asyncio.open_connection(sock=plain, ssl=context, server_hostname=""))

    async def greet(self, name, **options):
        await self.send(mqtt5.ConnectPacket(name, **{"clean_start": True, "keep_alive": 120} | options))
        answer = await self.next()
        if answer.reason_code != mqtt5.ConnAckReasonCode.SUCCESS:
            raise ConnectionRefusedError(answer.reason_code)
        return self

    async def send(self, packet):
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(packet if isinstance(packet, bytes) else packet.write())
        await self.writer.drain()

    async def next(self):
        async with asyncio.timeout(PATIENCE_S):
            while True:
                with suppress(IndexError), memoryview(self.buffer) as view:
                    packet, length = mqtt5.read(view)
                    break
                if not (data := await self.reader.read(1 << 20)):
                    raise ConnectionResetError
                self.buffer += data
        self.buffer = self.buffer[length:]
        return packet

    async def publish(self, topic, payload):
        """Whether the broker took it."""
        await self.send(
            mqtt5.PublishPacket(topic, payload, qos=mqtt5.QoS.AT_LEAST_ONCE, packet_id=1, retain=True)
        )
        return int((await self.next()).reason_code) < 128

    async def subscribe(self, pattern, **options):
        wanted = mqtt5.TopicFilter(pattern, max_qos=mqtt5.QoS.AT_MOST_ONCE, **options)
        await self.send(mqtt5.SubscribePacket(1, [wanted]))

    async def messages(self, field="payload"):
        """What has come by the time that two pings are answered, by topic."""
        found = {}
        for _ in range(2):
            await self.send(mqtt5.PingReqPacket())
            while not isinstance(packet := await self.next(), mqtt5.PingRespPacket):
                if isinstance(packet, mqtt5.PublishPacket):
                    found[packet.topic] = getattr(packet, field)
        return found

    async def closed(self):
        """Wait for the broker to hang up."""
        with suppress(ConnectionError, ssl.SSLError):
            while True:
                await self.next()

    def close(self):
        self.writer.transport.abort()
