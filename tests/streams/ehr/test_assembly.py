"""A row is what was known at the prediction time, whichever standard told it."""

import re
import tomllib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.streams.ehr.kit import ANN, BOB, EXAMPLES, bundle, mapped, rows
from wardmesh.experiments.faults.health_record import PATIENTS, segment, stamp

HEART = {"type": "codes", "groups": {"failure": ["428*", "I50*"]}}
HISTORY = {"now": HEART, "before": HEART, "visits": {"type": "number", "range": [0, 99]}}
FROM = {
    "now": {"from": "diagnoses"},
    "before": {"from": "prior_diagnoses", "within": "365d"},
    "visits": {"from": "prior_visits", "within": "365d"},
}
WITH_HISTORY = mapped(HISTORY, hl7={"columns": FROM}, fhir={"columns": FROM})
LATEST = mapped(hl7={"pick": "last"})
OPEN = ANN.message("ADT^A04", 0)


def pulse(value, measured, sent, status="F"):
    return ANN.results({"heartrate": value}, measured, sent, status)


def condition(visit, code, recorded, system="http://hl7.org/fhir/sid/icd-10-cm"):
    found = visit.observation("pain", 0)
    dated = {} if recorded is None else {"recordedDate": visit.at(recorded).isoformat()}
    coded = {"code": {"coding": [{"system": system, "code": code}]}, "id": f"C{visit.number}{code}"}
    return {
        "resourceType": "Condition",
        "subject": found["subject"],
        "encounter": found["encounter"],
        **coded,
        **dated,
    }


def test_both_standards_give_the_same_row():
    found = rows(ANN.messages())["501"]
    assert found == rows(ANN.resources())["501"]
    expected = {"subject_id": "7001", "age": 63, "gender": "F", "heartrate": 80, "sbp": 120, "admitted": "0"}
    assert found.items() >= expected.items()
    assert (found["chiefcomplaint.chest_pain"], found["chiefcomplaint.fall"], found["pain"]) == (1, 0, None)


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 40)), unique_by=lambda pair: pair[0]), st.randoms()
)
def test_no_vital_sign_that_was_recorded_too_late_reaches_a_row(readings, random):
    in_time = [measured for measured, delay in readings if measured + delay <= 30]
    messages = [OPEN, ANN.discharge(), *(pulse(100 + at, at, at + delay) for at, delay in readings)]
    resources = [ANN.observation("heartrate", 100 + at, at, at + delay) for at, delay in readings]
    for told in (messages, [ANN.person(), ANN.encounter(), *resources]):
        told += random.sample(told, 2)
        random.shuffle(told)
        assert rows(told, LATEST)["501"]["heartrate"] == (100 + max(in_time) if in_time else None)


@pytest.mark.parametrize(("recorded", "flag"), [(30, 1), (31, 0), (None, 0)])
def test_nor_does_a_diagnosis(recorded, flag):
    assert (
        rows([*ANN.resources(), condition(ANN, "I50.9", recorded)], WITH_HISTORY)["501"]["now.failure"]
        == flag
    )
    update = ANN.message("ADT^A08", recorded or 180, "DG1|1||428.0^^I9CDX")
    found = rows([*ANN.messages(), update], WITH_HISTORY)["501"]
    assert (found["now.failure"], found["before.failure"]) == (flag, 0)


def test_history_is_of_earlier_visits_that_were_over():
    later, overlapping = (replace(ANN, number=str(n), arrived=ANN.at(n)) for n in (5000, 100))
    told = [each for visit in (ANN, later, overlapping) for each in visit.resources()]
    found = rows([*told, condition(ANN, "I50.9", None)], WITH_HISTORY)
    assert [(row["visits"], row["before.failure"]) for row in found.values()] == [(0, 0), (0, 0), (2, 1)]
    coded_late = rows([*told, condition(ANN, "I50.9", 6000)], WITH_HISTORY)
    snomed = rows([*told, condition(ANN, "428061000", 9, "http://snomed.info/sct")], WITH_HISTORY)
    assert coded_late["5000"]["before.failure"] == snomed["5000"]["before.failure"] == 0


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([pulse(90, 5, 20, "C")], 90),
        ([pulse(90, 5, 6, "C"), pulse(80, 5, 6)], 90),
        ([pulse(90, 5, 31, "C")], 80),
        ([pulse(90, 5, 20, "C").replace(b"501-5|", b"other|")], 90),
        ([pulse('""', 5, 20, "D")], None),
        ([pulse('""', 5, 170, "W")], None),
        ([pulse('""', 5, 170, "W"), pulse(70, 9, 9)], 70),
    ],
)
def test_corrections_in_hl7(later, expected):
    assert rows([OPEN, pulse(80, 5, 6), *later])["501"]["heartrate"] == expected


def test_corrections_in_fhir():
    def found(*versions):
        told = [ANN.observation("heartrate", 80) | each for each in versions]
        return rows([ANN.person(), ANN.encounter(), *told])["501"]["heartrate"]

    def at(minutes, **more):
        return {
            "meta": {"lastUpdated": ANN.at(minutes).isoformat()},
            "valueQuantity": {"value": minutes},
            **more,
        }

    assert found(at(10**6)) == 10**6  # a migration
    assert found(at(20), at(6)) == 20
    assert found(at(6), at(40)) == 6
    assert found(at(40, status="amended")) is None
    assert found(at(6), at(90, status="entered-in-error")) is None
    assert (
        found(at(6), at(90, subject={"reference": "Patient/B"}, encounter={"reference": "Encounter/B"}))
        is None
    )
    assert found({"issued": "2024-03-01"}) is None


def admission(sent, kind="ADT^A01"):
    return ANN.message(kind, sent, pv1={2: "I", 44: stamp(ANN.at(sent))})


@pytest.mark.parametrize(
    ("later", "label"),
    [
        ([], None),
        ([ANN.discharge(), admission(190)], "1"),
        ([admission(100, "ADT^A06"), pulse(99, 110, 110)], "1"),
        ([admission(100), admission(110, "ADT^A11"), ANN.discharge()], "0"),
        ([replace(ANN, admitted=True).discharge(), ANN.message("ADT^A13", 185)], None),
        ([replace(ANN, admitted=True).discharge(), ANN.message("ADT^A08", 185, pv1={36: "01"})], "0"),
        (
            [
                ANN.discharge(),
                replace(ANN, number="9", arrived=ANN.at(400)).message("ADT^A01", 0, pv1={2: "I"}),
            ],
            "1",
        ),
        (
            [
                ANN.discharge(),
                replace(ANN, number="9", arrived=ANN.at(500)).message("ADT^A01", 0, pv1={2: "I"}),
            ],
            "0",
        ),
    ],
)
def test_outcomes(later, label):
    [found] = rows([OPEN, pulse(80, 5, 6), *later], LATEST).values()
    assert (found.get("admitted"), found["heartrate"]) == (label, 80)


def test_a_visit_that_is_cancelled_or_was_unknown_in_time_gives_no_row():
    assert not rows([*ANN.messages(), ANN.message("ADT^A11", 200), ANN.message("ADT^A08", 210)])
    assert not rows([ANN.discharge()])
    assert not rows([*ANN.resources(), ANN.encounter() | {"status": "entered-in-error"}])
    deleted = {
        "resourceType": "Bundle",
        "entry": [{"request": {"method": "DELETE", "url": "Encounter/E501"}}],
    }
    assert not rows([*ANN.resources(), deleted])


def test_merges_and_moves():
    merged = rows([*ANN.messages(), BOB.message("ADT^A40", 300, "MRG|7001^^^NORTH^MR")])
    moved = rows([*ANN.messages(), replace(ANN, patient="7002").message("ADT^A45", 300, "MRG|7001")])
    replaced = ANN.person() | {"link": [{"other": {"reference": "Patient/P7002"}, "type": "replaced-by"}]}
    for found in (merged, moved, rows([*ANN.resources(), replaced, BOB.person()])):
        assert (found["501"]["subject_id"], found["501"]["heartrate"]) == ("7002", 80)
    renumbered = replace(ANN, number="777")
    found = rows(
        [
            *ANN.messages()[:2],
            renumbered.message("ADT^A50", 60, "MRG|||||501^^^NORTH"),
            renumbered.discharge(),
        ]
    )
    assert [(name, row["heartrate"], row["admitted"]) for name, row in found.items()] == [("777", 80, "0")]


def test_one_number_under_two_authorities_is_two_visits():
    south = [
        each.replace(b"^NORTH^", b"^SOUTH^") for each in replace(BOB, number="501", patient="7001").messages()
    ]
    assert {name: row["heartrate"] for name, row in rows([*ANN.messages(), *south]).items()} == {
        "501": 80,
        "south|501": 130,
    }
    named = rows([*south, *ANN.messages()], mapped(hl7={"authority": "NORTH"}))
    assert {row["subject_id"]: row["heartrate"] for row in named.values()} == {"7001": 80, "south|7001": 130}


@pytest.mark.parametrize(
    ("name", "kind", "value", "unit", "expected"),
    [
        ("8310-5", "NM", "37", "Cel", 98.6),
        ("8310-5", "NM", "98.6", "F", 98.6),
        ("8310-5", "NM", "37", "furlong", "unreadable"),
        ("8867-4", "NM", "80", "bpm", 80),
        ("8867-4", "SN", ">^200", "/min", pytest.approx(200, abs=0.01)),
        ("75636-1", "CWE", "LA1^3^LN", "", 3),
    ],
)
def test_values_and_units(name, kind, value, unit, expected):
    result = segment("OBX", {1: 1, 2: kind, 3: f"L1^Local^99L^{name}^^LN", 5: value, 6: unit, 11: "F"})
    found = rows([ANN.message("ADT^A04", 0, result)], mapped(hl7={"columns": {}}))["501"]
    assert [found[each] for each in ("temperature", "heartrate", "acuity") if found[each]] == [expected]


def test_a_birth_date_that_cannot_be_read_is_counted():
    assert rows([ANN.person() | {"birthDate": "15.04.1960"}, ANN.encounter()])["501"]["age"] == "unreadable"


def test_the_manuals_mapping():
    block = re.findall(r"```toml\n(.*?)```", (EXAMPLES.parents[1] / "docs/ehr.md").read_text(), re.DOTALL)[0]
    number = {"type": "number", "range": [0, 999]}
    columns = {"lactate": number, "creatinine": number | {"unit": "umol/L"}, "history": HEART}
    columns["arrival_mode"] = {"type": "category", "values": ["ambulance", "walk-in"]}

    def result(code, value, unit, minutes):
        return segment("OBX", {2: "NM", 3: code, 5: value, 6: unit, 14: stamp(ANN.at(minutes))})

    lactates = [result("LAC^^99LAB", value, "", at) for at, value in enumerate((2, 4, 3))]
    before = ANN.message("ORU^R01", -9000, result("2160-0", 1.5, "mg/dL", -9000), pv1={19: ""})
    told = [
        before,
        ANN.message("ADT^A04", 9, segment("PV2", {38: "A"}), *lactates, result("LAC^^other", 9, "", 5)),
    ]
    found = rows(told, mapped(columns, **tomllib.loads(block)))["501"]
    assert (found["lactate"], found["creatinine"], found["arrival_mode"]) == (4, 132.6, "ambulance")


def test_fields_and_outcomes_in_fhir():
    source = {"admitSource": {"coding": [{"code": "AMB", "display": "Ambulance"}]}}
    race = {"url": "race", "extension": [{"url": "ombCategory", "valueCoding": {"code": "2106-3"}}]}
    fields = {
        "mode": "Encounter.hospitalization.admitSource",
        "race": "Patient.extension(race).extension(ombCategory)",
    }
    columns = {name: {"type": "category", "values": ["ambulance", "2106-3"]} for name in fields}
    when = {"1": [{"died": True, "within": "1d"}, {"diagnosis": "A41*"}]}
    table = {"columns": {name: {"field": each} for name, each in fields.items()}}
    schema = mapped(columns, fhir=table | {"outcomes": {"admitted": {"when": when, "otherwise": "0"}}})

    def found(died, *more):
        person = ANN.person() | {"extension": [race], "deceasedDateTime": ANN.at(died).isoformat()}
        return rows([person, ANN.encounter() | {"hospitalization": source}, *more], schema)["501"]

    assert (found(9)["mode"], found(9)["race"]) == ("ambulance", "2106-3")
    assert [
        each["admitted"] for each in (found(1600), found(1700), found(1700, condition(ANN, "A41.9", None)))
    ] == ["1", "0", "1"]


def test_references_of_every_form():
    def found(patient, visit):
        names = {"subject": patient, "encounter": {"reference": visit}}
        entries = [
            ("urn:uuid:p", ANN.person()),
            ("urn:uuid:e", ANN.encounter()),
            ("", ANN.observation("sbp", 99) | names),
        ]
        told = bundle([], "transaction", entry=[{"fullUrl": url, "resource": each} for url, each in entries])
        return rows([told])["501"]["sbp"]

    assert found({"reference": "urn:uuid:p"}, "urn:uuid:e") == 99
    assert (
        found({"reference": "https://ehr.example/r4/Patient/P7001/_history/2"}, "Encounter/E501/_history/1")
        == 99
    )
    assert found({"reference": f"Patient?identifier={PATIENTS}|007001"}, "Encounter?identifier=x|501") == 99
    assert found({"reference": "Patient/p7001"}, "Encounter/e501") is None


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"columns": {"pain": {"field": "Encounter.hospitalization.dischargeDisposition"}}}, "would leak"),
        ({"columns": {"hartrate": {"code": "1"}}}, "did you mean 'heartrate'"),
        ({"columns": {"pain": {"from": "prior_visits"}}}, "how far back"),
        ({"columns": {"gender": {"values": {"female": "W"}}}}, "none of the schema's values"),
        (
            {"outcomes": {"admitted": {"when": {"yes": {"field": "Encounter.partOf"}}}}},
            "not among the classes",
        ),
    ],
)
def test_a_mapping_that_does_not_fit(table, reason):
    with pytest.raises(ValueError, match=reason):
        mapped(fhir=table)
