"""WebSockets in front of Mosquitto. Its own would carry bare MQTT, which a web server could read."""

import asyncio
import socket
from contextlib import suppress

from wardmesh.protocol.broker.embedded import MAX_HANDSHAKES
from wardmesh.protocol.names import Address
from wardmesh.protocol.rate_limits import CpuLimiter
from wardmesh.protocol.tasks import cancel
from wardmesh.protocol.transport import tls, tunnel, websocket

MAX_CONNECTIONS = 3 * MAX_HANDSHAKES
"""Each takes two descriptors, of the usual 1,024."""


async def serve_gateway(listener: socket.socket, broker: Address) -> None:
    """Until cancelled. Like the embedded broker, it also lets bare TLS through."""
    tasks: set[asyncio.Task[None]] = set()
    with listener:
        try:
            while True:
                try:
                    accepted, origin = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:
                    await asyncio.sleep(0.1)
                    continue
                if len(tasks) >= MAX_CONNECTIONS:
                    accepted.close()
                    continue
                tasks.add(task := asyncio.create_task(_pass_on(accepted, origin[0], broker)))
                task.add_done_callback(tasks.discard)
        finally:
            await cancel(tasks)


async def _pass_on(accepted: socket.socket, origin: str, broker: Address) -> None:
    with accepted, suppress(OSError):
        bare = await websocket.starts_tls(accepted)
        async with tunnel.opened(accepted) as outer:
            with await tls.dial(broker) as inner:
                stream = outer if bare else (await websocket.accept(outer, origin, CpuLimiter().charge))[0]
                await tunnel.splice(stream, inner)
