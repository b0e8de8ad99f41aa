"""This node's connection to one broker. It reconnects for ever, and keeps no session state."""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from wardmesh.protocol.errors import Dropped
from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.identity.roster import Roster
from wardmesh.protocol.names import Endpoint
from wardmesh.protocol.rate_limits import CpuLimiter, RateLimitedLog
from wardmesh.protocol.tasks import race, within
from wardmesh.protocol.transport import tls
from wardmesh.protocol.transport.causes import Cause, Failure, Stage, explain
from wardmesh.protocol.transport.client import MqttClient
from wardmesh.protocol.transport.dialer import dial
from wardmesh.protocol.transport.proxy import Proxy

FIRST_RETRY_S, LONGEST_RETRY_S = 0.05, 1.5
LONGEST_WEB_RETRY_S = 10.0
"""Proxies and web servers log each attempt, and may block a client that makes many."""
SHORT_ATTEMPT_S = 3.0
QUIET_OUTAGE_S = 5.0
"""A peer that is only starting or restarting is not worth a warning."""
SLOW_UPLINK_BYTES_PER_S = 75_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Route:
    """A link's settings. The link is replaced when they change."""

    host: str
    endpoint: Endpoint
    proxy: Proxy | None
    keys: tuple[bytes, ...]
    """The ids of our active key and of the keys pinned for the host."""
    filters: tuple[str, ...]
    publishes: bool
    """Whether this broker carries our messages."""
    max_packet_bytes: int
    timeout_s: float
    """A broker that is silent for this long, even after a ping, is taken to be cut off."""


@dataclass(frozen=True)
class LinkContext:
    """What all the links of a node share."""

    credentials: Callable[[], tuple[Identity, Roster, ssl.SSLContext]]
    latest: Mapping[str, bytes]
    """Our own messages, by topic."""
    on_message: Callable[[str, str, bytes], None]
    on_drop: Callable[[str, Dropped], None]
    on_change: Callable[[], None]


class Link:
    def __init__(self, route: Route, context: LinkContext) -> None:
        self.route = route
        self.connected = False
        self._failure: Failure | None = None
        self._context = context
        self._stage = Stage.DIAL
        self._limiter, self._log = CpuLimiter(), RateLimitedLog(log)
        self._unsent: dict[str, None] = {}
        self._wanted: set[str] = set()
        self._to_send, self._to_fetch = asyncio.Event(), asyncio.Event()
        self._uploading_until = 0.0
        self._down_since = time.monotonic()
        self._logged: Cause | None = None

    @property
    def problem(self) -> str | None:
        return self._failure and self._failure.message(self.route.host, self.route.endpoint)

    def publish(self, topic: str) -> None:
        """Send the topic's latest value, after those that already wait."""
        if self.route.publishes:
            self._unsent.pop(topic, None)
            self._unsent[topic] = None
            self._to_send.set()

    def fetch(self, patterns: Iterable[str]) -> None:
        """Have the broker send its retained values again."""
        self._wanted.update(patterns)
        self._to_fetch.set()

    async def run(self) -> None:
        retry_s = FIRST_RETRY_S
        longest_s = LONGEST_WEB_RETRY_S if self.route.proxy or self.route.endpoint.scheme else LONGEST_RETRY_S
        while True:
            started = time.monotonic()
            try:
                async with AsyncExitStack() as tunnels:
                    await self._connect(tunnels)
            except Exception as error:  # a bad broker can make the client raise anything
                self._fail(error)
            # Only a connection that lasted resets the wait: a proxy may accept and close for hours.
            if self._stage is Stage.LINKED and time.monotonic() - started > LONGEST_RETRY_S:
                retry_s = FIRST_RETRY_S
            await asyncio.sleep(retry_s * random.uniform(0.5, 1))
            retry_s = min(1.4 * retry_s, longest_s)

    async def _connect(self, tunnels: AsyncExitStack) -> None:
        identity, roster, context = self._context.credentials()
        secured = await self._handshake(context, roster, tunnels)
        self._stage = Stage.CONNECT
        name, on_message = identity.name, partial(self._context.on_message, self.route.host)
        client = MqttClient(secured, name, self.route.max_packet_bytes, self._limiter, on_message)
        try:
            async with asyncio.timeout(tls.HANDSHAKE_S):
                await client.send_connect()
            await self._use(client)
        finally:
            client.close()
            self.connected = False

    async def _handshake(
        self, context: ssl.SSLContext, roster: Roster, tunnels: AsyncExitStack
    ) -> ssl.SSLSocket:
        """The first attempt is long, for a busy broker. Short ones run beside it, in case it is stuck."""
        attempts: list[asyncio.Task[ssl.SSLSocket]] = []
        try:
            async with asyncio.timeout(tls.HANDSHAKE_S):
                while True:
                    self._stage = Stage.DIAL
                    dialled = dial(self.route.endpoint, self.route.proxy, self._limiter)
                    plain = await tunnels.enter_async_context(dialled)
                    self._stage = Stage.HANDSHAKE
                    handshake = tls.handshake(plain, context, roster, self.route.host)
                    attempts.append(asyncio.create_task(handshake))
                    any_done = asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
                    if await _answered(any_done, SHORT_ATTEMPT_S):
                        attempts.remove(first := next(attempt for attempt in attempts if attempt.done()))
                        return first.result()
                    self._fail(TimeoutError())
                    if len(attempts) > 1:
                        _abandon(attempts.pop())
        finally:
            for attempt in attempts:
                _abandon(attempt)

    async def _use(self, client: MqttClient) -> None:
        if self._logged:
            self._logged = None
            log.info("connected to %s at %s", self.route.host, self.route.endpoint)
        self._stage, self.connected, self._failure = Stage.LINKED, True, None
        self._context.on_change()
        # Neither an acknowledgement nor the broker's memory is trusted, so everything is published again.
        self._unsent = dict.fromkeys(self._context.latest if self.route.publishes else ())
        self._to_send.set()
        self.fetch(self.route.filters)
        raise await race(client.lost, self._subscribe(client), self._write(client), self._watch(client))

    async def _subscribe(self, client: MqttClient) -> None:
        while await self._to_fetch.wait():
            self._to_fetch.clear()
            wanted, self._wanted = self._wanted, set()
            if wanted:
                await _answered(client.subscribe([(f, 0) for f in sorted(wanted)]), self.route.timeout_s)
            # A fetched topic overlaps the standing filters, and its messages could otherwise come twice.
            if fetched := sorted(wanted.difference(self.route.filters)):
                await _answered(client.unsubscribe(fetched), self.route.timeout_s)

    async def _write(self, client: MqttClient) -> None:
        while await self._to_send.wait():
            self._to_send.clear()
            while self._unsent:
                del self._unsent[topic := next(iter(self._unsent))]
                if (sealed := self._context.latest.get(topic)) is not None:
                    slowest = time.monotonic() + len(sealed) / SLOW_UPLINK_BYTES_PER_S
                    self._uploading_until = max(self._uploading_until, slowest)
                    await client.publish(topic, sealed, retain=True)

    async def _watch(self, client: MqttClient) -> None:
        """Notice a dead connection in seconds. MQTT's keepalive must be long enough for a slow upload."""
        quiet_s, answer_s = 0.6 * self.route.timeout_s, 0.4 * self.route.timeout_s
        while True:
            await asyncio.sleep(max(quiet_s - client.silent_s, 0.05))
            asked, uploading_until = time.monotonic(), self._uploading_until
            if client.silent_s < quiet_s and uploading_until < asked + answer_s:
                continue
            # UNSUBSCRIBE serves as a ping. It queues behind an upload, so its answer shows that is over.
            if await _answered(client.unsubscribe("ping"), max(answer_s, uploading_until - asked)):
                if self._uploading_until == uploading_until:
                    self._uploading_until = 0.0
            elif client.silent_s > time.monotonic() - asked:
                raise TimeoutError

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, Dropped):
            self._context.on_drop(self.route.host, error)
        identity, *_ = self._context.credentials()
        failure = explain(error, self._stage, identity)
        if failure != self._failure:
            self._failure = failure
            self._context.on_change()
        if self._stage is Stage.LINKED:
            self._down_since = time.monotonic()
        if failure.cause != self._logged and time.monotonic() - self._down_since > QUIET_OUTAGE_S:
            self._logged = failure.cause
            self._log.warn(failure.cause, f"no link to {self.problem}")


async def _answered(request: Awaitable[object], timeout_s: float) -> bool:
    """Whether the broker answered. A Mosquitto whose queue is full obeys a request and drops the answer."""
    try:
        await within(timeout_s, request)
    except TimeoutError:
        return False
    return True


def _abandon(attempt: asyncio.Task[ssl.SSLSocket]) -> None:
    if not attempt.cancel() and not attempt.exception():
        attempt.result().close()
