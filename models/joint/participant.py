"""One member's part in joint noise: its offer, the choice of a window's partners, and that window.

There is no coordinator. Each member offers a fresh key, and says so once it finds the window due. The first
of those, in an order that the keys give, names the partners. Each checks that plan against the offers that it
holds itself and works out the thresholds, so whoever names the partners can at worst waste time.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from wardmesh.models.bodies import parsed
from wardmesh.models.joint.answers import Answers
from wardmesh.models.joint.messages import BODIES, JointMessage, Offer, Plan, Share, Step, Terms, digest
from wardmesh.models.joint.schedule import Standing, is_due
from wardmesh.models.joint.window import Asked, OpenWindow, Outgoing, Position, stored_parts
from wardmesh.models.privacy.joint import Thresholds
from wardmesh.models.privacy.masking import public_key
from wardmesh.models.privacy.shamir import new_secret
from wardmesh.models.strategy import Message

TRIES = 3
"""In one period: the attempts at a scheduled window, and the windows that one member's backfills may call."""
_LATECOMERS = 1 / 6  # of a deadline: the wait for members that are down, in case they are just starting


@dataclass(frozen=True)
class Rules:
    name: str
    roster: Mapping[str, str]
    """Each member's fingerprint."""
    terms: Terms
    colluders: int
    wanted: int
    """The patients that make a window worth closing."""
    deadline: float
    gathering: float
    """How long a backfill waits for other members' backfills. Both are in seconds."""

    def fewest_partners(self, colluders: int = 0) -> int:
        colluders = max(colluders, self.colluders)
        return max(colluders + 1, Thresholds(len(self.roster), colluders).fewest_partners)


class Memory(BaseModel):
    """Its field names are stored keys."""

    model_config = ConfigDict(frozen=True)
    secret: bytes = Field(default_factory=new_secret)
    ready: bool = False
    """Whether an offer with this key has said that the window is due."""
    progress: dict[str, tuple[bytes, int]] = {}
    """The key and the step of each peer's latest share."""
    period: int = 0
    tries: int = 0
    calls: dict[str, int] = {}
    """These two are counted in that period."""


class Participant:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        """From what `parts` gave, as plain values. Until `start` it only hears its peers."""
        self._stored = parts
        self._memory = Memory.model_validate(parts.get("memory", {}))
        self._heard: dict[tuple[str, str], JointMessage] = {
            (kind, name): BODIES[kind].model_validate(body)
            for (kind, name), body in stored_parts(parts, "heard")
        }
        """The latest offer, plan and first share of each member, this one included."""
        self.window: OpenWindow | None = None
        self._outgoing: list[Outgoing] = []
        self._since: dict[str, float] = {}

    def start(self, rules: Rules, answers: Callable[[bytes, Thresholds], Answers]) -> None:
        self._rules, self._answers, parts = rules, answers, self._stored
        self._heard = {key: body for key, body in self._heard.items() if key[1] in rules.roster}
        if "position" in parts:
            asked = {int(step): Asked.model_validate(each) for (step,), each in stored_parts(parts, "asked")}
            heard: dict[tuple[str, int, str], Any] = {
                (kind, int(step), name): BODIES[kind].model_validate(body)
                for (kind, name, step), body in stored_parts(parts, "step")
            }
            self._open(Position.model_validate(parts["position"]), asked=asked, heard=heard)

    def parts(self) -> dict[str, BaseModel]:
        """All that must be stored, by name. A part that has not changed is the same object."""
        heard = {f"heard {kind} {name}": body for (kind, name), body in self._heard.items()}
        return {"memory": self._memory, **heard, **dict(self.window.parts() if self.window else ())}

    def receive(self, message: Message) -> None:
        """Raises `Rejected` for one that is malformed or out of turn."""
        sender, body = message.sender, parsed(message, BODIES, "joint noise has no such kind of message")
        if isinstance(body, Share):
            self._remember(progress=self._memory.progress | {sender: (body.key, body.step)})
        if isinstance(body, Step) and self.window and body.window == self.window.position.window:
            self.window.receive(sender, body)
        elif not isinstance(body, Step) or (isinstance(body, Share) and not body.step):
            self._heard[body.kind, sender] = body

    def offer(self, period: int, standing: Standing, backfill: bool, hears: Mapping[str, str]) -> Offer:
        rules = self._rules
        return Offer(
            terms=rules.terms,
            colluders=rules.colluders,
            key=public_key(self._memory.secret),
            period=period,
            patients=float(standing.patients),
            overdue=standing.overdue,
            backfill=backfill,
            hears=dict(hears),
        )

    def seek_window(
        self, now: float, alive: Collection[str], period: int, standing: Standing, backfill: bool
    ) -> None:
        """Keep this member's offer up to date, and join a window if there is one."""
        rules = self._rules
        if period != self._memory.period:
            self._remember(period=period, tries=0, calls={})
        offers = self.offers(alive) | {rules.name: (own := self.offer(period, standing, backfill, {}))}
        if self._is_due(offers, now):
            hears = {name: each for name, each in rules.roster.items() if name in alive or name == rules.name}
            offers[rules.name] = own = own.model_copy(update={"hears": hears})
            if not self._memory.ready:
                self._remember(ready=True)
        if own != self._heard.get((Offer.kind, rules.name)):
            self._send(own)
        if not self._join():
            self._plan(offers, alive, now)
            self._join()

    def advance(self, now: float, alive: Collection[str]) -> None:
        """Go on with the open window."""
        assert self.window
        self.window.advance(now, alive, partial(self._gone, self.window.position.partners))

    def leave(self) -> None:
        """Forget the window that has ended, with its secrets."""
        window, tries, calls = self.window, self._memory.tries + 1, self._memory.calls
        assert window and window.ending
        if window.ending.poisoned:  # another try would cost more of the budget, and end alike
            calls = dict.fromkeys(self._rules.roster, TRIES)
        self._remember(tries=TRIES if window.asked else tries, calls=calls)
        self._outgoing += window.outgoing
        self.window, self._since = None, {}

    def take_outgoing(self) -> list[Outgoing]:
        taken, self._outgoing = self._outgoing, []
        if self.window:
            taken, self.window.outgoing = taken + self.window.outgoing, []
        return taken

    def offers(self, alive: Collection[str]) -> dict[str, Offer]:
        """Those of the peers that could take part in a window now."""
        return {
            name: offer
            for name, offer in self._offers()
            if name in alive and offer.terms == self._rules.terms and not self._has_used(name, offer.key)
        }

    def missing(self, alive: Collection[str]) -> dict[str, str]:
        """The peers that could not take part in a window now, each with the reason."""
        offers, found = dict(self._offers()), {}
        for name in self._rules.roster.keys() - {self._rules.name, *self.offers(alive)}:
            if name not in alive:
                found[name] = "is not heard from"
            elif name not in offers or self._has_used(name, offers[name].key):
                found[name] = "has not offered to take part"
            elif offers[name].terms.revision != self._rules.terms.revision:
                found[name] = "has another revision of the schema"
            else:
                found[name] = "has another epsilon or delta in its terms"
        return found

    def is_ready(self) -> bool:
        """Whether this member finds a window due."""
        own = self._heard.get((Offer.kind, self._rules.name))
        return isinstance(own, Offer) and bool(own.hears)

    def may_call(self) -> bool:
        """Whether a backfill of this member's can still call a window in this period."""
        return self._memory.calls.get(self._rules.name, 0) < TRIES

    def withdraw(self) -> None:
        """The last offer no longer stands, so the next is sent even if it is the same."""
        self._heard.pop((Offer.kind, self._rules.name), None)

    def _offers(self) -> Iterator[tuple[str, Offer]]:
        for (_, name), body in self._heard.items():
            if isinstance(body, Offer) and name != self._rules.name:
                yield name, body

    def _has_used(self, name: str, key: bytes) -> bool:
        return self._memory.progress.get(name, (b"", 0))[0] == key

    def _gone(self, partners: Mapping[str, bytes], step: int) -> set[str]:
        progress = self._memory.progress
        ahead = {
            name for name, key in partners.items() if self._has_used(name, key) and progress[name][1] > step
        }
        return ahead | {name for name, offer in self._offers() if offer.key != partners.get(name, offer.key)}

    def _is_due(self, offers: Mapping[str, Offer], now: float) -> bool:
        rules, memory = self._rules, self._memory
        standings = [Standing(offer.patients, offer.overdue) for offer in offers.values()]
        calls = [
            name for name, offer in offers.items() if offer.backfill and memory.calls.get(name, 0) < TRIES
        ]
        waited = self._waited("backfill", bool(calls), now)
        return (
            (memory.tries < TRIES and is_due(standings, rules.wanted, rules.colluders))
            or (bool(calls) and (len(calls) == len(rules.roster) or waited >= rules.gathering))
            # One of so many is honest. It may have another clock, or have heard what this member has not.
            or sum(bool(offer.hears) for offer in offers.values()) > rules.colluders
        )

    def _plan(self, offers: Mapping[str, Offer], alive: Collection[str], now: float) -> None:
        rules = self._rules
        ready = _clique({name: offer for name, offer in offers.items() if offer.hears})
        # More colluders are safe for all, so take the most that a partner wants and the partners can bear.
        options = (
            (colluders, {name: offer.key for name, offer in ready.items() if offer.colluders <= colluders})
            for colluders in sorted({offer.colluders for offer in ready.values()}, reverse=True)
        )
        colluders, partners = next(
            (
                (c, keys)
                for c, keys in options
                if rules.name in keys and len(keys) >= rules.fewest_partners(c)
            ),
            (0, {}),
        )
        deadlines = self._waited("partners", bool(partners), now) / rules.deadline
        if partners:
            # Peers that are alive have one deadline to get ready, and then each framer has one.
            absent = rules.roster.keys() - partners.keys()
            grace = 0.0 if not absent else _LATECOMERS if absent.isdisjoint(alive) else 1.0
            turn = sorted(partners, key=partners.__getitem__).index(rules.name)
            if deadlines >= turn + grace:
                self._send(Plan(colluders=colluders, partners=dict(sorted(partners.items()))))

    def _join(self) -> bool:
        rules, memory, offers = self._rules, self._memory, dict(self._offers())
        keys = {name: offer.key for name, offer in offers.items() if offer.terms == rules.terms}
        keys[rules.name] = public_key(memory.secret)
        plans = {
            name: plan
            for (_, name), plan in self._heard.items()
            if isinstance(plan, Plan)
            and {name, rules.name} <= plan.partners.keys()
            and plan.partners.items() <= keys.items()
            and plan.colluders >= rules.colluders
            and len(plan.partners) >= max(plan.colluders + 1, rules.fewest_partners())
        }
        if not (plans and memory.ready):
            return False
        plan = plans[min(plans, key=keys.__getitem__)]
        partners = dict(sorted(plan.partners.items()))
        window = digest(rules.terms, plan.colluders, partners, [rules.roster[name] for name in partners])
        callers = [name for name in partners if getattr(self._heard[Offer.kind, name], "backfill", False)]
        # A key serves one window, so no question of it can be put to this member again.
        self._remember(secret=new_secret(), ready=False, calls=dict(Counter(memory.calls) + Counter(callers)))
        early: dict[tuple[str, int, str], Any] = {
            (kind, 0, name): self._heard.pop((kind, name))
            for (kind, name), body in list(self._heard.items())
            if isinstance(body, Share) and body.window == window
        }
        position = Position(
            window=window,
            secret=memory.secret,
            partners=partners,
            colluders=plan.colluders,
            maskers=tuple(partners),
        )
        self._open(position, heard=early)
        return True

    def _open(self, position: Position, **held: Any) -> None:
        answers = self._answers(position.window, Thresholds(len(position.partners), position.colluders))
        self.window = OpenWindow(self._rules.name, position, answers, self._rules.deadline, **held)

    def _waited(self, what: str, holds: bool, now: float) -> float:
        """For how long a condition has held."""
        if not holds:
            self._since.pop(what, None)
            return 0.0
        self._since[what] = min(now, self._since.get(what, now))
        return now - self._since[what]

    def _send(self, body: JointMessage) -> None:
        self._heard[body.kind, self._rules.name] = body
        self._outgoing.append(Outgoing(body))

    def _remember(self, **changes: object) -> None:
        self._memory = self._memory.model_copy(update=changes)


def _clique(offers: Mapping[str, Offer]) -> dict[str, Offer]:
    """Members who all reach each other, under the same cards. Who disagrees with most is left out first."""
    prints = {name: offer.hears.get(name) for name, offer in offers.items()}
    unheard = [(a, b) for a, offer in offers.items() for b in offers if offer.hears.get(b, "") != prints[b]]
    kept = dict(offers)
    while unheard:
        counts = Counter(name for pair in unheard for name in pair)
        del kept[worst := max(counts, key=lambda name: (counts[name], name))]
        unheard = [pair for pair in unheard if worst not in pair]
    return kept
