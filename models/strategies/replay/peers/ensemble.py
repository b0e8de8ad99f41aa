"""The mesh DSN: the alone DSN's scores + trust * the peers' advice, then trained on any covariate shift.

The advice is one change of weights for everybody. For patients unlike its own, such as children at a hospital
for adults, a hospital does better to follow the peer that knows them. Its samples x teach the DSN the scores

    ours(x) + sigmoid(2 d(x) - _SHIFTED) (theirs(x) - ours(x))

where d is the linear discriminant (Fisher 1936) from our patients to the peer's, in our standard deviations.
"""

import numpy as np

from wardmesh.models.case_mix import ALL_MEMBERS
from wardmesh.models.classifier import State
from wardmesh.models.dsn import DSN
from wardmesh.models.dsn_training import Lesson
from wardmesh.models.encoding import Encoding, Floats
from wardmesh.models.glm.curvature import Posterior
from wardmesh.models.glm.logistic import indicators, scores_of, zero_weights
from wardmesh.models.glm.prior import Prior
from wardmesh.models.strategies.replay.local.learner import LocalLearner, Student, lesson_rows, soft_lesson
from wardmesh.models.strategies.replay.local.memory import LocalMemory, MainEffects
from wardmesh.models.strategies.replay.peers.evidence import Evidence, Panel, PeerRelease, pooled_shares
from wardmesh.models.strategies.replay.peers.interactions import interaction_advice
from wardmesh.models.strategies.replay.peers.weighting import Consensus, TrackRecord
from wardmesh.models.strategies.replay.release.release import Release
from wardmesh.models.strategies.replay.release.shares import Shares
from wardmesh.streams.records import Records

_STEPS = 80  # of training, and twice as many from the alone DSN, which brings it within 0.001 of its lessons
_MAX_TEACHERS, _LEAST_SHARE = 8, 0.01  # of the peers that teach; these bound the time that training takes
_OWN_ADVICE = 0.5
"""The share of the advice that our own patients get under covariate shift. Half keeps three quarters of the
gain if the advice suits them, and does no harm unless it is four times too strong."""
_LEAST_WORTH = 1e-3  # of a peer whose reading is used
_SHIFTED = 3.0  # the Mahalanobis distance that counts as a shift; a small peer's noise alone can give 2
_DIFFERENCE_PRECISION = 30.0  # so a weight differs for a peer's patients by about half of a usual weight
_PEER_EMPHASIS = 4  # on a peer's lesson over its share: its patients are those that we have not seen


class Ensemble:
    """The peers' releases. The mesh DSN can be rebuilt from them, so a revoked peer leaves no trace."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self.peers: dict[str, PeerRelease] = {}
        self._track = TrackRecord()
        self._student: Student | None = None
        """Only with interactions or under covariate shift. Otherwise the advice is added to the alone DSN."""
        self.training_due = False
        self._panel: tuple[list[str], Panel] | None = None
        self._cached: tuple[LocalMemory, Consensus] | None = None
        self._gated: tuple[Consensus, Floats | None] | None = None

    @property
    def shares(self) -> Shares | None:
        """Those that the peers have sent, together, which a release of ours may use.

        The joint release is held without our own share of its totals, so it would give that share away.
        """
        sent = [peer for name, peer in sorted(self.peers.items()) if name != ALL_MEMBERS]
        return pooled_shares(sent) if sent else None

    def add(self, name: str, release: Release, members: int = 1) -> bool:
        """Hold a peer's latest release, and say whether it differs from the last."""
        peer, held = PeerRelease(release, self._encoding, members).shared(), self.peers.get(name)
        if held and held.digest == peer.digest:
            return False
        self.peers[name], self._panel, self._cached, self.training_due = peer, None, None, True
        return True

    def remove(self, name: str) -> None:
        if self.peers.pop(name, None):
            self._track = TrackRecord()
        self._student, self._panel, self._cached, self.training_due = None, None, None, True

    def reset(self) -> None:
        """Drop all that was worked out from the local memory, and keep the peers' releases."""
        self._track, self._student, self.training_due = TrackRecord(), None, True

    def score(self, local: LocalLearner, batch: Records) -> None:
        """See how the advice does on patients not yet learned."""
        if consensus := self._consensus(local):
            features, memory = self._encoding.features(batch.values), local.memory
            targets = indicators(batch.labels, memory.expansion.outputs)
            advised = scores_of(consensus.advice, features) + self._interactions(local, consensus, features)
            self._track = self._track.after(advised, memory.scores(features), targets)

    def advice(self, local: LocalLearner) -> Floats:
        """As far as it is trusted."""
        consensus = self._consensus(local)
        return consensus.advice * self._trust(consensus) if consensus else zero_weights(self._encoding)

    def dsn(self, local: LocalLearner, rng: np.random.Generator) -> DSN:
        advice = self.advice(local)
        linear = local.student.linear + advice
        if self.training_due:
            lessons = self._lessons(local, advice, rng)
            start = (self._student or local.student).with_linear(linear)
            steps = _STEPS if self._student else 2 * _STEPS
            self._student, self.training_due = start.trained(lessons, steps, rng) if lessons else None, False
        return (self._student or local.student).with_linear(linear).dsn

    def weights(self, local: LocalLearner) -> dict[str, float]:
        found = dict.fromkeys(self.peers, 0.0)
        if (consensus := self._consensus(local)) and self._panel:
            found |= zip(self._panel[0], (consensus.shares * self._trust(consensus)).tolist(), strict=True)
        return found

    def belief(self, local: LocalLearner, name: str) -> float:
        """How far our own patients bear a release out, from 0 to 1."""
        if (consensus := self._consensus(local)) and self._panel and name in self._panel[0]:
            return float(consensus.credibility[self._panel[0].index(name)]) * self._trust(consensus)
        return 1.0

    def _trust(self, consensus: Consensus) -> float:
        return (self._track + consensus.expected).trust

    def _consensus(self, local: LocalLearner) -> Consensus | None:
        """None until a peer has a reading."""
        if self._panel is None:
            names = sorted(
                name for name, peer in self.peers.items() if peer.release.generator.worth.max() > _LEAST_WORTH
            )
            if not names:
                return None
            self._panel = names, Panel.of([self.peers[name] for name in names])
        if self._cached is None or self._cached[0] is not local.memory:
            ours = local.memory.main_effects
            self._cached = local.memory, Consensus.of(ours, Evidence(self._panel[1], ours, local.shares))
        return self._cached[1]

    def _interactions(self, local: LocalLearner, consensus: Consensus, features: Floats) -> Floats:
        """What the peers' interactions add to the scores of these rows."""
        memory = local.memory
        if self._gated is None or self._gated[0] is not consensus:
            self._gated = consensus, interaction_advice(memory, consensus)
        if (advice := self._gated[1]) is None:
            return np.zeros((len(features), memory.expansion.outputs), np.float32)
        return scores_of(advice, memory.expansion(features, memory.gates))

    def _lessons(self, local: LocalLearner, advice: Floats, rng: np.random.Generator) -> list[Lesson]:
        """Our own and the peers' samples with soft labels; none if the linear advice says it all."""
        memory, encoding, consensus = local.memory, self._encoding, self._consensus(local)
        if not (consensus and memory.records):
            return []
        shares, evidence, ours = consensus.shares, consensus.evidence, memory.main_effects
        discriminants, distances = {}, {}
        for peer in np.flatnonzero(shares > _LEAST_SHARE).tolist():
            discriminants[peer], distances[peer] = _discriminant(ours, evidence.means[peer])
        if max(distances.values(), default=0) < _SHIFTED:
            if not any(peer.release.generator.interactions for peer in evidence.panel.peers):
                return []
            values = local.rows.sample(lesson_rows(encoding), rng)
            features = encoding.features(values)
            gated = self._trust(consensus) * self._interactions(local, consensus, features)
            scores = memory.scores(features) + scores_of(advice, features) + gated
            return [soft_lesson(values, scores, 1)] if gated.any() else []
        teachers = sorted(distances, key=lambda peer: -distances[peer] * shares[peer])[:_MAX_TEACHERS]
        rows, own_share = lesson_rows(encoding) // 2, 1 - float(shares.sum()) + 1e-6
        prior = Prior.independent(np.full(encoding.width, _DIFFERENCE_PRECISION, np.float32))
        values = local.rows.sample(2 * rows, rng)
        features = encoding.features(values)
        found = [soft_lesson(values, memory.scores(features) + scores_of(_OWN_ADVICE * advice, features), 1)]
        for peer in teachers:
            values = evidence.panel.peers[peer].sample(rows, rng)
            features = encoding.features(values)
            alone = evidence.likelihood(consensus.reading * (np.arange(len(shares)) == peer)[:, None])
            difference = Posterior(alone.curvature, prior).solve(alone.gradient - alone.curvature @ advice)
            theirs = scores_of(ours.weights + advice + difference, features)
            advised = memory.scores(features) + scores_of(advice, features)
            shifted = 0.5 + 0.5 * np.tanh(scores_of(discriminants[peer], features) - _SHIFTED / 2)
            share = min(1, _PEER_EMPHASIS / len(teachers), _PEER_EMPHASIS * float(shares[peer]) / own_share)
            found.append(soft_lesson(values, advised + shifted * (theirs - advised), share))
        return found

    def state(self) -> State:
        return {
            "student": self._student and self._student.state(),
            "lesson_due": self.training_due,
            "joint_track": self._track.state(),
        }

    def restore(self, state: State, before: Encoding) -> None:
        self._student = state["student"] and Student.from_state(state["student"], before, self._encoding)
        self.training_due, self._track = state["lesson_due"], TrackRecord(*state["joint_track"])


def _discriminant(ours: MainEffects, mean: Floats) -> tuple[Floats, float]:
    """The weights of d, and its value at the peer's mean patient, which is the Mahalanobis distance."""
    mass, difference = ours.curvature.mass[:, None], mean - ours.curvature.mean
    weights = mass / mass.sum() * mass * ours.posterior.solve(np.pad(difference, ((0, 0), (1, 0))))
    distance = float(np.sqrt(abs((weights[:, 1:] * difference).sum())))
    return weights.sum(axis=0, keepdims=True) / (distance + 1e-6), distance
