"""A real daemon, with real senders."""

import re
import socket
import ssl
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.conftest import program
from tests.node.cluster import until
from tests.node.ehr.ward import stored
from tests.streams.ehr.kit import ANN, BOB, MAPPING, NUMBERS, SCHEMA, as_visits, line, numbers, triage
from wardmesh.experiments.faults.health_record import exchange
from wardmesh.experiments.launch.daemons import free_addresses
from wardmesh.node.admin.doctor import examine
from wardmesh.streams.ehr.hl7.message import MAX_MESSAGE_BYTES
from wardmesh.streams.ehr.hl7.mllp import framed
from wardmesh.streams.ehr.settings import Hl7Settings


def make(cluster, **settings):
    [listen] = free_addresses(1)
    [node] = cluster.make(
        "north", strategy="bayes", schema=SCHEMA, every=10**9, hl7={"listen": listen, **settings}
    )
    node.folder.mapping.write_text(MAPPING)
    return node, ("127.0.0.1", int(listen.rpartition(":")[2]))


def listening(node):
    return until(lambda: (live := node.live()) and (state := live.sources.get("hl7")) and not state.problem)


def mllp_send(address, path, messages):
    path.write_bytes(b"".join(messages))
    command = [
        sys.executable,
        "-c",
        "import hl7.client as c; c.mllp_send()",
        "--loose",
        "-f",
        path,
        "-p",
        str(address[1]),
        address[0],
    ]
    return subprocess.Popen(
        [command[0], "-u", *command[1:]], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )


def test_mimics_stays_with_duplicates_corrections_and_a_kill(cluster, data, tmp_path):
    stays, messages = triage(data), []
    for number, visit in enumerate(as_visits(stays)):
        opened, results, discharge = visit.messages()
        if number % 3 == 0 and "heartrate" in visit.values:
            wrong = replace(visit, values={**visit.values, "heartrate": 222}).messages()[1]
            results = wrong + visit.results({"heartrate": visit.values["heartrate"]}, 5, 12, "C") + wrong
        late = visit.results({"heartrate": 199, "sbp": 55}, 5, 31, "C") * (number % 5 == 0)
        messages += [opened, results, late, discharge, discharge * (number % 7 == 0)]
    node, address = make(cluster)
    listening(node.start())
    with mllp_send(address, tmp_path / "all.hl7", messages) as sender:
        answers = [sender.stdout.readline() for _ in range(400)]
        node.kill()
        acknowledged = b"".join([*answers, sender.stdout.read()]).count(b"MSA|AA|")
    each = re.split(b"(?=MSH)", b"".join(messages))[1:]
    assert 400 <= acknowledged < len(each)
    listening(node.start())
    with mllp_send(address, tmp_path / "rest.hl7", each[acknowledged:]) as sender:
        assert sender.stdout.read().count(b"MSA|AA|") == len(each) - acknowledged
    until(lambda: node.count("learned") == 222)
    names = [str(name) for name in stays.index]
    for column in NUMBERS:
        found = stored(node, names, column)
        np.testing.assert_array_equal(
            np.array([found[name][0] for name in names], "f4"), numbers(stays)[column]
        )
    assert [found[name][1] for name in names] == stays.hadm_id.notna().tolist()
    assert node.count("stored") == 222 and node.status().health_record[0].open_visits == 0


def test_mutual_tls_bad_messages_and_the_inbox(cluster, tmp_path):
    for name in ("node", "sender", "stranger"):
        request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -days 1"
        files = (
            f"-keyout {tmp_path}/{name}.key -out {tmp_path}/{name}.pem -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(
            [program("openssl"), *request.split(), *files.split()], check=True, capture_output=True
        )
    node, address = make(cluster, certificate="../node.pem", key="../node.key", senders="../sender.pem")

    def connect(name):
        context = ssl.create_default_context(cafile=tmp_path / "node.pem")
        if name:
            context.load_cert_chain(tmp_path / f"{name}.pem", tmp_path / f"{name}.key")
        return context.wrap_socket(socket.create_connection(address, 60), server_hostname=address[0])

    def finding():
        return next(each for each in examine(node.path) if each.subject == "hl7")

    with socket.create_server(address):
        assert "cannot listen" in finding().message
        node.start()
        until(lambda: (live := node.live()) and "hl7" in live.sources)
        assert "hl7" in [each.kind for each in node.status().alarms]
    listening(node)
    assert finding().ok
    opened, results, discharge = ANN.messages()
    for name in (None, "stranger"):
        with pytest.raises(OSError), connect(name) as connection:
            exchange(connection, opened)
    with connect("sender") as connection, pytest.raises(OSError):
        connection.sendall(b"POST / HTTP/1.1\r\n\r\n" + framed(opened))
        exchange(connection, opened)
    with connect("sender") as connection:
        bad = [
            b"\xff\xfe junk",
            opened + bytes(range(65, 91)) * (MAX_MESSAGE_BYTES // 20),
            results.replace(b"7001", b""),
        ]
        codes = [
            exchange(connection, each).split(b"MSA|")[1][:2] for each in (opened, *bad, results, discharge)
        ]
    assert codes == [b"AA", b"AE", b"AE", b"AE", b"AA", b"AA"]
    refused, reasons = sorted((node.path / "quarantine").iterdir())
    assert bad[2] in refused.read_bytes() and len(reasons.read_text().splitlines()) == 3
    for place, resource in enumerate(BOB.resources()[::-1]):
        (node.path / "inbox" / f"{place}.ndjson").write_bytes(line(resource))
    until(lambda: node.count("learned") == 2)
    assert stored(node, ["501", "502"]) == {"501": (80, 0), "502": (130, 1)}
    assert "7001" not in node.log and "Traceback" not in node.log


def test_beyond_loopback_it_needs_mutual_tls():
    with pytest.raises(ValueError, match="mutual TLS"):
        Hl7Settings(listen="0.0.0.0:2575", certificate="a.pem", key="a.key")
