"""CDS Hooks and RiskAssessments, from a real daemon."""

import json
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from fhir.resources.R4B.bundle import Bundle
from fhir.resources.R4B.riskassessment import RiskAssessment
from typer.testing import CliRunner

from tests.node.cluster import until
from tests.node.ehr.server import StandIn
from tests.node.web.conftest import knowing_bayes
from tests.node.web.ward import client, command, token
from tests.streams.ehr.kit import ANN, MAPPING, SCHEMA, bundle, line
from wardmesh.cli import ehr
from wardmesh.experiments.faults.health_record import visits
from wardmesh.experiments.launch.daemons import free_addresses
from wardmesh.node.admin.doctor import examine

KEY, OTHER_KEY = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
PATH = "/cds-services/patient-view"
PREFETCH = {
    "patient": ANN.person(),
    "encounters": bundle([ANN.encounter(ended=False)]),
    "observations": bundle([ANN.observation("heartrate", 190, 31, 31), *ANN.resources()[2:]]),
}
NOW = replace(ANN, number="888", arrived=datetime.now(UTC))


@pytest.fixture(scope="module")
def server():
    with StandIn() as made:
        yield made


@pytest.fixture(scope="module")
def node(tmp_path_factory, server):
    [listen] = free_addresses(1)
    public = jwt.get_algorithm_by_name("ES384").to_jwk(KEY.public_key(), as_dict=True)
    server.scripted += [("jwks", 200, {}, {"keys": [public | {"kid": "1"}]})] * 99
    cds = {"url": f"http://{listen}", "callers": [{"issuer": "ehr", "jwks_url": f"{server.url}/jwks"}]}
    tables = {"http": {"listen": listen}, "cds": cds, "fhir": {"url": server.url, "every": "1d"}}
    with knowing_bayes(tmp_path_factory.mktemp("cds")) as cluster:
        [made] = cluster.make("north", strategy="bayes", schema=SCHEMA, every=10**9, **tables)
        made.folder.mapping.write_text(MAPPING)
        (made.path / "inbox").mkdir(exist_ok=True)
        messages = [each for visit in visits(300) for each in visit.messages()]
        (made.path / "inbox" / "feed.hl7").write_bytes(b"".join([*messages, *NOW.messages()[:2]]))
        made.start()
        until(lambda: made.live() and made.status().model)
        yield made


@pytest.fixture
def http(node):
    with client(node) as opened:
        yield opened


@pytest.fixture
def risk(http):
    """Of Ann, by the plain route."""
    record = {"age": 63, "gender": "F", **ANN.values}
    return http.post("/v1/predict", json={"records": [record]}).json()["predictions"][0]["probabilities"]["1"]


def signed(http, key=KEY, algorithm="ES384", **claims):
    usual = {
        "iss": "ehr",
        "aud": str(http.base_url.join(PATH)),
        "exp": time.time() + 60,
        "jti": uuid.uuid4().hex,
    }
    given = {name: claim for name, claim in (usual | claims).items() if claim}
    return jwt.encode(given, key, algorithm, {"kid": "1"})


def call(http, prefetch=PREFETCH, bearer=None, **context):
    body = {"hook": "patient-view", "hookInstance": "1", "context": {"patientId": "P7001", **context}}
    headers = {"Authorization": f"Bearer {bearer or signed(http)}"}
    return http.post(PATH, json=body | {"prefetch": prefetch}, headers=headers)


def percentage(assessment):
    RiskAssessment.model_validate(assessment)
    return assessment["prediction"][0]["probabilityDecimal"]


def test_a_card_has_the_risk_of_the_row_that_would_be_learned(node, http, risk):
    services = httpx.get(http.base_url.join("/cds-services"), trust_env=False).json()["services"]
    assert [each["hook"] for each in services] == ["patient-view", "encounter-start"]
    assert (
        services[0]["prefetch"].keys() == PREFETCH.keys()
        and "8867-4" in services[0]["prefetch"]["observations"]
    )
    [card] = call(http).json()["cards"]
    assert card["summary"] == f"Admission to hospital: {risk:.0%}" and card["indicator"] == "warning"
    assessment = card["suggestions"][0]["actions"][0]["resource"]
    assert percentage(assessment) == pytest.approx(100 * risk, abs=1e-3)
    assert (assessment["subject"], assessment["encounter"]) == (
        {"reference": "Patient/P7001"},
        {"reference": "Encounter/E501"},
    )
    assert assessment["occurrenceDateTime"] == ANN.at(30).isoformat()
    assert next(each for each in examine(node.path) if each.subject == "cds").ok


def test_no_card_without_this_patients_open_visit(http):
    over = PREFETCH | {"encounters": bundle([ANN.encounter()])}
    for answer in (call(http, over), call(http, patientId="P9"), call(http, PREFETCH | {"encounters": None})):
        assert answer.json() == {"cards": []}
    assert call(http, over, encounterId="E501").json()["cards"]
    assert "Not recorded" in call(http, PREFETCH | {"observations": None}).json()["cards"][0]["detail"]


def test_what_the_prefetch_lacks_is_fetched_or_refused(http, server):
    paged = PREFETCH | {"observations": bundle([], link=[{"relation": "next", "url": "elsewhere"}])}
    server.put(*ANN.resources())
    for prefetch in (paged, {"encounters": PREFETCH["encounters"]}):
        assert call(http, prefetch).json()["cards"][0]["summary"] == call(http).json()["cards"][0]["summary"]
    server.scripted.append(("Observation", 500, {}, {}))
    assert call(http, paged).status_code == 412


def test_only_a_known_caller_is_answered(node, http):
    used = signed(http)
    assert call(http, bearer=used).status_code == 200
    wrong = [{"key": OTHER_KEY}, {"key": None, "algorithm": "none"}, {"key": "s" * 48, "algorithm": "HS384"}]
    wrong += [
        {"iss": "other"},
        {"aud": "other"},
        {"aud": None},
        {"exp": time.time() - 1},
        {"exp": None},
        {"jti": None},
    ]
    for bearer in (used, token(node), "a.b.c", *(signed(http, **each) for each in wrong)):
        assert call(http, bearer=bearer).status_code == 401
    assert http.get("/v1/status", headers={"Authorization": f"Bearer {signed(http)}"}).status_code == 401
    assert call(http, patientId=7).status_code == call(http, []).status_code == 400


def test_risk_assessments(node, http, risk, tmp_path):
    answer = http.post("/fhir/RiskAssessment/$predict", json=bundle(ANN.resources()))
    Bundle.model_validate(answer.json())
    posted = answer.json()["entry"][0]["resource"]
    (tmp_path / "a.ndjson").write_bytes(b"".join(map(line, ANN.resources())))
    written = json.loads(CliRunner().invoke(ehr.commands, ["predict", str(node.path), str(tmp_path)]).output)
    assert posted["identifier"] == written["identifier"] and posted["status"] == "final"
    assert [percentage(posted), percentage(written)] == pytest.approx([100 * risk] * 2, abs=1e-3)
    assert float(
        command("predict", node.path, tmp_path).output.splitlines()[1].split(",")[1]
    ) == pytest.approx(risk)
    found, foreign = (
        http.get("/fhir/RiskAssessment", params={"patient": each, "encounter": 888}).json()
        for each in (7001, 7002)
    )
    assert percentage(found["entry"][0]["resource"]) > 0 and (found["total"], foreign["total"]) == (1, 0)
    assert found["entry"][0]["resource"]["status"] == "preliminary"
    refused = http.post("/fhir/RiskAssessment/$predict", json={"resourceType": "Nothing"})
    assert (refused.status_code, refused.json()["resourceType"]) == (400, "OperationOutcome")
