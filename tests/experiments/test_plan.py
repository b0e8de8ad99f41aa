import numpy as np
import pandas as pd
import pytest

from tests.experiments.visits import PLAIN, SCHEMA, visits
from wardmesh.experiments.plan.plan import RunOptions, make_plan
from wardmesh.experiments.plan.sources import load_source
from wardmesh.models.registry import strategy_named
from wardmesh.streams.errors import InputError

pytestmark = pytest.mark.usefixtures("tally")


def planned(frame, schema=SCHEMA, **options):
    return make_plan(RunOptions(schema=schema, data=frame, **options))


def ages(site):
    return site.replay.records.values[:, 0]


@pytest.mark.parametrize("split", ["paper", "even", "by:region", "bands:age", "apart:age"])
def test_no_patient_is_in_two_places_and_no_record_is_lost(split):
    plan = planned(visits(), split=split)
    parts = [plan.test, *(site.replay.records for site in plan.sites.values())]
    assert sum(len(set(part.patients)) for part in parts) == visits().person.nunique()
    assert sorted(np.concatenate([part.ids for part in parts])) == sorted(visits().visit)
    assert sorted(np.concatenate([s.held_out for s in plan.sites.values()])) == list(range(len(plan.test)))
    assert plan.test.ids.tolist() == planned(visits()).test.ids.tolist()


def test_the_default_split_is_the_papers():
    plan = planned(visits(6000))
    shares = [len(site.labelled) / len(plan.pooled) for site in plan.sites.values()]
    assert shares == pytest.approx([0.3, 0.2, 0.2, 0.15, 0.15], abs=0.02)
    assert len(plan.test) == pytest.approx(1200, abs=15)


def test_hospitals_can_differ_by_a_column():
    assert list(planned(visits(), split="by:region").sites) == ["north", "south", "west"]
    means = [ages(site).mean() for site in planned(visits(), split="bands:age").sites.values()]
    assert means == sorted(means)
    first, *rest = planned(visits(), split="apart:age").sites.values()
    assert ages(first).max() < min(ages(site).min() for site in rest)


def test_a_value_cannot_name_a_file_outside_the_folder():
    frame = visits().replace({"region": {"north": "../up", "south": None}})
    plan = planned(frame, split="by:region")
    assert sorted(plan.sites) == ["_._up", "west"]
    assert f"{frame.region.isna().sum()} rows have no region, and are left out" in plan.notes


def test_streams_and_their_held_out_rows_follow_time_or_the_order_asked_for():
    for site in planned(visits()).sites.values():
        assert (np.diff(site.replay.records.times).astype(int) >= 0).all()
    plan = planned(visits(), hospitals=1, order=("age",), batches=4)
    site = plan.sites["site1"]
    assert (np.diff(ages(site)) >= 0).all()
    for batch in range(4):
        held, learned = (
            plan.test.values[site.held_out[site.held_out_batches == batch], 0],
            site.replay.arrives,
        )
        assert held.max() <= ages(site)[learned == batch].max() or batch == 3
        assert batch == 0 or held.min() >= ages(site)[learned == batch - 1].max()


def test_a_repeated_id_is_one_record_with_the_label_that_came_later():
    frame = visits()
    again = pd.concat([frame.assign(admitted=None), frame, frame.assign(admitted="maybe").head(2)])
    plan, clean = planned(again), planned(frame)
    assert plan.pooled.ids.tolist() == clean.pooled.ids.tolist()
    assert plan.pooled.labels.tolist() == clean.pooled.labels.tolist()
    assert any("600 rows repeat" in note for note in plan.notes)
    assert any("2 rows refused" in note for note in plan.notes)


def test_held_out_rows_keep_the_users_spelling_of_ids():
    frame = visits().assign(visit=lambda table: "00" + table.visit.str.upper())
    assert set(planned(frame).test.ids) < set(frame.visit)


def test_a_test_file_that_shares_patients_is_pointed_out():
    assert any("also among those learned" in note for note in planned(visits(), test=visits().head(9)).notes)


def test_budget_and_windows_suit_the_run(monkeypatch):
    monkeypatch.setattr(strategy_named("replay"), "counts_repeats", True)
    named, plain = planned(visits()), planned(visits(), PLAIN, windows=4)
    assert (named.windows, named.span, named.budget.repeats) == (0, 104 * 7 * 86400, True)
    assert (plain.windows, plain.span, plain.budget.repeats) == (4, None, False)
    open_plan = planned(visits(), strategy="fedavg", no_privacy=True)
    assert (open_plan.budget, open_plan.windows) == (None, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "gan"}, "Add --no-privacy"),
        ({"windows": 21}, "--windows 21: give a number from 1 to 20"),
        ({"epsilon": float("nan")}, "--epsilon"),
        ({"split": "by"}, "write paper, even"),
        ({"split": "by:ward"}, "no column 'ward'"),
        ({"split": "by:visit"}, "600 hospitals"),
        ({"split": "bands:region"}, "not a column of numbers"),
        ({"hospitals": 400}, "too few"),
        ({"outcome": "fever"}, "also under"),
    ],
)
def test_a_mistake_names_its_remedy(options, message):
    with pytest.raises(InputError, match=message):
        planned(visits(), **options)


def test_one_rows_values_never_get_the_label_of_another_with_its_id():
    frame = visits()
    frame.loc[[1, 2], "visit"], frame.loc[1, "person"] = frame.visit[0], frame.person[0]
    frame.loc[[0, 1, 2], SCHEMA.label], frame.loc[2, "person"] = (
        [None, *SCHEMA.classes[::-1]],
        frame.person[3],
    )
    source = load_source(RunOptions(schema=SCHEMA, data=frame))
    assert (len(source.records), source.records.labels[:2].tolist()) == (len(frame) - 1, [-1, 0])
    assert any("1 rows differ" in note for note in source.notes)


def test_patients_who_come_twice_under_a_schema_that_names_none_are_pointed_out():
    assert any("'person' seems to name patients" in note for note in planned(visits(), PLAIN).notes)
