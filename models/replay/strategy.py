"""The default strategy: members broadcast private generators, and each teaches its own DSN by replay."""

from collections.abc import Mapping
from dataclasses import astuple

import numpy as np
from pydantic import Field

from wardmesh.models.classifier import Model, State
from wardmesh.models.encoding import Encoding
from wardmesh.models.privacy.noise import discrete_gaussian, simulated
from wardmesh.models.replay import strangers
from wardmesh.models.replay.columns import encoding_of, pieces, recorded
from wardmesh.models.replay.consensus import Consensus, TrackRecord
from wardmesh.models.replay.generator import Generator
from wardmesh.models.replay.knobs import K
from wardmesh.models.replay.linear import indicators
from wardmesh.models.replay.local import Local, lesson_rows
from wardmesh.models.replay.peer import Peer
from wardmesh.models.replay.release import ReleaseBuilder
from wardmesh.models.replay.student import Student
from wardmesh.models.strategy import (
    RELEASE,
    RELEASED,
    Context,
    Effects,
    Message,
    Rejected,
    Send,
    Strategy,
    Window,
)
from wardmesh.streams.documents import Document, validate
from wardmesh.streams.errors import InputError
from wardmesh.streams.records import Records, translate
from wardmesh.streams.schema import Schema

_PEER = "peer:"


class Settings(Document):
    synthetic_share: float = Field(0.75, ge=0, le=0.95)
    """The share of generated rows among those that a hospital's DSN trains on."""
    replay: bool = True
    """False forgets everything before each batch, which shows what memory is worth."""
    peers: bool = True
    """False ignores the peers' releases, which shows what they are worth."""


class Replay(Strategy):
    name = "replay"
    private = True
    discloses = "Members see the weights of a generator that is fitted only to noised sums over its records."
    keeps = "A record is deleted once it has been learned and its window has closed."

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings = validate(Settings, context.settings, "the settings of strategy 'replay'")
        self._served = Encoding(context.schema)
        self._encoding = Encoding(recorded(context.schema, context.absent))
        self._builder = ReleaseBuilder(
            context.schema,
            context.absent,
            context.budget.rho_per_release if context.budget else None,
            simulated(context.simulated_noise) if context.simulated_noise else discrete_gaussian,
        )
        self._local = Local(self._encoding, context.seed)
        self._peers: dict[str, Peer] = {}
        self._tracks: dict[str, TrackRecord] = {}
        self._mesh_track = TrackRecord()
        self._mesh: Student | None = None
        """Only while some peer's patients are strange. Else the mesh DSN is the alone one with the advice added."""
        self._consensus: Consensus | None = None
        self._model: Model | None = None
        self._stale = False
        self._events = 0

    def learn(self, batch: Records) -> Effects:
        rng = self._rng()
        if not self._settings.replay:
            self._local, self._mesh = Local(self._encoding, self.context.seed), None
        # Shuffled, so that a large batch's pieces are alike even if its file was sorted.
        for piece in pieces([batch[rng.permutation(len(batch))]], self.context.schema, self._encoding):
            self._score_advice(piece)
            self._local.learn(piece)
            self._consensus = None
        newest = batch.values[rng.permutation(len(batch))[: 2 * lesson_rows(self._encoding)]]
        newest = translate(newest, self.context.schema, self._encoding.schema)
        self._local.teach(newest, self._settings.synthetic_share, rng)
        self._stale = True
        return ()

    def close_window(self, window: Window) -> Effects:
        return [Send(RELEASE, self._builder.build(window))]

    def receive(self, message: Message) -> Effects:
        if message.kind != RELEASE:
            raise Rejected("this strategy sends only releases")
        peer = Peer(Generator.from_body(message.body, self.context.schema), self._encoding)
        held = self._peers.get(message.sender)
        if held is None or held.digest != peer.digest:
            self._peers[message.sender] = peer
            self._consensus, self._stale = None, True
        return ()

    def change_members(self, members: tuple[str, ...]) -> Effects:
        for name in self._peers.keys() - set(members):
            del self._peers[name]
            self._tracks.pop(name, None)
            self._mesh, self._mesh_track, self._consensus, self._stale = None, TrackRecord(), None, True
        return ()

    def settle(self) -> None:
        if not self._stale:
            return
        self._stale = False
        local, consensus, rng = self._local, self._consult(), self._rng()
        if not (local.memory.records or consensus.opinions or self._model):
            return
        advice = consensus.advice * self._mesh_track.trust
        generators = {name: peer.generator for name, peer in self._peers.items()}
        lessons = strangers.lessons(local, consensus, generators, advice, rng)
        mesh = ((lessons and self._mesh) or local.student).given(local.student.linear + advice)
        if lessons:
            mesh = mesh.taught(lessons, K.msteps, rng)
        self._mesh = mesh if lessons else None
        self._model = Model(mesh.dsn.under(self._served), local.student.dsn.under(self._served))

    def model(self) -> Model | None:
        return self._model

    def window_periods(self) -> int:
        return self._builder.periods()

    def peer_weights(self) -> Mapping[str, float]:
        shares = self._consult().shares(self._local.memory.belief)
        return {name: shares.get(name, 0.0) * self._mesh_track.trust for name in self._peers}

    def sample(self, member: str, rows: int, rng: np.random.Generator) -> Records:
        generators = {name: peer.generator for name, peer in self._peers.items()}
        generator = {**generators, self.context.name: self._builder.generator}.get(member)
        if generator is None or not generator.worth.any():
            raise InputError(
                f"there is no generator from {member!r} yet; wait for a release with enough records"
            )
        drawn = generator.sample(rows, rng)
        return Records(translate(drawn.values, generator.encoding.schema, self.context.schema), drawn.labels)

    def state(self) -> dict[str, State]:
        mesh = {
            "student": self._mesh and self._mesh.state(),
            "track": list(astuple(self._mesh_track)),
            "tracks": {name: list(astuple(track)) for name, track in self._tracks.items()},
            "stale": self._stale,
            "events": self._events,
        }
        peers = {_PEER + name: peer.generator.body() for name, peer in self._peers.items()}
        return {RELEASED: self._builder.state(), "local": self._local.state(), "mesh": mesh, **peers}

    def restore(self, state: Mapping[str, State], schema: Schema) -> None:
        self._builder.restore(state[RELEASED])
        self._local.restore(state["local"])
        self._peers = {
            part.removeprefix(_PEER): Peer(Generator.from_body(body, schema), self._encoding)
            for part, body in state.items()
            if part.startswith(_PEER)
        }
        mesh, before = state["mesh"], encoding_of(state["local"]["columns"])
        self._mesh = mesh["student"] and Student.from_state(mesh["student"], before, self._encoding)
        self._mesh_track = TrackRecord(*mesh["track"])
        self._tracks = {name: TrackRecord(*track) for name, track in mesh["tracks"].items()}
        self._events, self._consensus, self._stale = mesh["events"], None, True

    def _rng(self) -> np.random.Generator:
        self._events += 1
        return np.random.default_rng([self.context.seed, self._events])

    def _consult(self) -> Consensus:
        if self._consensus is None:
            heard = sorted(self._peers.items()) if self._settings.peers else []
            evidence = {name: peer.evidence for name, peer in heard if peer.generator.worth.any()}
            self._consensus = Consensus.of(self._local.memory.belief, evidence, self._tracks)
        return self._consensus

    def _score_advice(self, batch: Records) -> None:
        """See how each peer's advice, and all of it together, does on patients that nobody has learned from."""
        consensus, memory = self._consult(), self._local.memory
        if not consensus.opinions:
            return
        features = self._encoding.features(batch.values)
        exam = features, memory.scores(features), indicators(batch.labels, memory.expansion.outputs)
        self._mesh_track = self._mesh_track.after(consensus.advice, *exam)
        for name, opinion in consensus.opinions.items():
            self._tracks[name] = self._tracks.get(name, TrackRecord()).after(opinion.advice, *exam)
