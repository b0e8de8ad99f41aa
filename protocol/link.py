"""This node's connection to one broker. It never gives up, and starts each connection from scratch."""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from wardmesh.protocol import tls
from wardmesh.protocol.causes import Failure, Stage, explain
from wardmesh.protocol.client import Client
from wardmesh.protocol.errors import Dropped
from wardmesh.protocol.identity import Identity
from wardmesh.protocol.names import Address
from wardmesh.protocol.pacing import Allowance, SparseLog
from wardmesh.protocol.roster import Roster
from wardmesh.protocol.tasks import race

FIRST_RETRY_S, LONGEST_RETRY_S = 0.05, 1.5
FIRST_PATIENCE_S = 3.0
QUIET_OUTAGE_S = 5.0
"""A peer that is only starting or restarting is not worth a warning."""
SLOW_UPLINK_BYTES_PER_S = 75_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Route:
    """What a link is for. The link connects anew when this changes."""

    host: str
    address: Address
    keys: tuple[bytes, ...]
    """Ours in use, and those pinned for the host."""
    filters: tuple[str, ...]
    publishes: bool
    """Whether this broker carries our messages."""
    max_packet_bytes: int
    patience_s: float
    """A broker that is silent for this long, even when asked, is taken to be cut off."""


@dataclass(frozen=True)
class Credentials:
    identity: Identity
    roster: Roster
    tls: ssl.SSLContext


@dataclass(frozen=True)
class Owner:
    """What all the links of a node share."""

    credentials: Callable[[], Credentials]
    latest: Mapping[str, bytes]
    """Our own messages, by topic."""
    on_message: Callable[[str, str, bytes], None]
    on_drop: Callable[[str, Dropped], None]
    on_change: Callable[[], None]


class Link:
    def __init__(self, route: Route, owner: Owner) -> None:
        self.route = route
        self.connected = False
        self.failure: Failure | None = None
        self._owner = owner
        self._stage = Stage.DIAL
        self._allowance, self._log = Allowance(), SparseLog(log)
        self._unsent: dict[str, None] = {}
        self._wanted: set[str] = set()
        self._work = asyncio.Event()
        self._uploading_until = 0.0
        self._mute_tries = 0
        self._down_since = time.monotonic()
        self._logged: Failure | None = None

    def publish(self, topic: str) -> None:
        """Send the topic's latest value, after those that already wait."""
        if self.route.publishes:
            self._unsent.pop(topic, None)
            self._unsent[topic] = None
            self._work.set()

    def fetch(self, patterns: Iterable[str]) -> None:
        """Have the broker send its retained values again."""
        self._wanted.update(patterns)
        self._work.set()

    async def run(self) -> None:
        retry_s = FIRST_RETRY_S
        while True:
            started = time.monotonic()
            try:
                await self._connect()
            except Exception as error:  # whatever a broker leads the client to raise, the link goes on
                self._fail(error)
            # Only a connection that lasted resets the wait: a proxy may accept and close for hours.
            if self._stage is Stage.LINKED and time.monotonic() - started > LONGEST_RETRY_S:
                retry_s = FIRST_RETRY_S
            await asyncio.sleep(retry_s * random.uniform(0.5, 1))
            retry_s = min(1.4 * retry_s, LONGEST_RETRY_S)

    async def _connect(self) -> None:
        route, credentials = self.route, self._owner.credentials()
        self._stage = Stage.DIAL
        plain = await tls.dial(route.address)
        self._stage = Stage.HANDSHAKE
        # Tries are mostly short, so that one begun in a partition does not outlast it by much; every
        # fourth is long, so that a peer too busy for a short one is still reached.
        self._mute_tries += 1
        patience_s = FIRST_PATIENCE_S if self._mute_tries % 4 else tls.HANDSHAKE_S
        async with asyncio.timeout(patience_s):
            secured = await tls.secure(plain, credentials.tls, credentials.roster, route.host)
        self._stage = Stage.GREETING
        client = Client(
            secured, credentials.identity.name, route.max_packet_bytes, self._allowance, self._got
        )
        try:
            async with asyncio.timeout(patience_s):
                await client.greet()
            await self._use(client)
        finally:
            client.close()
            self.connected = False

    async def _use(self, client: Client) -> None:
        if self._logged:
            self._logged = None
            log.info("connected to %s at %s", self.route.host, self.route.address)
        self._stage, self.connected, self.failure, self._mute_tries = Stage.LINKED, True, None, 0
        self._owner.on_change()
        # Neither an acknowledgement nor the broker's memory is trusted: all is said again.
        self._unsent = dict.fromkeys(self._owner.latest if self.route.publishes else ())
        self.fetch(self.route.filters)
        raise await race(client.lost, self._write(client), self._watch(client))

    def _got(self, topic: str, payload: bytes) -> None:
        self._owner.on_message(self.route.host, topic, payload)

    async def _write(self, client: Client) -> None:
        while await self._work.wait():
            self._work.clear()
            if self._wanted:
                wanted, self._wanted = self._wanted, set()
                await client.subscribe([(pattern, 0) for pattern in sorted(wanted)])
                if single := wanted.difference(self.route.filters):
                    await client.unsubscribe(sorted(single))  # or each later message could come twice
            while self._unsent:
                del self._unsent[topic := next(iter(self._unsent))]
                if sealed := self._owner.latest.get(topic):
                    slowest = time.monotonic() + len(sealed) / SLOW_UPLINK_BYTES_PER_S
                    self._uploading_until = max(self._uploading_until, slowest)
                    await client.publish(topic, sealed, retain=True)

    async def _watch(self, client: Client) -> None:
        """Notice a dead connection in seconds. MQTT's keepalive must be long enough for a slow upload."""
        patience_s = self.route.patience_s
        while True:
            await asyncio.sleep(max(patience_s / 2 - client.silent_s, patience_s / 20))
            if client.silent_s < patience_s / 2:
                continue
            asked = time.monotonic()
            try:
                # The answer may be stuck behind an upload.
                async with asyncio.timeout(patience_s / 2 + max(0.0, self._uploading_until - asked)):
                    await client.unsubscribe("ping")
                if self._uploading_until > asked and not self._unsent:
                    self._uploading_until = 0.0
            except TimeoutError:
                await asyncio.sleep(patience_s / 20)  # if it was this process that stood still, read first
                if client.silent_s > time.monotonic() - asked:
                    raise

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, Dropped):
            self._owner.on_drop(self.route.host, error)
        identity = self._owner.credentials().identity
        failure = explain(error, self._stage, identity, self.route.host, self.route.address)
        if failure != self.failure:
            self.failure = failure
            self._owner.on_change()
        if self._stage is Stage.LINKED:
            self._down_since = time.monotonic()
        if failure != self._logged and time.monotonic() - self._down_since > QUIET_OUTAGE_S:
            self._logged = failure
            self._log.warn(failure.cause, f"no link to {failure.message}")
