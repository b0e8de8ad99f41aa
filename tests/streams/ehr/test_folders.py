"""`check` on exports, and erasing a patient from them."""

import gzip
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.node.cluster import wardmesh
from tests.streams.ehr.kit import ANN, BOB, EXAMPLES, NUMBERS, SCHEMA, bundle, line, mapped, numbers, triage
from wardmesh.streams import erasure
from wardmesh.streams.ehr.batches import EventBatch
from wardmesh.streams.ehr.collection import Collection
from wardmesh.streams.ehr.fhir.reading import FhirReader
from wardmesh.streams.ehr.folders import Export
from wardmesh.streams.ehr.hl7.mllp import framed
from wardmesh.streams.ehr.plan import EventPlan
from wardmesh.streams.errors import InputError
from wardmesh.streams.files import read_file
from wardmesh.streams.parsing.validation import check_frame

READER = FhirReader(EventPlan(mapped(), "fhir"))
MESSAGES = [*ANN.messages(), *BOB.messages()]
RESOURCES = [*ANN.resources(), *BOB.resources()][::-1]
FORMS = {
    "plain.hl7": b"".join(MESSAGES),
    "batch.txt": b"\r\n".join([b"FHS|^~\\&", b"BHS|^~\\&", *MESSAGES, b"BTS|6", b"FTS|1"]),
    "framed.dat": b"".join(map(framed, MESSAGES)),
    "wide.hl7": b"\n".join(MESSAGES).decode().encode("utf-16"),
    "export.ndjson.gz": gzip.compress(b"".join(map(line, RESOURCES))),
    "windows.ndjson": b"\xef\xbb\xbf" + b"\r\n".join(line(each).strip() for each in RESOURCES),
    "bundle.json": json.dumps(bundle(RESOURCES), indent=2, sort_keys=True).encode(),
    "nested.json": line(bundle([bundle(RESOURCES)], "batch-response")),
    "list.json": json.dumps(RESOURCES, indent=1).encode(),
}


def pulses(path):
    records = read_file(path, mapped(), purpose="learn").records
    return dict(zip(records.ids, records.values[:, list(SCHEMA.columns).index("heartrate")], strict=True))


def test_the_fhir_demo_gives_the_csv_demos_triage_values(data):
    files = "--schema", EXAMPLES / "schema.toml", "--mapping", EXAMPLES / "fhir.toml"
    done = wardmesh("check", *files, data / "mimic-iv-fhir-demo-2.1.0", "--print")
    found, stays = pd.read_csv(io.StringIO(done.stdout)).set_index("stay_id").sort_index(), triage(data)
    pd.testing.assert_frame_equal(found[NUMBERS].astype("float32"), numbers(stays))
    assert len(found) == 222 and found[["subject_id", "gender"]].equals(stays[["subject_id", "gender"]])
    assert found.admitted.tolist() == stays.hadm_id.notna().tolist()
    flags = check_frame(stays.assign(age=1), SCHEMA, purpose="predict").records.values[:, 10:]
    assert (found.filter(like="chiefcomplaint.").to_numpy() == flags).all() and flags.sum() > 50
    assert "have no `issued`" in done.stderr


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_file_is_read_and_can_lose_a_patient(tmp_path, name):
    (path := tmp_path / name).write_bytes(FORMS[name])
    assert pulses(path) == {"501": 80, "502": 130}
    found = erasure.erase(path, erasure.Search(mapped(), "7001".__eq__, lambda _: False))
    assert (found.rows, found.doubts) == (5 if "json" in name else 3, [])
    left = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
    assert pulses(path) == {"502": 130} and b"7001" not in left and b"Chest" not in left


def test_bad_lines_are_named_and_the_rest_is_read(tmp_path):
    bad = [b"# export\n", b'{"resourceType": "Obs\n', line({"resourceType": "Visit"}), b"[" * 10**5 + b"\n"]
    bad += [
        line(ANN.observation("pain", 1) | change) for change in ({"issued": "secret"}, {"code": "secret"})
    ]
    (tmp_path / "a.ndjson").write_bytes(b"".join([*bad, *map(line, RESOURCES)]))
    (tmp_path / "log.ndjson").write_text('{"eventId": "kickoff"}\n')
    export = Export(tmp_path, mapped(), frozenset(), "learn")
    notes = "\n".join(export.notes())
    assert len(export.visits) == 2 and notes.count("a.ndjson, line") == 6 and "secret" not in notes
    assert "passed over: log.ndjson" in notes
    with pytest.raises(InputError, match="line 1: it is not JSON"):
        read_file(tmp_path, mapped(), purpose="predict")


def test_slips(tmp_path):
    with pytest.raises(InputError, match="holds no HL7 messages or FHIR resources"):
        pulses(tmp_path)
    (tmp_path / "a.hl7").write_bytes(FORMS["plain.hl7"])
    with pytest.raises(InputError, match=r"needs a mapping with a table \[hl7\]"):
        read_file(tmp_path, SCHEMA, purpose="learn")
    with pytest.raises(InputError, match="does not say where 'lactate' is found"):
        read_file(tmp_path, mapped({"lactate": {"type": "number", "range": [0, 30]}}), purpose="learn")
    (tmp_path / "b.json").write_bytes(FORMS["bundle.json"])
    with pytest.raises(InputError, match="both HL7 and FHIR"):
        pulses(tmp_path)


JUNK = st.recursive(
    st.sampled_from(
        [None, True, -1, 10**30, 1e300, "", "x", "0001-01-01", "9999-12-31T23:59:59-14:00", "Patient/"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["coding", "value", "reference", "start"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.integers(0, 4), st.randoms(), JUNK)
def test_a_damaged_resource_is_refused_or_read_and_never_raises(which, random, junk):
    resources = ANN.resources()
    parent = resources[which]
    while isinstance(parent[key := random.choice(list(parent))], dict) and random.random() < 0.7:
        parent = parent[key]
    parent[key], batch, collection = junk, EventBatch(), Collection(READER.plan)
    batch.add_json(READER, line(bundle(resources)), 1)
    collection.add(batch.events)
    assert batch.read == 5 and len([each.cells(READER.plan) for each in collection.rows()]) <= 1
