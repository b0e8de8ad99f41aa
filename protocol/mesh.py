"""The daemon's interface to the other members: publish messages, receive theirs, and see who is alive."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from wardmesh.protocol.connections import Connections, MeshSettings
from wardmesh.protocol.errors import Dropped, Reason, SetupError
from wardmesh.protocol.exchange.delivery import NOTHING, Received
from wardmesh.protocol.exchange.exchange import Exchange
from wardmesh.protocol.exchange.peer import PeerState, PeerTracker
from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.identity.roster import Roster
from wardmesh.protocol.messages.envelope import Terms
from wardmesh.protocol.names import Channel, SignedStamp
from wardmesh.protocol.transport.proxy import Proxy

__all__ = ["Mesh", "MeshSettings", "PeerState", "Proxy", "Received"]


class Mesh:
    """Use it from one event loop, as `async with`, and keep long work off that loop."""

    def __init__(
        self,
        *,
        identity: Identity,
        roster: Roster,
        terms: Terms,
        settings: MeshSettings | None = None,
        held: Mapping[Channel, SignedStamp] | None = None,
        about: Mapping[str, Any] | None = None,
    ) -> None:
        _check_membership(identity, roster)
        settings = settings or MeshSettings()
        self._about, self._receipts_s = about or {}, settings.heartbeat_s
        self._exchange = Exchange(identity, roster, terms, held or {}, settings.heartbeat_s)
        self._exchange.describe(self._about)
        self._heartbeat_due, self._peers_changed = asyncio.Event(), asyncio.Event()
        self._connections = Connections(self._exchange, settings, self._peers_changed.set)
        self._exchange.on_behind = self._connections.fetch
        self._exchange.on_peer_started = self._heartbeat_due.set
        self._reported: list[PeerState] = []

    async def __aenter__(self) -> Self:
        self._connections.start()
        self._connections.spawn(self._send_heartbeats())
        self._connections.spawn(self._tick_receipts())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connections.stop()

    @property
    def dropped(self) -> Counter[str]:
        """How many messages were dropped, by reason."""
        return self._exchange.dropped

    def publish(self, kind: str, to: str | None, sealed: bytes) -> None:
        """Make `sealed` the latest value of a channel. It is sent now, and again on every connect.

        When members or keys change it is sealed again in memory, so the stored bytes never need renewing.
        """
        channel = Channel(self._exchange.identity.name, kind, to)
        if self._exchange.publish(channel, sealed):
            self._connections.publish(channel.topic)

    def retract(self) -> None:
        """Take our messages off the brokers, so that a member who has yet to fetch one cannot."""
        for topic in self._exchange.retract():
            self._connections.publish(topic)

    async def receive(self) -> list[Received]:
        """Wait for messages newer than any received before: the latest of each channel. Safe to cancel."""
        return await self._exchange.deliveries.take()

    def confirm(self, received: Received, *, at_once: bool = False) -> None:
        """Acknowledge a stored message at a later tick. `at_once` reveals how busy this node was."""
        self._exchange.deliveries.decide(received, stored=True, at_once=at_once)
        if at_once:
            self._heartbeat_due.set()

    def reject(self, received: Received, reason: str, *, at_once: bool = False) -> None:
        """Drop a message whose payload is unusable. It is delivered again only if the terms change."""
        self._exchange.deliveries.decide(received, stored=False, at_once=at_once)
        self._exchange.drop(received.sender, Dropped(Reason.REJECTED, repr(reason[:300])))

    async def update(
        self,
        *,
        roster: Roster | None = None,
        terms: Terms | None = None,
        identity: Identity | None = None,
        about: Mapping[str, Any] | None = None,
    ) -> None:
        """Change any of these while running. A member left out of the roster is cut off at once."""
        exchange = self._exchange
        identity, roster = identity or exchange.identity, roster or exchange.roster
        _check_membership(identity, roster)
        self._connections.prepare(identity, roster)
        self._about = self._about if about is None else about
        topics = [*exchange.update(identity, roster, terms or exchange.terms), exchange.describe(self._about)]
        await self._connections.update()
        for topic in topics:
            self._connections.publish(topic)
        self._heartbeat_due.set()
        self._peers_changed.set()

    def peers(self) -> list[PeerState]:
        return [self._state(peer) for peer in self._exchange.peers.values()]

    async def changed(self) -> None:
        """Wait until `peers` differs from when this last returned, in more than its ages and clocks."""
        while True:
            self._peers_changed.clear()
            states = [replace(state, heard_s=None, clock_offset_s=None) for state in self.peers()]
            if states != self._reported:
                self._reported = states
                return
            await asyncio.sleep(self._gap_s)
            await self._peers_changed.wait()

    async def flush(self, timeout_s: float) -> bool:
        """Before stopping, wait until each live peer has confirmed all we sent; False if time ran out."""
        deliveries = self._exchange.deliveries
        deliveries.receipts.acknowledged |= deliveries.held  # no later tick will acknowledge them
        self._connections.publish(self._exchange.heartbeat())
        deadline = time.monotonic() + timeout_s
        while True:
            await asyncio.sleep(0.02)
            done = not any(map(self._awaits_receipt_from, self._exchange.peers.values()))
            if done or time.monotonic() >= deadline:
                return done

    @property
    def _gap_s(self) -> float:
        """The least time between heartbeats, each of which costs every peer a signature check."""
        return min(self._exchange.period_s, max(0.1, 0.03 * len(self._exchange.roster)))

    async def _send_heartbeats(self) -> None:
        while True:
            self._heartbeat_due.clear()
            self._connections.publish(self._exchange.heartbeat())
            self._peers_changed.set()  # a peer may have gone quiet
            await asyncio.sleep(self._gap_s)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._exchange.period_s - self._gap_s):
                    await self._heartbeat_due.wait()

    async def _tick_receipts(self) -> None:
        while True:
            await asyncio.sleep(self._receipts_s)
            if self._exchange.deliveries.receipts.tick():
                self._heartbeat_due.set()

    def _awaits_receipt_from(self, peer: PeerTracker) -> bool:
        # A peer that has only just connected has not yet had time to prove that it is alive.
        reachable = self._connections.reaches(peer.card.name) and peer.heard_at is None
        if peer.mismatch or not (reachable or peer.alive(self._exchange.period_s)):
            return False
        return any(
            peer.holds.get(channel, NOTHING) < stamp
            for channel, stamp in self._exchange.stamps.items()
            if channel.to in (None, peer.card.name)
        )

    def _state(self, peer: PeerTracker) -> PeerState:
        exchange, name = self._exchange, peer.card.name
        connected, alive = self._connections.reaches(name), peer.alive(exchange.period_s)
        problem = peer.mismatch if connected else self._connections.problem(name)
        if connected and not alive and not problem:
            problem = (
                f"{name} has not answered our heartbeats; it is stopped or frozen, cannot reach our broker, "
                "or lacks our current card"
            )
        return PeerState(
            name=name,
            connected=connected,
            heard_s=peer.heard_s(),
            alive=alive,
            problem=problem,
            holds=peer.holds,
            about=peer.about,
            clock_offset_s=peer.clock_offset_s,
            offered=peer.offered,
            pins_our_keys=all(key.id in peer.pins for key in exchange.roster[exchange.identity.name].keys),
        )


def _check_membership(identity: Identity, roster: Roster) -> None:
    if roster.owner(identity.active.der) != identity.name:
        raise SetupError(
            f"{identity.path}: the roster has no card of {identity.name} with this key; add its card"
        )
