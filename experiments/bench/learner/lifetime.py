"""One returning patient, followed through all that a member noises in two years on a node's calendar.

That is each count of a window's size and of its late labels, each sum of a release, and the repeat visits.
"""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from wardmesh.experiments import member as members
from wardmesh.experiments.bench.learner.transcript import Measurement, replayed, rho_between
from wardmesh.experiments.plan.options import WEEK
from wardmesh.experiments.plan.plan import WAIT_FOR_LABEL
from wardmesh.models.privacy.ledger import epsilon_of
from wardmesh.models.privacy.mechanism import Doubles
from wardmesh.models.privacy.noise import Integers, Noise, simulated
from wardmesh.models.registry import strategy_named
from wardmesh.models.strategy import Context, Send
from wardmesh.node.setup.settings import DEFAULT_LONGEST_WINDOW, Privacy, Windows
from wardmesh.protocol.messages.codec import pack
from wardmesh.streams.records import Records
from wardmesh.streams.schema import Schema
from wardmesh.streams.sources.recorded import Recording, Span

WEEKS = 110
LATE_SHARE, LATE_WEEKS = 0.4, 3.0
"""So many of the others' labels come so late, which makes windows count and await them."""
VISITS = {
    "once": [24.5],
    "three times a window": [1, 2, 24.5, 30, 31, 51, 60, 61, 77, 90],
    "weekly": range(WEEKS),
}
"""The weeks in which the patient comes. Their labels are all late."""


def lifetime(
    schema: Schema, others: Records, patient: Records, strategy: str, epsilon: float, seed: int
) -> tuple[float, bool]:
    """The most ε that the patient loses, and whether the same noised sums gave the same messages."""
    named = {"id": "record", "patient": "patient", "label_delay": "1d"}
    schema, rng = Schema.model_validate(schema.model_dump() | named), np.random.default_rng(seed)
    weeks, lags = (
        rng.uniform(0, WEEKS, len(others)),
        np.where(rng.random(len(others)) < LATE_SHARE, LATE_WEEKS, 0),
    )
    others = _dated(others, np.arange(len(others), dtype=np.float64), weeks, lags)
    without, sent = _run(schema, others, strategy, epsilon, simulated(rng))
    rho, same = 0.0, True
    for visits in map(np.array, VISITS.values()):
        own = _dated(patient[np.zeros(len(visits), np.intp)], -np.ones(len(visits)), visits, LATE_WEEKS)
        including, again = _run(schema, Records.concat([others, own]), strategy, epsilon, replayed(without))
        rho, same = max(rho, rho_between(without, including)), same and again == sent
    return epsilon_of(rho, Privacy().delta), same


def _dated(records: Records, patients: Doubles, weeks: Doubles, lags: Doubles | float) -> Records:
    times, label_times = (np.array([weeks, weeks + lags]) * WEEK * 1000).astype("datetime64[ms]")
    names = patients.astype(str).astype(np.object_)
    ids = names + "." + np.arange(len(names)).astype(str)
    return replace(records, ids=ids, patients=names, times=times, label_times=label_times)


def _run(
    schema: Schema, records: Records, strategy: str, epsilon: float, noise: Noise
) -> tuple[list[Measurement], bytes]:
    build, measurements = strategy_named(strategy), []
    budget = Privacy(epsilon=epsilon).budget_for(schema, build)
    rule = Windows(longest=DEFAULT_LONGEST_WINDOW).rule(schema, build, budget, WAIT_FOR_LABEL)

    def watched(sums: Integers, scale: float) -> Integers:
        measurements.append(Measurement(0, sums, noise(sums, scale), scale, None))
        return measurements[-1].noised

    batch = np.zeros(len(records), np.int64)
    recording = Recording(
        records, batch, batch, batch, 1, 0, Span(WEEKS * WEEK, schema.label_delay, WAIT_FOR_LABEL)
    )
    with patch.object(members, "simulated", return_value=watched):
        member = members.Member(Context(schema, "audited", ("audited",), budget=budget), recording, build)
    effects = [
        (end, each) for end in recording.period_ends(0, rule.period) for each in member.end_period(rule, end)
    ]
    return measurements, pack([(end, each.body) for end, each in effects if isinstance(each, Send)])
