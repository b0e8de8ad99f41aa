"""A subscription on the hospital's own MQTT broker, which acknowledges only what has been stored.

It uses paho directly, since aiomqtt acknowledges each message as it arrives.
"""

import asyncio
import logging
import random
import ssl
import threading
import time
import zlib
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from wardmesh.streams.checked import Checked
from wardmesh.streams.errors import InputError
from wardmesh.streams.schema import Schema
from wardmesh.streams.sources.feed import FeedSettings
from wardmesh.streams.sources.gaps import Gaps
from wardmesh.streams.sources.messages import check_messages

log = logging.getLogger(__name__)

MAX_WAITING_MESSAGES = 2_000
MAX_WAITING_BYTES = 8 << 20
_KEEPALIVE_S = 30
_IDLE_S = 1.0
"""A broker that sends nothing for this long has nothing queued."""
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.1, 10.0
_NEVER_EXPIRES = 0xFFFFFFFF


async def follow(
    settings: FeedSettings,
    client_id: str,
    schema: Schema,
    absent: frozenset[str],
    store: Callable[[Checked], Awaitable[object]],
    *,
    folder: Path = Path(),
    report: Callable[[str | None], None] = lambda trouble: None,
) -> None:
    """Run until cancelled, or until `store` raises; the broker then keeps what was not stored.

    `report` is called with the feed's problem, or None: once subscribed, whenever that changes, and each time
    that a connection fails. State that must survive a restart is kept in `folder`; see `gaps`.
    """
    # A session keeps its old subscriptions, so another topic or schema gets another session.
    suffix = zlib.crc32((schema.identity + settings.topic).encode())
    session = settings.client_id or f"{client_id}-{suffix:08x}"

    async def check_and_store(payloads: list[bytes]) -> None:
        await store(await asyncio.to_thread(check_messages, payloads, schema, absent))

    gaps, connection = Gaps(folder, settings), None
    pause, last_trouble = _FIRST_RETRY_S, None
    while True:
        try:
            try:
                connection = _Connection(settings, session, folder)
            except InputError as error:
                if connection is None:
                    raise
                # A file that is being renewed must not stop a node that is already running.
                raise _ConnectionLost(str(error)) from None
            with closing(connection):
                await connection.open(gaps)
                log.info("feed: following %s on %s:%d", settings.topic, *settings.address)
                pause, last_trouble = _FIRST_RETRY_S, None
                try:
                    await connection.drain(gaps, check_and_store, report)
                finally:
                    gaps.save()
        except _ConnectionLost as lost:
            trouble = "the feed's broker {}:{}: {}".format(*settings.address, lost)
            if trouble != last_trouble:
                log.warning("%s; trying again", last_trouble := trouble)
            report("; also, ".join([trouble, *gaps.problems()]))
        await asyncio.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_RETRY_S)


class _ConnectionLost(Exception):
    """The connection failed or ended."""


class _Client(mqtt.Client):
    """Runs a job of ours on paho's thread. From any other, two threads would write to the socket."""

    job: Callable[[], None] | None = None

    def loop_forever(self, timeout: float = 1.0, retry_first_connection: bool = False) -> MQTTErrorCode:
        job, self.job = self.job, None
        if job:
            job()
            return MQTTErrorCode.MQTT_ERR_SUCCESS
        return super().loop_forever(timeout)


class _Connection:
    """One connection. A message is acknowledged only on its own connection, since packet ids are reused."""

    def __init__(self, settings: FeedSettings, client_id: str, folder: Path) -> None:
        self._settings, self._client = settings, _client(settings, client_id, folder)
        self._changed = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._changed.set)
        self._room = threading.Condition()
        self._waiting: list[mqtt.MQTTMessage] = []
        self._waiting_bytes = 0
        self._resumed: bool | None = None
        """Whether the broker still had our session. None until it has accepted the connection."""
        self._shortened_expiry_s: int | None = None
        self._granted_qos: int | None = None
        asked = settings.session_expiry
        self._expiry_s = _NEVER_EXPIRES if asked is None else int(asked)
        self._ended: str | None = None
        self._client.on_connect = self._on_connect
        self._client.on_subscribe = self._on_subscribe
        self._client.on_message = self._on_message

    async def open(self, gaps: Gaps) -> None:
        self._client.job = self._run
        self._client.loop_start()
        try:
            async with asyncio.timeout(_KEEPALIVE_S):
                await self._until(lambda: self._resumed is not None)
                gaps.connected(resumed=bool(self._resumed), expiry_s=self._shortened_expiry_s)
                await self._until(lambda: self._granted_qos is not None or bool(self._waiting))
        except TimeoutError:
            raise _ConnectionLost("it does not answer") from None
        gaps.subscribed(time.time())

    async def _take(self) -> list[mqtt.MQTTMessage]:
        """All that waits, or nothing if the feed is idle."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_S):
                await self._until(lambda: bool(self._waiting))
        with self._room:
            taken, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._room.notify()
        return taken

    async def drain(
        self,
        gaps: Gaps,
        store: Callable[[list[bytes]], Awaitable[None]],
        report: Callable[[str | None], None],
    ) -> None:
        """Store what comes, until the connection is lost."""
        reported: list[str] | None = None
        while True:
            # Queued messages may come before the answer to the subscription.
            if self._granted_qos is not None:
                gaps.granted(self._granted_qos)
            if (problems := gaps.problems()) != reported:
                report("; also, ".join(reported := problems) or None)
            # Whatever came while the last batch was being stored makes the next.
            asked = time.monotonic()
            messages = await self._take()
            waited_s = time.monotonic() - asked
            if not messages:
                gaps.idle(time.time())
                continue
            await store([bytes(message.payload) for message in messages])
            at_qos_0 = any(message.qos == 0 and message.payload for message in messages)
            # Whether so many messages are unacknowledged that the broker sends no more.
            full = len(messages) + len(self._waiting) >= MAX_WAITING_MESSAGES or not self._has_room()
            gaps.received(len(messages), time.time(), waited_s=waited_s, at_qos_0=at_qos_0, window_full=full)
            for message in messages:
                self._client.ack(message.mid, message.qos)

    def close(self) -> None:
        self._end("closed")
        self._client.disconnect()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._ended:
                raise _ConnectionLost(self._ended)
            await self._changed.wait()
            self._changed.clear()

    def _run(self) -> None:
        options: dict[str, Any] = {}
        if self._settings.protocol == "5":
            options = {"clean_start": False, "properties": Properties(PacketTypes.CONNECT)}  # type: ignore[no-untyped-call]
            options["properties"].SessionExpiryInterval = self._expiry_s
            options["properties"].ReceiveMaximum = MAX_WAITING_MESSAGES
        try:
            self._client.connect(*self._settings.address, _KEEPALIVE_S, **options)
            if not self._ended:
                self._client.loop_forever()
        except Exception as error:  # paho raises many types of error when a peer does not speak MQTT.
            self._end(str(error) or type(error).__name__)
        self._end("the connection was closed")
        # paho closes its sockets when it is collected, which these references would put off.
        self._client.on_connect = self._client.on_subscribe = self._client.on_message = None

    def _end(self, cause: str) -> None:
        with self._room:
            if not self._ended:
                self._ended = cause
                self._room.notify()
                self._wake()

    def _on_connect(
        self, client: mqtt.Client, _: object, flags: mqtt.ConnectFlags, code: ReasonCode, properties: object
    ) -> None:
        if code.is_failure:
            self._end(f"it refused the connection ({code}); check username, password_file and protocol")
            return
        if (expiry_s := getattr(properties, "SessionExpiryInterval", self._expiry_s)) < self._expiry_s:
            self._shortened_expiry_s = expiry_s
        self._resumed = flags.session_present
        if not self._ended:
            self._wake()
        if self._settings.protocol == "5":
            # A retained record is sent on the first subscription only, not again after every outage.
            options = SubscribeOptions(1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB)
            client.subscribe(self._settings.topic, options=options)
        else:
            client.subscribe(self._settings.topic, 1)

    def _on_subscribe(
        self, client: object, _: object, mid: int, codes: list[ReasonCode], *rest: object
    ) -> None:
        if codes[0].is_failure:
            self._end(f"it refused the subscription ({codes[0]}); check the topic and this user's rights")
        elif not self._ended:
            self._granted_qos = codes[0].value
            self._wake()

    def _on_message(self, client: object, _: object, message: mqtt.MQTTMessage) -> None:
        with self._room:
            # Waiting here stops the socket being read, which is the only backpressure on messages at QoS 0.
            self._room.wait_for(lambda: self._ended or self._has_room())
            if not self._ended:
                self._waiting.append(message)
                self._waiting_bytes += len(message.payload)
                if len(self._waiting) == 1:
                    self._wake()

    def _has_room(self) -> bool:
        return len(self._waiting) < MAX_WAITING_MESSAGES and self._waiting_bytes < MAX_WAITING_BYTES


def _client(settings: FeedSettings, client_id: str, folder: Path) -> _Client:
    """Made anew for each connection, so that a renewed certificate or password needs no restart."""
    five = settings.protocol == "5"
    client = _Client(
        CallbackAPIVersion.VERSION2,
        client_id,
        clean_session=None if five else False,
        protocol=mqtt.MQTTv5 if five else mqtt.MQTTv311,
        reconnect_on_failure=False,
        manual_ack=True,
    )
    try:
        if settings.username:
            password = settings.password_file and (folder / settings.password_file).read_text("utf-8-sig")
            client.username_pw_set(settings.username, password.rstrip("\r\n") if password else None)
        if settings.encrypted:
            context = ssl.create_default_context(cafile=settings.ca_file and folder / settings.ca_file)
            # Python 3.13 turns this on. It refuses a CA made as Mosquitto's manual says, for lack of an
            # extension. The chain, its dates and the host name are checked without it.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if settings.cert_file:
                key = settings.key_file and folder / settings.key_file
                context.load_cert_chain(folder / settings.cert_file, key, password="")
            client.tls_set_context(context)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "not UTF-8 text")
        raise InputError(
            f"{folder / 'node.toml'}: feed: a password or certificate file cannot be read ({cause}); "
            "check each path"
        ) from None
    return client
