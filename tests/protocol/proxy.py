"""A TCP proxy on loopback that can misbehave as networks do."""

import asyncio
from contextlib import suppress

from wardmesh.protocol.tasks import cancel, race


class Proxy:
    """`mode` is "pass", "hang up", "mute" or "http". Leaving "pass" kills open connections without a word."""

    def __init__(self, target=None, mode="pass", bytes_per_s=None):
        self.target, self.mode, self.bytes_per_s = target, mode, bytes_per_s
        self.accepted = 0
        self._era, self._tasks = 0, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.listen = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        await cancel(self._tasks)

    def switch(self, mode):
        self.mode, self._era = mode, self._era + 1

    def _accept(self, reader, writer):
        self.accepted += 1
        task = asyncio.create_task(self._serve(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _serve(self, reader, writer):
        with suppress(OSError):
            if self.mode == "http":
                writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            if self.mode in ("mute", "http"):
                await reader.read()
            elif self.mode == "pass":
                era = self._era
                far_reader, far_writer = await asyncio.open_connection(*self.target)
                try:
                    await race(self._pump(reader, far_writer, era), self._pump(far_reader, writer, era))
                finally:
                    far_writer.close()

    async def _pump(self, reader, writer, era):
        while (data := await reader.read(16 << 10)) and not writer.is_closing():
            if era == self._era:
                writer.write(data)
                await writer.drain()
            if self.bytes_per_s:
                await asyncio.sleep(len(data) / self.bytes_per_s)
