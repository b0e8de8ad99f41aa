"""MLLP: each message stands between the bytes 0x0B and 0x1C 0x0D, and TCP may split it anywhere."""

import asyncio
import re
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from wardmesh.streams.ehr.hl7.message import MAX_MESSAGE_BYTES, PADDING
from wardmesh.streams.ehr.settings import Hl7Settings
from wardmesh.streams.errors import InputError

START, END = b"\x0b", b"\x1c"
MOST_CONNECTIONS = 32
FRAME_S = 60.0
"""How long a sender may fall silent within a message, or leave an answer unread."""
_READ_BYTES = 1 << 16
_HTTP = re.compile(rb"[A-Z]{3,7} /")

Answer = Callable[[list[bytes]], Awaitable[list[bytes] | None]]
"""From messages to their acknowledgements. None hangs up, so that the sender keeps them and tries again."""


def framed(message: bytes) -> bytes:
    return START + message + END + b"\r"


class Frames:
    """One connection's bytes as messages. Of an oversize one, only enough is kept to show that it is."""

    def __init__(self) -> None:
        self._partial = bytearray()

    @property
    def within_message(self) -> bool:
        return bool(self._partial)

    def feed(self, data: bytes) -> list[bytes]:
        *ended, rest = data.split(END)
        messages = []
        for each in ended:
            self._add(each)
            messages.append(bytes(self._partial.removeprefix(START)))
            self._partial.clear()
        self._add(rest)
        return messages

    def _add(self, data: bytes) -> None:
        # A new start gives up on what came before it, which was never answered and so will come again.
        if (start := data.rfind(START)) >= 0:
            self._partial.clear()
        data = data[start:] if start >= 0 else data if self._partial else data.lstrip(PADDING)
        self._partial += data[: MAX_MESSAGE_BYTES + 2 - len(self._partial)]


def tls_of(settings: Hl7Settings, folder: Path) -> ssl.SSLContext | None:
    if not (settings.certificate and settings.key and settings.senders):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # so that one sender's certificate can be listed
    try:
        context.load_cert_chain(folder / settings.certificate, folder / settings.key, password="")
        context.load_verify_locations(folder / settings.senders)
    except OSError as error:
        raise InputError(
            f"cannot use {settings.certificate}, {settings.key} and {settings.senders} ({error.strerror}); "
            "name PEM files, and a key without a password"
        ) from None
    return context


class MllpListener:
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._connections: dict[asyncio.StreamWriter, None] = {}
        """The one that has been silent longest comes first."""
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(
        self, address: tuple[str, int], tls: ssl.SSLContext | None, listening: Callable[[], None]
    ) -> None:
        """Until cancelled, or until `answer` raises."""
        server = await asyncio.start_server(self._converse, *address, ssl=tls)
        try:
            listening()
            await self._failure
        finally:
            server.close()
            for writer in list(self._connections):
                writer.transport.abort()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A sender that has died leaves its connection open, so a new one must be able to take its place.
        if len(self._connections) >= MOST_CONNECTIONS:
            oldest = next(iter(self._connections))
            del self._connections[oldest]
            oldest.transport.abort()
        self._connections[writer] = None
        try:
            with suppress(OSError, asyncio.CancelledError):
                await self._exchange(reader, writer)
        except Exception as error:
            if not self._failure.done():
                self._failure.set_exception(error)
        finally:
            self._connections.pop(writer, None)
            writer.close()

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        frames, data = Frames(), await reader.read(_READ_BYTES)
        if _HTTP.match(data):  # Any web page can have a browser post to a port on loopback.
            return
        while data and not writer.is_closing():
            self._connections[writer] = self._connections.pop(writer, None)
            if messages := frames.feed(data):
                if (answers := await self._answer(messages)) is None or writer.is_closing():
                    return
                writer.write(b"".join(map(framed, answers)))
                async with asyncio.timeout(FRAME_S):
                    await writer.drain()
            async with asyncio.timeout(FRAME_S if frames.within_message else None):
                data = await reader.read(_READ_BYTES)
