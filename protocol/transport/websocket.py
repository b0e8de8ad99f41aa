"""Both ends of a WebSocket (RFC 6455) whose binary messages, joined, are one stream of bytes."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address

from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import ProtocolError

from wardmesh.protocol.names import Endpoint
from wardmesh.protocol.transport import tls
from wardmesh.protocol.transport.answers import refusal, values
from wardmesh.protocol.transport.causes import Cause, RouteError
from wardmesh.protocol.transport.tunnel import Connection

Charge = Callable[[float], float]
"""As `CpuLimiter.charge`."""

_TLS_HANDSHAKE = b"\x16"
_UPGRADE_REQUIRED = b"HTTP/1.1 426 Upgrade Required\r\nUpgrade: websocket\r\nContent-Length: 0\r\n\r\n"
_REFUSALS = {
    426: Cause.NO_UPGRADE,
    **dict.fromkeys((401, 403, 407, 429, 451), Cause.WEB_FORBIDS),
    **dict.fromkeys(range(500, 600), Cause.WEB_NO_ROUTE),
}


class WebSocket:
    """Frames are passed on as they arrive, so their size costs no memory. Their number is paced."""

    def __init__(self, connection: Connection, side: ConnectionType, charge: Charge) -> None:
        self._connection, self._charge = connection, charge
        self._protocol = WSConnection(side)

    async def read(self) -> bytes:
        while True:
            match await self.next_event():
                case events.BytesMessage(data=data) if data:
                    return bytes(data)
                case events.Ping() as ping:
                    await self.send(ping.response())
                case events.CloseConnection() | events.TextMessage():
                    return b""

    async def write(self, data: bytes) -> None:
        if self._protocol.state is not ConnectionState.OPEN:
            raise ConnectionResetError
        await self.send(events.BytesMessage(data))

    async def finish(self) -> None:
        with suppress(ProtocolError):  # it is closed already
            await self.send(events.CloseConnection(CloseReason.NORMAL_CLOSURE))
        await self._connection.finish()

    async def send(self, event: events.Event) -> None:
        await self._connection.write(self._protocol.send(event))

    async def next_event(self) -> events.Event:
        data = b""
        while True:
            started = time.thread_time()
            try:
                if data:
                    self._protocol.receive_data(data)
                event = next(self._protocol.events(), None)
            except (ProtocolError, ValueError) as error:
                raise ConnectionAbortedError("not a WebSocket") from error
            # Even a pause of zero, or a buffer full of empty frames would starve other tasks.
            await asyncio.sleep(self._charge(time.thread_time() - started + 10e-6))
            if event:
                return event
            if not (data := await self._connection.read()):
                raise ConnectionResetError


async def connect(connection: Connection, endpoint: Endpoint, charge: Charge) -> WebSocket:
    stream = WebSocket(connection, ConnectionType.CLIENT, charge)
    headers = [(b"User-Agent", b"wardmesh")]  # web application firewalls refuse a request with none
    await stream.send(events.Request(endpoint.authority, endpoint.path, extra_headers=headers))
    match await stream.next_event():
        case events.AcceptConnection():
            return stream
        case events.RejectConnection(status_code=status, headers=answered):
            raise refusal(_REFUSALS.get(status, Cause.WRONG_PATH), status, answered)
    raise RouteError(Cause.NOT_HTTPS)


async def starts_tls(accepted: socket.socket) -> bool:
    """Whether a caller begins with TLS, and not with HTTP. Its bytes stay unread."""
    async with asyncio.timeout(tls.HANDSHAKE_S):
        first: bytes = await tls.complete(accepted, lambda: accepted.recv(1, socket.MSG_PEEK))
    return first == _TLS_HANDSHAKE


async def accept(connection: Connection, origin: str, charge: Charge) -> tuple[WebSocket, str]:
    """At any path, since a web server may rewrite it. Also returns the address of the web server's caller."""
    stream = WebSocket(connection, ConnectionType.SERVER, charge)
    async with asyncio.timeout(tls.HANDSHAKE_S):
        try:
            request = await stream.next_event()
        except ConnectionAbortedError:
            await connection.write(_UPGRADE_REQUIRED)
            await connection.finish()
            raise
        assert isinstance(request, events.Request)
        await stream.send(events.AcceptConnection())
    # It is only for the log and for fairness among strangers. The last entry is the web server's own.
    forwarded = ",".join(values(request.extra_headers, b"x-forwarded-for")).rpartition(",")[2]
    with suppress(ValueError):
        if ip_address(origin).is_private:
            origin = str(ip_address(forwarded.strip().partition("%")[0]))
    return stream, origin
