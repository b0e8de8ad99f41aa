"""A stream of bytes through a proxy or a WebSocket, offered as a socket.

The pinned TLS, the MQTT client and both brokers work on a socket. A tunnel gives them one end of a pair, and
copies between the other end and the stream. So they are the same on every route, and the tunnel never sees
anything but ciphertext.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from wardmesh.protocol.tasks import cancel, race

CHUNK_BYTES = 64 << 10
_LINGER_S = 1.0
"""For the last bytes to get out, such as a broker's refusal."""


class Stream(Protocol):
    async def read(self) -> bytes:
        """Empty at the end."""

    async def write(self, data: bytes) -> None: ...

    async def finish(self) -> None:
        """Send all that is written, and close."""


class Connection:
    """A TCP connection, under as many layers of TLS as have been started on it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer

    async def read(self) -> bytes:
        return await self._reader.read(CHUNK_BYTES)

    async def write(self, data: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(data)
        await self.writer.drain()

    async def finish(self) -> None:
        self.writer.close()
        await self.writer.wait_closed()


@asynccontextmanager
async def opened(plain: socket.socket) -> AsyncIterator[Connection]:
    """It takes the socket over, and cuts the connection on the way out."""
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=plain.detach()))
    tcp = writer.transport
    try:
        yield Connection(reader, writer)
    finally:
        tcp.abort()


@asynccontextmanager
async def as_socket(stream: Stream) -> AsyncIterator[socket.socket]:
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        far.setblocking(False)
        copying = asyncio.create_task(splice(stream, far))
        try:
            yield near
            near.close()
            await asyncio.wait([copying], timeout=_LINGER_S)
        finally:
            await cancel([copying])


async def splice(stream: Stream, plain: socket.socket) -> None:
    """Copy both ways until either ends, and then end the other."""
    loop = asyncio.get_running_loop()

    async def inward() -> None:
        while data := await stream.read():
            try:
                await loop.sock_sendall(plain, data)
            except OSError:
                return await asyncio.sleep(_LINGER_S)

    async def outward() -> None:
        with suppress(ConnectionResetError):
            while data := await loop.sock_recv(plain, CHUNK_BYTES):
                await stream.write(data)

    try:
        with suppress(OSError):
            await race(inward(), outward())
    finally:
        with suppress(OSError):
            plain.shutdown(socket.SHUT_RDWR)
    with suppress(OSError):
        async with asyncio.timeout(_LINGER_S):
            await stream.finish()
