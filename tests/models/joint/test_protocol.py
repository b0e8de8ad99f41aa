"""The protocol of joint noise in memory, with real masks and no noise, so that every total can be checked."""

import random

import numpy as np
import pytest

from tests.contract.damage import NONSENSE
from tests.node.cluster import visits
from tests.node.web.ward import SCHEMA
from wardmesh.experiments.faults.partners import Partners
from wardmesh.models.encoding import Encoding
from wardmesh.models.joint.messages import BODIES, Framed, Plan, Reveal, Share, Vote
from wardmesh.models.privacy import masking, shamir
from wardmesh.models.privacy.joint import NoiseShare, Thresholds
from wardmesh.models.privacy.ledger import Budget
from wardmesh.models.privacy.mechanism import UNIT
from wardmesh.models.strategies.replay.release.moments import Cells
from wardmesh.models.strategies.replay.release.questions import Question, Respondent
from wardmesh.protocol.messages.codec import pack, unpack
from wardmesh.streams.parsing.validation import check_frame
from wardmesh.streams.records import Records

CELLS = Cells(Encoding(SCHEMA))
_READ = check_frame(visits(0, 700), SCHEMA, purpose="learn").records
RECORDS = {name: Records(_READ.values, _READ.labels)[n::7] for n, name in enumerate("abcdefg")}


def partners(names="abcdefg", colluders=2):
    records = {name: RECORDS[name] for name in names}
    return Partners(SCHEMA, records, Budget(releases_per_patient=1), colluders, lambda sums, _: sums)


def finished(run):
    return "".join(name for name, each in run.members.items() if each.ended and not each.ended.ending.why)


def check_totals(run, names):
    """Each of these members has the exact sum of their records for its last question."""
    for name in names:
        asked = run.members[name].ended.asked
        last = asked[max(asked)]
        exact = Respondent(CELLS, SCHEMA, [RECORDS[each] for each in names], None).sums(
            Question(**last.question)
        )
        assert len(asked) > 3
        np.testing.assert_array_equal(last.total, exact)


def at(run, name):
    window = run.members[name].participant.window
    return window and (window.position.step, window.position.phase)


def test_thresholds_leave_a_whole_noise_and_an_honest_member_in_any_two_quorums():
    for members in range(3, 60):
        for colluders in range(members):
            found = Thresholds(members, colluders)
            assert (
                2 * found.quorum - members > colluders
                and found.quorum <= found.fewest_contributors <= members
            )
            assert 1 <= found.honest == members - colluders - min(2, members - found.quorum)


def test_sums_that_are_scaled_down_move_by_no_more_than_was_paid_for():
    rng = np.random.default_rng(0)
    for width in (3, 1000, 100_000):
        sums, row = rng.integers(-(2**40), 2**40, width), rng.normal(size=width)
        row = np.trunc(row * UNIT / np.linalg.norm(row)).astype(np.int64)
        ours, theirs = (NoiseShare(1, 4, lambda s, _: s, 0.49).measure(s, 1, 1) for s in (sums, sums + row))
        assert 0.69 * UNIT < np.linalg.norm(ours - theirs) <= 0.7 * UNIT


def test_a_member_that_copies_a_public_key_cancels_no_mask():
    key, seed, honest = shamir.new_secret(), shamir.new_secret(), masking.public_key(shamir.new_secret())
    plain = np.zeros(8, np.uint64)
    masked, alone = (masking.mask(plain, "b", key, seed, keys) for keys in ({"a": honest, "c": honest}, {}))
    assert (masked != alone).all()


def test_masks_hide_each_share_and_cancel_in_the_total():
    run, seen = partners(), []
    run.network = lambda sender, _, kind, body: (seen.append(body) if kind == Share.kind else None) or body
    run.run()
    check_totals(run, finished(run))
    assert finished(run) == "abcdefg"
    assert abs(np.concatenate([each["values"] for each in seen]).astype(np.int64)).min() > 2**40


@pytest.mark.parametrize("phase", [Framed.kind, Share.kind, Vote.kind, Reveal.kind])
def test_two_deaths_at_any_phase_stop_nobody(phase):
    run = partners()

    def kill():
        # The first in the order of framing dies, and then the next.
        living = [name for name, each in run.members.items() if each.alive]
        framers = [name for name in living if Framed.kind in run.members[name].sent]
        if (
            len(living) > 5
            and framers
            and at(run, living[0])
            and any(at(run, n) == (9 - len(living), phase) for n in living)
        ):
            run.members[framers[0]].alive = False

    run.run(kill)
    assert len(finished(run)) == 5
    check_totals(run, finished(run))


def test_a_third_death_voids_the_step_and_nothing_of_it_is_revealed():
    run = partners()

    def kill():
        if at(run, "a") == (2, Reveal.kind):
            run.turn()
            for name in "efg":
                run.members[name].alive = False

    run.run(kill)
    for name in "abcd":
        assert run.members[name].ended.ending.why == "it lacked e, f, g"
        assert unpack(run.members[name].sent[Reveal.kind])["step"] == 2


def test_too_few_members_never_start():
    run = partners()
    for name in "efg":
        run.members[name].alive = False
    run.run(turns=50)
    assert not any(Share.kind in each.sent for each in run.members.values())
    assert run.members["a"].participant.missing(set("bcd")) == dict.fromkeys("efg", "is not heard from")


@pytest.mark.parametrize("seed", range(2))
def test_restarts_at_any_instant_change_no_answer(seed):
    run, rng, shares = partners("abc", 1), random.Random(seed), {}

    def network(sender, _, kind, body):
        if kind == Share.kind:
            assert shares.setdefault((sender, body["step"]), pack(body)) == pack(body)
        return body

    def restart():
        member = rng.choice(list(run.members.values()))
        member.restart(member.saved())
        member.alive = not member.alive or rng.random() < 0.7

    run.network = network
    run.run(restart)
    for member in run.members.values():
        member.alive = True
    run.run()
    assert finished(run) == "abc"
    check_totals(run, "abc")


@pytest.mark.parametrize(
    ("kind", "change", "why"),
    [
        (Share.kind, lambda body: {"values": body["values"][1:]}, "integers of 64 bits"),
        (Share.kind, lambda body: {"digest": bytes(32)}, "another question"),
        (Share.kind, lambda body: {"dealt": body["dealt"] | {"checks": b""}}, "other partners"),
        (Reveal.kind, lambda body: {"shares": dict.fromkeys(body["shares"], bytes(32))}, "false share"),
    ],
)
def test_an_inconsistent_message_is_dropped_and_counted(kind, change, why):
    run = partners()
    run.network = lambda sender, _, its, body: (
        body | change(body) if (sender, its, body.get("step")) == ("g", kind, 2) else body
    )
    run.run()
    assert set(finished(run)) >= set("abcdef")
    check_totals(run, finished(run))
    window = run.members["a"].ended
    assert window.dropped == 1 and why in window.position.faulty["g"]


@pytest.mark.parametrize(
    "change",
    [
        {"share": 0.95},
        {"share": 1e-30},
        {"kind": "counts"},
        {"kind": "repeats"},
        {"head": np.zeros((2, 2))},
        {"more": 1},
    ],
)
def test_a_bad_question_is_dropped_and_another_member_frames(change):
    run, liars = partners(), []

    def network(sender, _, kind, body):
        if (
            kind == Framed.kind
            and body["step"] == 3
            and sender == (liars or ([liars.append(sender)] and liars))[0]
        ):
            return body | {"question": body["question"] | change}
        return body

    run.network = network
    run.run()
    assert len(finished(run)) >= 6
    assert all(
        list(run.members[name].ended.position.faulty) == liars for name in finished(run) if name not in liars
    )


def test_a_member_that_tells_its_peers_different_things_gets_no_reveal():
    run = partners()

    def network(sender, receiver, kind, body):
        two_faced = (sender, kind, body.get("step")) == ("g", Share.kind, 2) and receiver in "abc"
        return body | {"values": body["values"] + np.uint64(1)} if two_faced else body

    run.network = network
    run.run()
    assert not finished(run)
    assert {unpack(each.sent[Reveal.kind])["step"] for each in run.members.values()} == {1}


def test_rubbish_under_the_masks_ends_the_window():
    run = partners()
    run.network = lambda sender, _, kind, body: (
        body | {"values": ~body["values"]} if (sender, kind) == ("g", Share.kind) else body
    )
    run.run()
    assert all(run.members[name].ended.ending.poisoned for name in "abcdef")


@pytest.mark.parametrize("change", [{"colluders": 1}, {"partners": "abc"}])
def test_no_member_joins_under_looser_thresholds_than_its_own(change):
    run = partners()

    def network(sender, _, kind, body):
        if kind == Plan.kind and "partners" in change:
            return body | {"partners": {name: body["partners"][name] for name in {sender, *"abc"}}}
        return body | change if kind == Plan.kind else body

    run.network = network
    run.run(turns=8)
    assert sum(Share.kind in each.sent for each in run.members.values()) == 1


def test_nonsense_and_messages_out_of_turn_are_rejected():
    run = partners("abc", 1)
    while at(run, "a") != (2, Vote.kind):
        run.turn()
    for kind in BODIES:
        for body in NONSENSE:
            run.deliver("b", "a", kind, body)
    share = unpack(run.members["b"].sent[Share.kind])
    for body in (share | {"step": 9}, share | {"values": share["values"] * 2}):
        run.deliver("b", "a", Share.kind, body)
    assert run.members["a"].rejected == len(BODIES) * sum(body is not None for body in NONSENSE) + 2
    run.run()
    check_totals(run, "abc")
