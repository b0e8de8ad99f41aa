"""This node's broker and its links to the others, kept in step with the roster."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from wardmesh.protocol.broker.embedded import Broker, bind_address, listen
from wardmesh.protocol.broker.topics import Acl, readable
from wardmesh.protocol.errors import SetupError
from wardmesh.protocol.exchange.exchange import Exchange
from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.identity.roster import Card, Roster
from wardmesh.protocol.names import Address, Endpoint
from wardmesh.protocol.tasks import cancel
from wardmesh.protocol.transport import tls
from wardmesh.protocol.transport.link import Link, LinkContext, Route
from wardmesh.protocol.transport.proxy import Proxy

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class MeshSettings:
    bind: str | None = None
    """Where the embedded broker listens, in place of the default of `bind_address`."""
    mosquitto: str | None = None
    """Where this node dials its own Mosquitto, which then stands in for the embedded broker."""
    proxy: Proxy | None = None
    heartbeat_s: float = 2.0

    def __post_init__(self) -> None:
        try:
            for address in filter(None, (self.bind, self.mosquitto)):
                Address.parse(address)
        except ValueError as error:
            raise SetupError(str(error)) from None
        if not self.heartbeat_s > 0:
            raise SetupError("the time between heartbeats must be more than zero")


class Connections:
    def __init__(self, exchange: Exchange, settings: MeshSettings, on_change: Callable[[], None]) -> None:
        self._exchange, self._settings, self._on_change = exchange, settings, on_change
        self._context = LinkContext(
            lambda: self._credentials, exchange.latest, self._receive, exchange.drop, on_change
        )
        self._links: dict[str, tuple[Link, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._broker: Broker | None = None
        self._listener: socket.socket | None = None
        self._name = exchange.identity.name
        self._bound = self._bind_address(exchange.roster)
        self.prepare(exchange.identity, exchange.roster)

    def prepare(self, identity: Identity, roster: Roster) -> None:
        """Do the part of an update that can fail, before anything else changes."""
        if self._bind_address(roster) != self._bound:
            raise SetupError("this node's own address has changed; restart it to listen there")
        self._credentials = identity, roster, tls.context(identity, roster, server=False)

    def start(self) -> None:
        if self._bound:
            on_guest = partial(self._receive, self._name)
            self._broker = Broker(self._exchange.identity, self._acl(), on_guest, self._exchange.drop)
            self._listener = listen(self._bound)
            self.spawn(self._broker.serve(self._listener))
            for topic in self._exchange.latest:
                self.publish(topic)
        self._relink()

    async def stop(self) -> None:
        await cancel(self._tasks)
        self._links.clear()
        if self._listener:
            self._listener.close()

    async def update(self) -> None:
        if self._broker:
            self._broker.update(self._exchange.identity, self._acl())
        if self._tasks:
            await cancel(self._relink())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def publish(self, topic: str) -> None:
        if self._broker and topic in self._exchange.latest:
            self._broker.retained.publish(self._name, topic, self._exchange.latest[topic])
        for link, _ in self._links.values():
            link.publish(topic)

    def fetch(self, sender: str, topics: list[str]) -> None:
        for link in self._links_to(sender):
            link.fetch(topics)
        if self._broker:
            for topic, payload in self._broker.retained.payloads(topics):
                self._receive(self._name, topic, payload)

    def reaches(self, member: str) -> bool:
        is_guest = bool(self._broker and self._broker.serves_guest(member))
        return is_guest or any(link.connected for link in self._links_to(member))

    def problem(self, member: str) -> str:
        """Why `member` is not reached."""
        roster = self._exchange.roster
        if not roster.brokers_of(member):
            hosts = " or ".join(roster[member].hosts)
            return f"{member} is hosted by no broker in our roster; add the card of {hosts}"
        failures = filter(None, (link.problem for link in self._links_to(member)))
        return "; ".join(failures) or f"{member} is not connected yet"

    def _links_to(self, member: str) -> list[Link]:
        return [self._links[host][0] for host in self._exchange.roster[member].brokers if host in self._links]

    def _bind_address(self, roster: Roster) -> Address | None:
        card, settings = roster[self._name], self._settings
        return bind_address(card, settings.bind) if card.listen and not settings.mosquitto else None

    def _acl(self) -> Acl:
        return Acl(self._name, self._exchange.roster, self._exchange.terms)

    def _relink(self) -> list[asyncio.Task[None]]:
        """Start the links that are missing. Returns the tasks of those that are no longer wanted."""
        cards = [card for card in self._exchange.roster if card.listen]
        routes = [self._route(card) for card in cards if card.name != self._name or not self._bound]
        stale = [host for host, (link, _) in self._links.items() if link.route not in routes]
        tasks = [self._links.pop(host)[1] for host in stale]
        for route in routes:
            if route.host not in self._links:
                link = Link(route, self._context)
                self._links[route.host] = (link, self.spawn(link.run()))
        return tasks

    def _route(self, host: Card) -> Route:
        exchange = self._exchange
        senders = exchange.roster.carried_by(host.name)
        mosquitto = self._settings.mosquitto if host.name == self._name else None
        proxy = None if mosquitto else self._settings.proxy
        return Route(
            host=host.name,
            endpoint=Endpoint.parse(mosquitto) if mosquitto else host.endpoint,
            proxy=proxy and proxy.towards(host.name),
            keys=(exchange.identity.active.id, *(key.id for key in host.keys)),
            filters=tuple(f for each in senders if each != self._name for f in readable(self._name, each)),
            publishes=self._name in senders,
            max_packet_bytes=exchange.terms.max_packet_bytes,
            timeout_s=max(2.2 * exchange.period_s, 2.0),
        )

    def _receive(self, host: str, topic: str, payload: bytes) -> None:
        self._exchange.receive(host, topic, payload)
        self._on_change()

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a task of the mesh failed", exc_info=error)
