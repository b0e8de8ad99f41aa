"""The mesh DSN: the alone DSN's scores + trust * the peers' advice, then trained on any covariate shift.

The advice is one change of weights for everybody. For patients unlike its own, such as children at a hospital
for adults, a hospital does better to follow the peer that knows them. Its samples x teach the DSN the scores

    ours(x) + sigmoid(2 d(x) - _SHIFTED) (theirs(x) - ours(x))

where d is the linear discriminant (Fisher 1936) from our patients to the peer's, in our standard deviations.
"""

import numpy as np

from wardmesh.models.classifier import State
from wardmesh.models.dsn import DSN
from wardmesh.models.dsn_training import Lesson
from wardmesh.models.encoding import Encoding, Floats
from wardmesh.models.glm.curvature import Posterior
from wardmesh.models.glm.logistic import indicators, scores_of
from wardmesh.models.glm.prior import Prior
from wardmesh.models.strategies.replay.local.learner import LocalLearner, Student, lesson_rows, soft_lesson
from wardmesh.models.strategies.replay.local.memory import LocalMemory, MainEffects
from wardmesh.models.strategies.replay.peers.evidence import PeerLikelihood, PeerRelease
from wardmesh.models.strategies.replay.peers.weighting import Consensus, TrackRecord
from wardmesh.models.strategies.replay.release.generator import Generator
from wardmesh.streams.records import Records, translate

_STEPS = 80  # of training, and twice as many from the alone DSN; tuned
_MAX_TEACHERS = 8  # bounds the time that training takes
_OWN_ADVICE = 0.5
"""The share of the advice that our own patients get under covariate shift. Half keeps three quarters of the
gain if the advice suits them, and does no harm unless it is four times too strong."""
# The rest are tuned.
_SHIFTED = 2.0  # the Mahalanobis distance between our mean patient and a peer's that counts as a shift
_NOISE_DISTANCE = 8.0  # noise adds up to this, times features over records, to that distance's square
_DIFFERENCE_PRECISION = 30.0  # of the prior on how a weight differs for a peer's patients
_LEAST_SHARE = 0.01  # of a peer that may teach
_PEER_EMPHASIS = 4  # on a peer's lesson over its share, and the most that all weigh against our own lesson


class Ensemble:
    """The peers' releases. The mesh DSN can be rebuilt from them, so a revoked peer leaves no trace."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self.peers: dict[str, PeerRelease] = {}
        self._tracks: dict[str, TrackRecord] = {}
        self._joint_track = TrackRecord()
        self._student: Student | None = None
        """Only under covariate shift. Otherwise the advice is added to the alone DSN."""
        self.training_due = False
        self._cached: tuple[LocalMemory, Consensus] | None = None

    def add(self, name: str, generator: Generator) -> bool:
        """Hold a peer's latest generator, and say whether it differs from the last."""
        peer, held = PeerRelease(generator, self._encoding), self.peers.get(name)
        if held and held.digest == peer.digest:
            return False
        self.peers[name], self._cached, self.training_due = peer, None, True
        return True

    def remove(self, name: str) -> None:
        self.peers.pop(name, None)
        if self._tracks.pop(name, None):
            self._joint_track = TrackRecord()
        self._student, self._cached, self.training_due = None, None, True

    def reset(self) -> None:
        """Drop all that was worked out from the local memory, and keep the peers' generators."""
        self._tracks, self._joint_track, self._student, self.training_due = {}, TrackRecord(), None, True

    def score(self, memory: LocalMemory, batch: Records) -> None:
        """See how each peer's advice, and all of it together, does on patients not yet learned."""
        consensus = self._consensus(memory)
        if not consensus.opinions:
            return
        features = self._encoding.features(batch.values)
        unseen = features, memory.scores(features), indicators(batch.labels, memory.expansion.outputs)
        self._joint_track = self._joint_track.after(consensus.advice, *unseen)
        for name, opinion in consensus.opinions.items():
            self._tracks[name] = self._tracks.get(name, TrackRecord()).after(opinion.advice, *unseen)

    def dsn(self, local: LocalLearner, rng: np.random.Generator) -> DSN:
        advice = self._consensus(local.memory).advice * self._trust(local.memory)
        linear = local.student.linear + advice
        if self.training_due:
            lessons = self._shift_lessons(local, advice, rng)
            start = (self._student or local.student).with_linear(linear)
            steps = _STEPS if self._student else 2 * _STEPS
            self._student, self.training_due = start.trained(lessons, steps, rng) if lessons else None, False
        return (self._student or local.student).with_linear(linear).dsn

    def weights(self, memory: LocalMemory) -> dict[str, float]:
        shares = self._consensus(memory).shares
        return {name: shares.get(name, 0.0) * self._trust(memory) for name in self.peers}

    def _trust(self, memory: LocalMemory) -> float:
        return (self._joint_track + self._consensus(memory).expected).trust

    def _consensus(self, memory: LocalMemory) -> Consensus:
        if self._cached is None or self._cached[0] is not memory:
            peers = sorted(self.peers.items())
            likelihoods = {name: peer.likelihood for name, peer in peers if peer.generator.trained}
            self._cached = memory, Consensus.of(memory.main_effects, likelihoods, self._tracks)
        return self._cached[1]

    def _shift_lessons(self, local: LocalLearner, advice: Floats, rng: np.random.Generator) -> list[Lesson]:
        """Our own and the peers' samples with soft labels; none if no peer's patients differ from ours."""
        memory, encoding, consensus = local.memory, self._encoding, self._consensus(local.memory)
        shares, discriminants, distances = consensus.shares, {}, {}
        heeded = {name: consensus.opinions[name].likelihood for name in shares if shares[name] > _LEAST_SHARE}
        for name, likelihood in heeded.items():
            discriminants[name], distances[name] = _discriminant(memory.main_effects, likelihood)
        if not any(_is_shifted(distances[name], likelihood) for name, likelihood in heeded.items()):
            return []
        teachers = sorted(heeded, key=lambda name: -distances[name] * shares[name])[:_MAX_TEACHERS]
        rows, own_share = lesson_rows(encoding) // 2, 1 - sum(shares.values()) + 1e-6
        common = memory.main_effects.weights + advice
        prior = Prior.independent(np.full(encoding.width, _DIFFERENCE_PRECISION, np.float32))
        values = local.rows.sample(2 * rows, rng)
        features = encoding.features(values)
        found = [soft_lesson(values, memory.scores(features) + scores_of(_OWN_ADVICE * advice, features), 1)]
        for name in teachers:
            generator = self.peers[name].generator
            values = translate(generator.rows.sample(rows, rng), generator.encoding.schema, encoding.schema)
            features = encoding.features(values)
            difference = Posterior(heeded[name].curvature, prior).solve(heeded[name].gradient(common))
            theirs = scores_of(common + difference, features)
            ours = memory.scores(features) + scores_of(advice, features)
            shifted = 0.5 + 0.5 * np.tanh(scores_of(discriminants[name], features) - _SHIFTED / 2)
            share = min(1, _PEER_EMPHASIS / len(teachers), _PEER_EMPHASIS * shares[name] / own_share)
            found.append(soft_lesson(values, ours + shifted * (theirs - ours), share))
        return found

    def state(self) -> State:
        return {
            "student": self._student and self._student.state(),
            "lesson_due": self.training_due,
            "joint_track": self._joint_track.state(),
            "tracks": {name: track.state() for name, track in self._tracks.items()},
        }

    def restore(self, state: State, before: Encoding) -> None:
        self._student = state["student"] and Student.from_state(state["student"], before, self._encoding)
        self.training_due, self._joint_track = state["lesson_due"], TrackRecord(*state["joint_track"])
        self._tracks = {name: TrackRecord(*track) for name, track in state["tracks"].items()}


def _is_shifted(distance: float, theirs: PeerLikelihood) -> bool:
    """Noise alone puts a generator's mean patient far off, where it has many features and few records."""
    return distance**2 > _SHIFTED**2 + _NOISE_DISTANCE * len(theirs.known) / theirs.records


def _discriminant(ours: MainEffects, theirs: PeerLikelihood) -> tuple[Floats, float]:
    """The weights of d, and its value at the peer's mean patient, which is the Mahalanobis distance."""
    mass, difference = ours.curvature.mass[:, None], theirs.curvature.mean - ours.curvature.mean
    weights = mass / mass.sum() * mass * ours.posterior.solve(np.pad(difference, ((0, 0), (1, 0))))
    distance = float(np.sqrt(abs((weights[:, 1:] * difference).sum())))
    return weights.sum(axis=0, keepdims=True) / (distance + 1e-6), distance
