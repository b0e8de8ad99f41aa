"""One joint window as one member sees it. Each step has up to four phases:

    question   one member frames it, and the others check it
    share      each sends its masked answer, and deals the secrets of its next masks
    vote       each names the shares that it holds, once
    reveal     after a quorum of like votes, each sends what takes the masks off that set's total

This is the secure sum of Bonawitz et al. (2017) with its round of consistency. Those who contribute to one
step are the maskers of the next. Nothing here waits: `advance` goes as far as messages and time allow.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from wardmesh.models.joint.answers import Answers
from wardmesh.models.joint.dealing import Dealer
from wardmesh.models.joint.messages import Framed, JointMessage, Reveal, Share, Step, Vote, digest
from wardmesh.models.privacy import masking, shamir
from wardmesh.models.privacy.joint import Thresholds
from wardmesh.models.strategy import Query, Rejected

_HOPELESS_AFTER, _VOID_AFTER = 0.1, 2.0
"""In deadlines: when to give up on a phase that too many have gone past, and on any other."""

S = TypeVar("S", bound=Step)


class Position(BaseModel):
    """Its field names are stored keys."""

    model_config = ConfigDict(frozen=True)
    window: bytes
    secret: bytes
    partners: dict[str, bytes]
    colluders: int
    maskers: tuple[str, ...]
    step: int = 0
    phase: str = Share.kind
    """The kind of message that is being waited for."""
    digest: bytes = b""
    """Of this step's question."""
    secrets: tuple[bytes, bytes] | None = None
    """The key and the seed of the next share's masks."""
    contributors: tuple[str, ...] = ()
    faulty: dict[str, str] = {}
    """The partners of which a message had to be dropped, and why."""


class Asked(BaseModel):
    """A question that this member has answered. Its field names are stored keys."""

    model_config = ConfigDict(frozen=True)
    question: Any
    own: Any
    """The share before its masks."""
    total: Any = None
    contributors: int = 0


@dataclass(frozen=True)
class Outgoing:
    body: JointMessage
    query: Query | None = None
    """What a share answers, which must be paid for as it is sent."""


@dataclass(frozen=True)
class Ending:
    why: str | None = None
    """None if the window ran to its end."""
    poisoned: bool = False


@dataclass(eq=False)
class OpenWindow:
    name: str
    position: Position
    answers: Answers
    deadline: float
    """How long a partner that is alive may keep a phase waiting, in seconds."""
    asked: dict[int, Asked] = field(default_factory=dict)
    heard: dict[tuple[str, int, str], Step] = field(default_factory=dict)
    """By kind, step and sender, this member included. Only the steps next to the current one are kept."""
    outgoing: list[Outgoing] = field(default_factory=list)
    dropped: int = 0
    ending: Ending | None = None
    waiting_for: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        at = self.position
        self.thresholds = Thresholds(len(at.partners), at.colluders)
        self._dealer = Dealer(self.name, at.secret, at.window, at.partners, self.thresholds.quorum)
        self._query: Query | None = None
        self._since: float | None = None
        self._waited = 0.0
        self._alive: Collection[str] = ()
        self._gone: Collection[str] = ()
        for _, asked in sorted(self.asked.items()):
            self._query = self.answers.read(asked.question)
            self.answers.paid(self._query)
            if asked.total is not None:
                self.answers.take(self._query, asked.total, asked.contributors, asked.own)
        if not at.digest:
            self._share(None)

    def receive(self, sender: str, body: Step) -> None:
        at, key = self.position, (body.kind, body.step, sender)
        if sender not in at.partners or body.step > at.step + 1:
            raise Rejected(f"its {body.kind} is out of turn")
        # Only a partner's first word counts, or this member could act on two sets of contributors.
        if key in self.heard and digest(self.heard[key]) != digest(body):
            self._blame(sender, f"it sent a second {body.kind} for one question")
            raise Rejected(f"it has sent another {body.kind} for this question")
        if body.step >= at.step:
            self.heard.setdefault(key, body)

    def advance(self, now: float, alive: Collection[str], gone: Callable[[int], Collection[str]]) -> None:
        """`gone` gives the partners that have left this window, or have gone past a step of it."""
        phases = {
            Framed.kind: self._close_question,
            Share.kind: self._close_shares,
            Vote.kind: self._close_votes,
            Reveal.kind: self._close_reveals,
        }
        self._alive, self._since = {*alive, self.name}, now if self._since is None else min(now, self._since)
        while not self.ending:
            self._waited, self._gone = (now - self._since) / self.deadline, gone(self.position.step)
            before = self.position.step, self.position.phase
            phases[self.position.phase]()
            if before == (self.position.step, self.position.phase):
                return
            self._since = now

    def _close_question(self) -> None:
        at, fewest = self.position, self.thresholds.fewest_contributors
        if self.answers.exhausted:
            self.ending = Ending()
            return
        order = sorted(at.maskers, key=at.partners.__getitem__)
        present = [name for name in order if name in self._alive and name not in self._gone]
        # It is the turn of the first who can frame, and of one more after each deadline.
        able = [name for name in present if name not in at.faulty]
        framers = order[: 1 + order.index(able[min(int(self._waited), len(able) - 1)])]
        if len(self._of(Share)) > at.colluders:  # an honest partner has accepted one already
            framers = order
        for name in framers:
            if name == self.name and name in (framers[-1], able[0]) and len(present) >= fewest:
                self._send(Framed(window=at.window, step=at.step, question=self.answers.frame()))
            if framed := self._of(Framed).get(name):
                if framed.question is None:
                    self.ending = Ending()
                    return
                try:
                    query = self.answers.read(framed.question)
                except Rejected as error:
                    if name == self.name:
                        self.ending = Ending(str(error))
                        return
                    self._drop(name, framed, str(error))
                    return self._close_question()
                if len(present) >= fewest:
                    return self._share(query, framed.question)
        absent = set(order) - set(present)
        self._wait(len(order) - len(set(order) & set(self._gone)) >= fewest, absent or framers[-1:])

    def _share(self, query: Query | None, question: object = None) -> None:
        at, thresholds = self.position, self.thresholds
        values = np.empty(0, np.uint64)
        keys = {name: share.dealt.public for name, share in self._dealt().items()}
        noise = query and (query.size, self.answers.variance(query))
        named = digest(at.window, at.step, thresholds.honest, thresholds.quorum, keys, noise, question)
        if query:
            assert at.secrets, "they were dealt with the last share"
            own = self.answers.share(query)
            self.asked[at.step] = Asked(question=question, own=own)
            values = masking.mask(own.astype(np.uint64), self.name, *at.secrets, keys)
        secrets = shamir.new_secret(), shamir.new_secret()
        dealt = self._dealer.deal(at.step + 1, *secrets)
        share = Share(
            window=at.window,
            step=at.step,
            key=at.partners[self.name],
            digest=named,
            values=values,
            dealt=dealt,
        )
        self._query = query
        self._send(share, query)
        self._move(phase=Share.kind, digest=named, secrets=secrets)

    def _close_shares(self) -> None:
        at, shares, fewest = self.position, self._shares(), self.thresholds.fewest_contributors
        missing = set(at.maskers) - shares.keys()
        if len(shares) >= fewest and not self._worth_waiting(missing):
            names = tuple(sorted(shares))
            named = digest([shares[name] for name in names])
            self._send(Vote(window=at.window, step=at.step, contributors=names, digest=named))
            self._move(phase=Vote.kind)
        else:
            self._wait(len(shares) + len(self._may_come(missing)) >= fewest, missing)

    def _close_votes(self) -> None:
        at, votes, shares = self.position, self._of(Vote), self._shares()
        [(agreed, count)] = Counter(votes.values()).most_common(1)
        missing, names = set(at.maskers) - votes.keys(), agreed.contributors
        if count < self.thresholds.quorum:
            hopeful = count + len(self._may_come(missing)) >= self.thresholds.quorum
            return self._wait(hopeful, missing, "the partners did not all get the same shares")
        if self.name not in names:
            self.ending = Ending("the others went on without it")
        elif lacking := set(names) - shares.keys():
            self._wait(self._may_come(lacking) == lacking, lacking)
        # A contributor's vote shows that it holds this step's shares, so the next may replace them.
        elif self._worth_waiting(missing.intersection(names)):
            self._wait(True, missing)
        elif len(set(names)) < self.thresholds.fewest_contributors or (
            agreed != votes[self.name] and agreed.digest != digest([shares[name] for name in names])
        ):
            self.ending = Ending("the others agreed on shares that it did not get")
        elif not at.step:
            self._next_step(names)
        else:
            # Never both of one member's secrets: that is what keeps a late share hidden.
            held = {
                name: self._dealer.held(at.step, name, share.dealt, seed=name in names)
                for name, share in self._dealt().items()
            }
            revealed = {name: share for name, share in held.items() if share}
            self._send(Reveal(window=at.window, step=at.step, shares=revealed))
            self._move(phase=Reveal.kind, contributors=names)

    def _close_reveals(self) -> None:
        at, dealt, quorum = self.position, self._dealt(), self.thresholds.quorum
        reveals = self._reveals() if len(self._of(Reveal)) >= quorum else {}
        held = {name: {h: r.shares[name] for h, r in reveals.items() if name in r.shares} for name in dealt}
        if min(map(len, held.values())) < quorum:
            missing = set(at.contributors) - self._of(Reveal).keys()
            hopeful = len(self._of(Reveal)) + len(self._may_come(missing)) >= quorum and bool(missing)
            return self._wait(hopeful, missing, "a partner had dealt too few true shares of its secrets")
        secrets = {}
        for name, share in dealt.items():
            if not (secret := self._dealer.rebuilt(share.dealt, held[name], seed=name in at.contributors)):
                self.ending = Ending(f"{name} had dealt false shares of its secrets", poisoned=True)
                return
            secrets[name] = secret
        shares, keys = self._of(Share), {name: share.dealt.public for name, share in dealt.items()}
        masked = {name: shares[name].values for name in at.contributors}
        total, asked = masking.total(masked, secrets, keys).astype(np.int64), self.asked[at.step]
        assert self._query
        try:
            self.answers.take(self._query, total, len(masked), asked.own)
        except Rejected as error:
            self.ending = Ending(f"{error}, so a member has sent rubbish", poisoned=True)
            return
        self.asked[at.step] = asked.model_copy(update={"total": total, "contributors": len(masked)})
        self._next_step(at.contributors)

    def _next_step(self, maskers: tuple[str, ...]) -> None:
        ended = self.position.step
        self.heard = {
            (kind, step, name): body
            for (kind, step, name), body in self.heard.items()
            if step > ended or (kind, step) == (Share.kind, ended)
        }
        self._move(step=ended + 1, phase=Framed.kind, maskers=maskers, contributors=())

    def _of(self, kind: type[S], back: int = 0) -> dict[str, S]:
        """The maskers' messages of that kind, for this step or an earlier one."""
        at = self.position
        found = ((name, self.heard.get((kind.kind, at.step - back, name))) for name in at.maskers)
        return {name: body for name, body in found if isinstance(body, kind)}

    def _dealt(self) -> dict[str, Share]:
        """The shares that hold the secrets of this step's masks."""
        return self._of(Share, back=1)

    def _shares(self) -> dict[str, Share]:
        at, size = self.position, self._query.size if self._query else 0
        for name, share in self._of(Share).items():
            values = share.values
            if (share.digest, share.key) != (at.digest, at.partners[name]):
                self._drop(name, share, "its share is for another question")
            elif not (
                isinstance(values, np.ndarray) and (values.dtype, values.shape) == (np.uint64, (size,))
            ):
                self._drop(name, share, f"its share is not {size} integers of 64 bits")
            elif not self._dealer.fits(share.dealt):
                self._drop(name, share, "it dealt its secrets to other partners")
        return self._of(Share)

    def _reveals(self) -> dict[str, Reveal]:
        dealt, contributors = self._dealt(), self.position.contributors
        for holder, reveal in self._of(Reveal).items():
            if not all(
                name in dealt
                and self._dealer.is_true(dealt[name].dealt, holder, share, seed=name in contributors)
                for name, share in reveal.shares.items()
            ):
                self._drop(holder, reveal, "it revealed a false share")
        return self._of(Reveal)

    def _may_come(self, names: Iterable[str]) -> set[str]:
        return set(names).difference(self._gone)

    def _worth_waiting(self, missing: Iterable[str]) -> bool:
        """For partners without whom the step can go on."""
        awaited = self._may_come(missing).difference(self.position.faulty)
        return self._waited < 1 and not awaited.isdisjoint(self._alive)

    def _wait(self, hopeful: bool, missing: Collection[str], otherwise: str = "") -> None:
        self.waiting_for = frozenset(missing)
        if self._waited >= (_VOID_AFTER if hopeful else _HOPELESS_AFTER):
            named = set(missing).difference(self._alive) or missing  # the living may only have given up first
            self.ending = Ending(f"it lacked {', '.join(sorted(named))}" if named else otherwise)

    def _drop(self, sender: str, body: Step, why: str) -> None:
        del self.heard[body.kind, body.step, sender]
        self.dropped += 1
        self._blame(sender, why)

    def _blame(self, sender: str, why: str) -> None:
        self._move(faulty={sender: why} | self.position.faulty)

    def _send(self, body: Step, query: Query | None = None) -> None:
        self.heard[body.kind, body.step, self.name] = body
        self.outgoing.append(Outgoing(body, query))

    def _move(self, **changes: object) -> None:
        self.position = self.position.model_copy(update=changes)

    def parts(self) -> Iterator[tuple[str, BaseModel]]:
        """All that must be stored, by name. A part that has not changed is the same object."""
        yield "position", self.position
        yield from ((f"asked {step}", asked) for step, asked in self.asked.items())
        yield from ((f"step {kind} {name} {step}", body) for (kind, step, name), body in self.heard.items())


def stored_parts(parts: Mapping[str, Any], prefix: str) -> Iterator[tuple[list[str], Any]]:
    """Those whose name starts with that word, each with the rest of its name."""
    for name, content in parts.items():
        first, *rest = name.split(" ")
        if first == prefix:
            yield rest, content
