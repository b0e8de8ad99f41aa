"""Holds the HTTP port from the start, and loads the web framework only once somebody connects."""

import asyncio
import ipaddress
import socket
from contextlib import suppress
from importlib import import_module

from wardmesh.node.web.access import tokens
from wardmesh.node.web.context import DaemonParts
from wardmesh.protocol.names import Address

RETRY_S = 2.0


class Listener:
    def __init__(self, node: DaemonParts) -> None:
        setup = node.setup()
        self._node = node
        self._settings = setup.config.http
        self._tls = self._settings.tls(setup.folder.config)
        self._tokens = tokens(setup.folder)
        self._socket = self._bind()

    async def serve(self) -> None:
        # Another program on the port raises an alarm, and learning goes on.
        while self._socket is None:
            await asyncio.sleep(RETRY_S)
            self._socket = self._bind()
        with self._socket:
            loop, connected = asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(self._socket.fileno(), connected.set)
            try:
                if not self._node.setup().config.cds:  # A health record waits half a second for its cards.
                    await connected.wait()
            finally:
                loop.remove_reader(self._socket.fileno())
            server = await asyncio.to_thread(import_module, "wardmesh.node.web.server")
            await server.serve(self._node, self._socket, self._tokens, self._tls)

    def _bind(self) -> socket.socket | None:
        live, (host, port) = self._node.live, self._settings.address
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            bound = socket.create_server((host, port), family=family)
        except OSError as error:
            live.http_problem = f"cannot listen on {self._settings.address}: {error.strerror}".split(" (")[0]
            return None
        with suppress(ValueError):
            if ipaddress.ip_address(host).is_unspecified:
                host = next(iter(self._settings.hosts), "localhost")
        live.address = f"{'https' if self._tls else 'http'}://{Address(host, bound.getsockname()[1])}"
        live.http_problem = None
        return bound
