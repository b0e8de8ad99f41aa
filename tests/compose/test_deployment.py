"""compose/ without a Docker engine or systemd: checked by their tools, and run as plain processes."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.conftest import program
from tests.faults.conftest import root  # noqa: F401
from wardmesh.experiments.faults.node import Node, until
from wardmesh.experiments.faults.visits import SCHEMA, visits
from wardmesh.experiments.faults.wire import private_network

REPOSITORY = Path(__file__).parents[2]
COMPOSE = REPOSITORY / "compose"
DOCKERFILE = (COMPOSE / "Dockerfile").read_text()
HOSPITALS = ("north", "south", "east")


@pytest.fixture(scope="module")
def services():
    command = [program("docker-compose"), "--file", COMPOSE / "compose.yml", "--profile", "setup", "config"]
    subprocess.run([*command, "--quiet"], check=True)
    return yaml.safe_load((COMPOSE / "compose.yml").read_text())["services"]


@pytest.mark.usefixtures("root", "mosquitto")
def test_the_services_form_a_mesh_and_their_health_checks_tell(services, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    hosts = tmp_path / "hosts"
    hosts.write_text("".join(f"127.0.1.{number} {name}\n" for number, name in enumerate(services, 1)))

    def inside(service, command):
        """With the container's folders, and with the services' names as its network would resolve them."""
        places = {"/opt/wardmesh": COMPOSE, "/hospitals": tmp_path}
        for volume in services[service]["volumes"]:
            name, place = volume.split(":")
            places[place] = tmp_path / name
        words = [re.sub("|".join(places), lambda found: str(places[found[0]]), word) for word in command]
        return ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts, *words]

    def healthy(service):
        check = inside(service, services[service]["healthcheck"]["test"][1:])
        return subprocess.run(check, capture_output=True).returncode == 0

    (tmp_path / "schema.toml").write_text(SCHEMA.to_toml())
    options = [tmp_path / "schema.toml", "--strategy", "tally", "--release-every", "1s"]
    setup = [*inside("setup", services["setup"]["entrypoint"]), *options]
    subprocess.run(setup, check=True)
    made = {path: path.read_bytes() for path in tmp_path.glob("*/*.*")}
    subprocess.run(setup, check=True)
    assert {path: path.read_bytes() for path in made} == made

    running = [name for name in services if name != "setup"]
    assert sorted(running) == sorted(name + role for name in HOSPITALS for role in ("", "-broker"))
    with private_network(), ExitStack() as stack:
        assert not healthy("north") and not healthy("north-broker")
        for name in running:
            process = subprocess.Popen(inside(name, ["wardmesh", *services[name]["command"]]))
            stack.enter_context(process)
            stack.callback(process.kill)
        nodes = [Node(tmp_path / name, None) for name in HOSPITALS]
        for serial, node in enumerate(nodes):
            node.drop(visits(serial, 1))
        until(lambda: all(b.heard(a.name) == [n] for n, a in enumerate(nodes) for b in nodes if a is not b))
        assert all(map(healthy, running))


def test_the_image_gets_what_it_needs_and_nothing_else(services):
    rules = [line for line in (REPOSITORY / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    admitted = {rule[1:] for rule in rules if rule[0] == "!"}
    copied = {
        word for line in re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.M) for word in line.split()
    }
    packages = {path.parent.name for path in REPOSITORY.glob("[a-z]*/__init__.py")} - {"tests"}
    assert rules[0] == "*"
    assert (copied - {"."}) | packages <= admitted
    assert [name for name in admitted if not (REPOSITORY / name).exists()] == []
    for service in services.values():
        assert all(f" {volume.split(':')[1]}" in DOCKERFILE for volume in service["volumes"])


def test_systemd_accepts_the_units(tmp_path):
    units = [tmp_path / unit.name for unit in (COMPOSE / "systemd").iterdir()]
    for unit in units:
        text = (COMPOSE / "systemd" / unit.name).read_text()
        unit.write_text(text.replace("/opt/wardmesh/bin", str(Path(sys.executable).parent)))
    done = subprocess.run([program("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    assert (len(units), done.returncode) == (2, 0)
    assert "wardmesh" not in done.stderr
