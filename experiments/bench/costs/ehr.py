"""How fast a node takes HL7 and FHIR, and how soon it answers a CDS Hooks call."""

import json
import os
import socket
import tempfile
import time
import tomllib
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import jwt
import numpy as np
import psutil
from cryptography.hazmat.primitives.asymmetric import ec

from wardmesh.experiments.bench.costs.client import PATIENCE_S, ApiClient
from wardmesh.experiments.bench.open_data import data_file
from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.faults.cluster import Cluster
from wardmesh.experiments.faults.health_record import PATIENTS, Visit, exchange, visits
from wardmesh.experiments.faults.node import Node, until
from wardmesh.experiments.launch.daemons import free_addresses
from wardmesh.experiments.reports.page import Cell, Section, Table
from wardmesh.models.registry import DEFAULT_STRATEGY
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store.events.intake import EventIntake
from wardmesh.streams.ehr.folders import Export, batches_of, event_files
from wardmesh.streams.ehr.formats import pieces
from wardmesh.streams.ehr.plan import EventPlan
from wardmesh.streams.errors import InputError
from wardmesh.streams.schema import Schema

VISITS = 2_000
CALLS = 300
ISSUER = "https://ehr.example"
_MIMIC = "mimic-iv-fhir-demo-2.1.0/fhir/MimicEncounterED.ndjson.gz"
_SCHEMA = """
name = "bench-ehr"
label = "admitted"
classes = ["0", "1"]
id = "stay_id"
patient = "subject_id"
synthetic = true
[columns]
age = { type = "number", range = [0, 120] }
gender = { type = "category", values = ["F", "M"] }
temperature = { type = "number", unit = "degF", range = [30, 115] }
heartrate = { type = "number", unit = "/min", range = [0, 350] }
resprate = { type = "number", unit = "/min", range = [0, 150] }
o2sat = { type = "number", unit = "%", range = [0, 100] }
sbp = { type = "number", unit = "mmHg", range = [0, 375] }
dbp = { type = "number", unit = "mmHg", range = [0, 300] }
pain = { type = "number", range = [0, 10] }
acuity = { type = "number", range = [1, 5] }
chiefcomplaint = { type = "text", terms = { chest = ["chest pain"], breath = ["dyspnea"] } }
"""
_MAPPING = """
visits.quiet = "1s"
hl7.outcomes.admitted = { when.1 = { field = "PV1-36", is = "09" }, otherwise = "0" }
[fhir]
columns = { pain.code = ["72514-3", "98137-3"], acuity.code = ["75636-1", "56839-4"] }
[fhir.outcomes.admitted]
when.1 = { field = "Encounter.hospitalization.dischargeDisposition", is = "ADMITTED" }
otherwise = "0"
"""


def run(bench: Bench, count: int = VISITS) -> Section:
    parts = bench.parts({"hl7": _hl7, "fhir": _fhir, "mimic": _mimic, "cds": _cds})
    made = list(visits(count, bench.options.seed))
    with tempfile.TemporaryDirectory() as scratch, Cluster(Path(scratch)) as cluster:
        return Section("The health record", [part(bench, cluster, made) for part in parts.values()])


def _node(cluster: Cluster, name: str, **config: Any) -> Node:
    schema = Schema.model_validate(tomllib.loads(_SCHEMA))
    [node] = cluster.make(name, strategy=DEFAULT_STRATEGY, schema=schema, every=10**9, **config)
    node.folder.mapping.write_text(_MAPPING)
    return node


def _load() -> str:
    return f"The machine's load was {psutil.getloadavg()[0]:.1f} on {psutil.cpu_count()} cores."


def _hl7(_: Bench, cluster: Cluster, made: list[Visit]) -> Table:
    [listen] = free_addresses(1)
    node, (host, port) = _node(cluster, "hl7", hl7={"listen": listen}).start(), listen.split(":")
    messages = [each for visit in made for each in visit.messages()]
    until(lambda: (live := node.live()) and "hl7" in live.sources)
    with socket.create_connection((host, int(port)), PATIENCE_S) as connection:
        began, cpu = time.monotonic(), node.cpu_s()
        accepted = sum(b"MSA|AA|" in exchange(connection, each) for each in messages)
        seconds, cpu = time.monotonic() - began, node.cpu_s() - cpu
    until(lambda: node.count("stored") == len(made))
    node.stop()
    columns = ["Messages accepted", "A second", "A CPU second", "Records", "The disk's syncs a second"]
    row: list[Cell] = [accepted, accepted / seconds, accepted / cpu, node.count("stored"), _syncs(node.path)]
    note = (
        "One sender, which waits for each answer; each message is on disk by then. A third have nine results."
    )
    return Table("HL7 by MLLP", columns, [row], f"{note} {_load()}")


def _syncs(folder: Path, count: int = 200) -> float:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        began = time.monotonic()
        for _ in range(count):
            file.write(bytes(4096))
            os.fsync(file.fileno())
    return count / (time.monotonic() - began)


def _fhir(bench: Bench, cluster: Cluster, made: list[Visit]) -> Table:
    lines = [json.dumps(each).encode() + b"\n" for visit in made for each in visit.resources()]
    return _reading(bench, cluster, "made-up", lines)


def _mimic(bench: Bench, cluster: Cluster, _: list[Visit]) -> Table:
    paths = event_files(data_file(_MIMIC).parent)[1]
    lines = [each.content.strip() + b"\n" for path in paths for each in pieces(path, "fhir") if each.content]
    return _reading(bench, cluster, "mimic", lines)


def _reading(bench: Bench, cluster: Cluster, title: str, lines: list[bytes]) -> Table:
    path = cluster.root / "export.ndjson"
    path.write_bytes(b"".join(lines))
    times: dict[str, list[float]] = {}
    for number in range(bench.seeds):
        setup = Setup.load(_node(cluster, f"{title}{number}").path)
        with setup.folder.open() as database:
            for name, job in _ways_to_read(path, setup, EventIntake(database, setup)).items():
                began = time.process_time()
                job()
                times.setdefault(name, []).append(time.process_time() - began)
    plain = min(times["json.loads"])
    rows: list[list[Cell]] = [
        [name, len(lines) / min(each), plain / min(each)] for name, each in times.items()
    ]
    note = f"{len(lines):,} lines of {path.stat().st_size // len(lines)} bytes; the best of {bench.seeds}."
    return Table(
        f"FHIR: {title}", ["From the same file", "Lines a CPU second", "Against json.loads"], rows, note
    )


def _ways_to_read(path: Path, setup: Setup, events: EventIntake) -> dict[str, Callable[[], object]]:
    def loads() -> None:
        with path.open("rb") as file:
            deque(map(json.loads, file), 0)

    return {
        "json.loads": loads,
        "Read into events": lambda: deque(batches_of([path], EventPlan(setup.schema, "fhir")), 0),
        "And assembled, as by `check`": lambda: list(
            Export(path, setup.schema, frozenset(), "learn").chunks()
        ),
        "Read and stored by a node": lambda: events.store_files(path, time.time, lambda _: None),
        "Its visits stored as records": lambda: events.settle_history("fhir", time.time()),
    }


def _cds(_: Bench, cluster: Cluster, made: list[Visit]) -> Table:
    [listen], key = free_addresses(1), ec.generate_private_key(ec.SECP384R1())
    url, callers = f"http://{listen}", [{"issuer": ISSUER, "jwks_file": "ehr.json"}]
    node = _node(cluster, "cds", http={"listen": listen}, cds={"url": url, "callers": callers})
    public = jwt.get_algorithm_by_name("ES384").to_jwk(key.public_key(), as_dict=True)
    (node.path / "ehr.json").write_text(json.dumps({"keys": [{**public, "kid": "1"}]}))
    node.edit("mapping.toml", "[fhir]", f'[fhir]\npatient_system = "{PATIENTS}"')
    (node.path / "inbox").mkdir(exist_ok=True)
    (node.path / "inbox" / "past.hl7").write_bytes(
        b"".join(each for visit in made for each in visit.messages())
    )
    with closing(ApiClient(node.start().folder)) as client:
        until(lambda: node.count("learned") == len(made))
        client.wait_for("model")
    rows: list[list[Cell]] = []
    with closing(HTTPConnection(listen, timeout=PATIENCE_S)) as connection:
        for repeats in (1, 22):
            seconds, cpu = [], node.cpu_s()
            for visit in made[:CALLS]:
                claims = {"iss": ISSUER, "aud": f"{url}/cds-services/patient-view", "jti": str(uuid.uuid4())}
                token = jwt.encode(claims | {"exp": int(time.time()) + 60}, key, "ES384", {"kid": "1"})
                headers, body = (
                    {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
                    _call(visit, repeats),
                )
                began = time.perf_counter()
                connection.request("POST", "/cds-services/patient-view", body, headers)
                if not json.loads(answer := connection.getresponse().read()).get("cards"):
                    raise InputError(f"the daemon gave no card: {answer.decode()}")
                seconds.append(time.perf_counter() - began)
            milliseconds = (1000 * np.percentile(seconds, [50, 99])).tolist()
            rows.append(
                [repeats * len(made[0].values), *milliseconds, 1000 * (node.cpu_s() - cpu) / len(seconds)]
            )
    note = f"{len(seconds)} calls each, signed with ES384, and explained. {_load()}"
    return Table("CDS Hooks", ["Observations", "Median ms", "99th percentile ms", "CPU ms"], rows, note)


def _call(visit: Visit, repeats: int) -> bytes:
    def found(resources: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "resourceType": "Bundle",
            "type": "searchset",
            "entry": [{"resource": each} for each in resources],
        }

    observed = [
        visit.observation(*each, minute, minute) for minute in range(repeats) for each in visit.values.items()
    ]
    prefetch = {
        "patient": visit.person(),
        "encounters": found([visit.encounter(ended=False)]),
        "observations": found(observed),
    }
    context = {"userId": "Practitioner/1", "patientId": visit.person()["id"]}
    call = {
        "hook": "patient-view",
        "hookInstance": str(uuid.uuid4()),
        "context": context,
        "prefetch": prefetch,
    }
    return json.dumps(call).encode()
