import asyncio
import json
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from typer.testing import CliRunner

from tests.node.cluster import until
from tests.node.ehr.server import StandIn
from tests.node.ehr.ward import stored
from tests.streams.ehr.kit import ANN, BOB, MAPPING, SCHEMA, bundle, line
from wardmesh.cli import ehr
from wardmesh.node.runtime.backfill import store_history
from wardmesh.node.runtime.sources.fhir import FhirSource, connect, poll
from wardmesh.node.store.events.visits import Horizon
from wardmesh.streams.ehr.fhir import client
from wardmesh.streams.errors import InputError

BOTH = {"501": (80, 0), "502": (130, 1)}
LONG_AGO = "2024-04-01T00:00:00Z"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT_S", 0.001)
    with StandIn() as made:
        made.put(*ANN.resources(), *BOB.resources(), at=LONG_AGO)
        yield made


@pytest.fixture
def connected(make_ward, server):
    def make(**settings):
        ward = make_ward(fhir={"url": server.url, "client_id": "node", **settings})
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (ward.node.path / "fhir.key").write_bytes(
            ec.generate_private_key(ec.SECP384R1()).private_bytes(*form)
        )
        register(server, ward.node)
        return ward

    return make


def register(server, node):
    server.jwks = json.loads(CliRunner().invoke(ehr.commands, ["key", str(node.path)]).output)
    assert "d" not in server.jwks["keys"][0]


def polled(ward):
    async def call(function, *arguments):
        return function(*arguments)

    async def once():
        async with connect(ward.desk.setup) as server:
            return await poll(server, ward.events, call)

    horizon = Horizon(asyncio.run(once()), calm=True, whole=True)
    while ward.events.settle("fhir", horizon, time.time())[0]:
        pass
    return stored(ward.node, ["501", "502", "503"])


@pytest.mark.parametrize("mode", ["search", "bulk"])
def test_changes_and_deletions_follow(connected, server, mode):
    ward = connected(mode=mode)
    assert "it gives a token" in FhirSource.examine(ward.desk.setup)
    assert polled(ward) == BOTH
    ward.events.expire(time.time() + 10**7)
    server.put(*replace(ANN, number="503").resources()[1:])
    server.delete("Encounter/E502")
    ward.desk.database.execute("DELETE FROM events")
    server.put(BOB.encounter(), at=LONG_AGO)
    server.requests.clear()
    assert polled(ward) == {**BOTH, "503": (80, 0)}
    assert len(server.asked("Patient/P7001")) == 1 and server.asked("_since=")
    server.delete("Encounter/E503")
    assert polled(ward) == BOTH
    assert bool(server.asked("DELETE /r4/job")) == (mode == "bulk")


def test_what_comes_while_the_node_watches_is_known_only_then(connected, server):
    ward = connected()
    polled(ward)
    cursor = ward.events.heard("fhir")["cursor"]
    ward.events.end_poll(cursor["until"], cursor | {"first": 0})
    recent = replace(ANN, number="503", arrived=datetime.now(UTC) - timedelta(minutes=45))
    server.put(recent.encounter(ended=False), recent.observation("heartrate", 99, issued=None))
    assert polled(ward)["503"] == (None, -1)


def test_retries_renewals_and_an_expired_search(connected, server):
    ward = connected()
    server.scripted += [
        ("Encounter", 429, {"Retry-After": 1}, {}),
        ("Observation", 503, {}, {}),
        ("token", 502, {}, {}),
    ]
    server.scripted += [
        ("Observation", 401, {}, {}),
        ("at=2", 410, {}, {}),
        ("Patient?", 200, {"Content-Length": 99}, {}),
    ]
    assert polled(ward) == BOTH and not server.scripted and len(server.assertions) == 2
    first, second, *_ = server.asked("/Encounter?")
    assert second[2] - first[2] >= 1 and first[1]["Prefer"] == "handling=strict"


def test_only_the_configured_hosts_are_called_and_only_one_gets_the_token(connected, server):
    with StandIn() as other:
        page = bundle([], link=[{"relation": "next", "url": f"{other.url}/Encounter"}])
        server.scripted.append(("Encounter", 200, {}, page))
        with pytest.raises(InputError, match="add it to `hosts`"):
            polled(connected())
        assert not other.requests
        other.scripted.append(("bucket", 200, {}, b"".join(map(line, [ANN.encounter(), BOB.encounter()]))))
        server.scripted.append(("file/Encounter", 307, {"Location": f"{other.url}/bucket"}, {}))
        assert polled(connected(mode="bulk", hosts=[other.host])) == BOTH
        assert [each[1]["Authorization"] for each in other.requests] == [None]
    files = [{"url": f"{server.url}/open/file/{kind}"} for kind in ("Patient", "Encounter", "Observation")]
    server.manifest = {"requiresAccessToken": False, "output": files, "deleted": []}
    assert polled(connected(mode="bulk")) == BOTH
    assert {each[1]["Authorization"] for each in server.asked("open/")} == {None}


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            [("Observation", 500, {}, {"issue": [{"code": "exception", "diagnostics": "7001"}]})] * 5,
            r"500 \(exception\)$",
        ),
        ([("Observation", 200, {}, b"<html>")], "no FHIR Bundle"),
        (
            [("Observation", 200, {}, bundle([], link=[{"relation": "next", "url": "Observation"}]))] * 2,
            "circle",
        ),
        ([("token", 400, {}, {"error": "invalid_client"})], "invalid_client.*wardmesh fhir key"),
    ],
)
def test_a_poll_that_fails_loses_nothing(connected, server, script, cause):
    ward, server.scripted = connected(), list(script)
    with pytest.raises(InputError, match=cause):
        polled(ward)
    assert polled(ward) == BOTH


def test_an_export_is_taken_up_again_unless_it_is_incomplete(connected, server):
    ward = connected(mode="bulk", group="ed")
    server.scripted += [
        ("job", 202, {"Retry-After": 0}, {}),
        *[("file/Obs", 200, {"Content-Length": 99}, {})] * 5,
    ]
    with pytest.raises(InputError, match="broke off"):
        polled(ward)
    server.manifest = {"error": [{"url": f"{server.url}/problems"}]}
    server.scripted.append(
        ("problems", 200, {}, {"resourceType": "OperationOutcome", "issue": [{"severity": "error"}]})
    )
    with pytest.raises(InputError, match="incomplete"):
        polled(ward)
    assert len(server.asked("Group/ed/$export")) == 1 and ward.events.heard("fhir")["partial"]
    server.manifest = {}
    assert polled(ward) == BOTH and not server.asked("_since")


def test_backfill_from_the_server_and_from_a_folder(connected, tmp_path):
    ward = connected()
    assert store_history(ward.desk.database, ward.desk.setup, "fhir", lambda _: None).stored == 2
    (tmp_path / "past").mkdir()
    (tmp_path / "past" / "a.hl7").write_bytes(
        b"".join([*ANN.messages(), *replace(BOB, number="503").messages()])
    )
    receipt = store_history(ward.desk.database, ward.desk.setup, tmp_path / "past", lambda _: None)
    assert receipt.stored == 1
    assert ward.desk.database.column("SELECT due FROM records") == [-1] * 3


def test_a_daemon_outlasts_the_servers_fault(cluster, server):
    settings = {"url": server.url, "client_id": "node", "every": 0.5}
    [node] = cluster.make("north", strategy="bayes", schema=SCHEMA, every=10**9, fhir=settings)
    node.folder.mapping.write_text(MAPPING)
    register(server, node)
    server.scripted += [("Observation", 403, {}, {})] * 10**4
    node.start()
    until(
        lambda: (
            node.live()
            and len(server.asked("Observation")) > 5
            and "fhir" in [each.kind for each in node.status().alarms]
        )
    )
    assert node.count("stored") == 0
    server.scripted.clear()
    until(lambda: node.count("learned") == 2 and "fhir" not in [each.kind for each in node.status().alarms])
    assert stored(node, list(BOTH)) == BOTH
