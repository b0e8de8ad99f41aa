"""Joint noise in the simulator: the daemons' schedule, questions and shares of noise, without the masks."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from wardmesh.experiments.member import Member
from wardmesh.experiments.plan.plan import Plan
from wardmesh.models.joint.answers import Answers
from wardmesh.models.joint.schedule import is_due
from wardmesh.models.privacy.joint import Thresholds
from wardmesh.models.privacy.noise import Integers
from wardmesh.models.strategy import Effects, Rejected, Send

SHARE = "share"

Post = Callable[[str, Send], Send | None]
"""From a member and its share to what the others get, or None if that is lost."""


class JointWindows:
    def __init__(self, plan: Plan, members: Mapping[str, Member], post: Post) -> None:
        assert plan.budget and plan.colluders is not None
        self._terms, self._colluders = plan.budget, plan.colluders
        self._members, self._post = members, post

    def end_period(self, roster: tuple[str, ...], plan: Plan, now: float) -> dict[str, Effects]:
        rule, present = plan.window_rule, self._present(roster)
        assert rule
        standings = [member.count_period(rule, now) for member in present.values()]
        if not (is_due(standings, rule.wanted, self._colluders) and self._are_enough(present, roster)):
            return {}
        for member in present.values():
            member.choose_due(rule, now)
        return self._close(present, round(now / rule.period))

    def close_window(self, roster: tuple[str, ...], index: int) -> dict[str, Effects]:
        """For a run with a fixed number of windows."""
        if not self._are_enough(present := self._present(roster), roster):
            return {}
        for member in present.values():
            member.choose_window(index)
        return self._close(present, index)

    def _present(self, roster: tuple[str, ...]) -> dict[str, Member]:
        return {name: self._members[name] for name in roster if self._members[name].alive}

    def _are_enough(self, present: Mapping[str, Member], roster: tuple[str, ...]) -> bool:
        return len(present) >= Thresholds(len(roster), self._colluders).fewest_partners

    def _close(self, partners: Mapping[str, Member], index: int) -> dict[str, Effects]:
        thresholds, name = Thresholds(len(partners), self._colluders), index.to_bytes(8)
        derived: dict[Hashable, Any] = {}
        answers = {
            each: member.join(name, self._terms, thresholds, derived) for each, member in partners.items()
        }
        contributors = dict(answers)
        while contributors and self._ask(contributors, thresholds):
            pass
        return {each: member.leave(answers[each]) for each, member in partners.items()}

    def _ask(self, contributors: dict[str, Answers], thresholds: Thresholds) -> bool:
        """One question. Whoever's share is lost contributes no more, and False ends the window."""
        framer = next(iter(contributors.values()))
        if (question := framer.frame()) is None:
            return False
        query, own = framer.read(question), dict[str, Integers]()
        total = np.zeros(query.size, np.int64)
        for name, answers in list(contributors.items()):
            own[name] = self._members[name].answer(answers, query)
            if sent := self._post(name, Send(SHARE, {"values": own[name]})):
                total += sent.body["values"]
            else:
                del contributors[name]
        if len(contributors) < thresholds.fewest_contributors:
            return False
        try:
            for name, answers in contributors.items():
                answers.take(query, total, len(contributors), own[name])
        except Rejected:
            for name in contributors:
                self._members[name].trace.void_windows += 1
            return False
        return True
