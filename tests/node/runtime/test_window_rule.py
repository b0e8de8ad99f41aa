"""When a private window closes, on a real node whose clock the test sets."""

import random
from collections import Counter

import pytest

from tests.node.cluster import visits
from tests.node.runtime.test_late_labels import spent
from wardmesh.experiments.faults.tally import Tally
from wardmesh.node.admin.doctor import examine
from wardmesh.node.runtime import schedule
from wardmesh.node.store import facts
from wardmesh.node.store.sharing import releases

WANTED, PERIOD, LONGEST = 2000, 100, 6


@pytest.fixture
def make_sized(make_desk, monkeypatch):
    monkeypatch.setattr(Tally, "wanted_records", WANTED)
    windows = {"release_every": PERIOD, "longest": LONGEST * PERIOD}
    return lambda **options: make_desk(**{"windows": windows} | options)


def end_period(desk):
    """The serials in the release, or None if there was none."""
    made = len(releases.entries(desk.database))
    desk.end_period()
    desk.depart()
    desk.now += 1
    if len(releases.entries(desk.database)) == made:
        return None
    return sorted(serial for serial, _ in desk.engine.strategy.windows[-1])


def stream(desk, rate, periods, start=0):
    for period in range(periods):
        desk.store(visits(start + period * rate, rate))
        yield end_period(desk)


def test_a_small_hospital_gathers_until_the_longest_window_ends(make_sized):
    desk, waits = make_sized(), [None] * (LONGEST - 1)
    first, second = list(range(600)), list(range(600, 1200))
    assert list(stream(desk, 100, 2 * LONGEST)) == [*waits, first, *waits, second]
    assert desk.node.status().local_only_share == 0


def test_a_large_hospital_closes_as_soon_as_it_has_enough(make_sized):
    assert list(stream(make_sized(), 1300, 2)) == [None, list(range(2600))]


def test_a_window_that_looks_empty_stays_open_and_pays_only_for_its_count(make_sized):
    desk = make_sized(windows={"release_every": PERIOD})
    desk.store(visits(0, 1))
    # Its count passes the mark by chance once in 25,000 runs.
    assert end_period(desk) == []
    assert list(spent(desk).values()) == [pytest.approx(desk.engine.budget.rho_per_size)]
    assert list(stream(desk, 300, 1, start=1)) == [list(range(301))]


def test_the_expected_release_follows_the_rate_and_survives_a_restart(make_sized):
    desk = make_sized()
    schedule.next_close(desk.engine, desk.now)
    assert facts.FORECAST.get(desk.database)["expected"] == 1000 + LONGEST * PERIOD
    assert list(stream(desk, 800, 1)) == [None]
    desk.restart()
    assert facts.FORECAST.get(desk.database)["expected"] == 1000 + 3 * PERIOD
    assert desk.node.status().longest_wait_s == LONGEST * PERIOD
    assert list(stream(desk, 800, 2, start=800)) == [None, list(range(2400))]


@pytest.mark.parametrize("seed", range(3))
def test_no_patient_pays_more_than_the_budget_however_they_return(make_sized, seed):
    desk, rng, released = make_sized(), random.Random(seed), Counter()
    for period in range(30):
        frame = visits(1000 * period, rng.choice([1, 50, 400]))
        frame["patient"] = [f"p{rng.randrange(500)}" for _ in frame.index]
        late = frame.serial % rng.choice([2, 1000]) == 1
        desk.store(frame.assign(admitted=frame.admitted.mask(late)))
        released.update(end_period(desk) or [])
        if rng.random() < 0.7 and late.any():
            desk.store(frame[late][["visit", "admitted"]])
    budget = desk.engine.budget
    assert 0.9 * budget.rho < max(spent(desk).values()) <= budget.rho * (1 + 1e-9)
    assert set(released.values()) == {1}


def test_doctor_says_when_the_settings_waste_the_budget(make_sized, monkeypatch):
    def advice(desk):
        return " ".join(each.message for each in examine(desk.node.path) if each.advice)

    desk = make_sized(windows={"release_every": PERIOD}, privacy={"releases_per_patient": 4})
    assert advice(desk) == ""
    assert list(stream(desk, 400, 1)) == [list(range(400))]
    assert "held 400 records" in advice(desk)
    assert "releases_per_patient" not in advice(desk)
    list(stream(desk, 1500, 1, start=400))
    assert "longest" not in advice(desk)
    monkeypatch.setattr(type(desk.engine.strategy), "counts_repeats", True)
    assert "only 1/4 of a patient's budget, and returning patients are undercounted" in advice(desk)
