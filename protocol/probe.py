"""Connect to one broker and diagnose any failure, without disturbing a running node's connection to it."""

import asyncio
import ssl
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import mqtt5

from wardmesh.protocol.broker.session import CLOCK_PROPERTY, decode
from wardmesh.protocol.errors import Malformed
from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.identity.roster import Roster
from wardmesh.protocol.rate_limits import CpuLimiter
from wardmesh.protocol.transport import tls
from wardmesh.protocol.transport.causes import Cause, Stage, explain
from wardmesh.protocol.transport.dialer import dial
from wardmesh.protocol.transport.proxy import Proxy


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause | None
    message: str
    clock_offset_s: float | None = None
    """How far the broker's clock is ahead of ours. Mosquitto does not tell; heartbeats do."""
    steps: tuple[str, ...] = ()
    """The proxy, outer TLS and WebSocket that were passed, in words."""

    @property
    def ok(self) -> bool:
        return self.cause is None


async def probe(
    identity: Identity, roster: Roster, host: str, timeout_s: float = 5.0, proxy: Proxy | None = None
) -> Diagnosis:
    """Whether each side accepts the other's key at the broker of `host`, dialled as its card says.

    For a member that others host, probe each of `roster.brokers_of(member)`.
    """
    endpoint, proxy = roster[host].endpoint, proxy and proxy.towards(host)
    context, stage = tls.context(identity, roster, server=False), Stage.DIAL
    steps: list[str] = []
    try:
        async with AsyncExitStack() as tunnel:
            plain = await tunnel.enter_async_context(dial(endpoint, proxy, CpuLimiter(), timeout_s, steps))
            stage = Stage.HANDSHAKE
            async with asyncio.timeout(timeout_s):
                with await tls.handshake(plain, context, roster, host) as secured:
                    stage = Stage.CONNECT
                    answer = await _request_connack(secured)
    except OSError as error:
        failure = explain(error, stage, identity)
        return Diagnosis(failure.cause, failure.message(host, endpoint), steps=tuple(steps))
    message = f"{host} at {endpoint}: each side accepts the other's key"
    return Diagnosis(None, message, _clock_offset(answer), tuple(steps))


async def _request_connack(secured: ssl.SSLSocket) -> bytes:
    """Send CONNECT, which a broker answers only if it trusts our key.

    A member has one session, so an ordinary CONNECT would displace the running node's. This one asks for an
    unknown authentication method, and is refused before that happens.
    """
    connect = mqtt5.ConnectPacket("probe", clean_start=True, keep_alive=30, authentication_method="probe")
    with suppress(OSError):  # if the broker has closed the connection, its TLS alert may still be readable
        secured.send(connect.write())
    answer: bytes = await tls.complete(secured, lambda: secured.recv(4096))
    if not answer:
        raise ConnectionResetError
    return answer


def _clock_offset(answer: bytes) -> float | None:
    with suppress(Malformed, ValueError, KeyError):
        packet = decode(answer)
        if isinstance(packet, mqtt5.ConnAckPacket):
            return int(dict(packet.user_properties)[CLOCK_PROPERTY][:20]) / 1000 - time.time()
    return None
