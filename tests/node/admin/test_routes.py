"""Real daemons, set up by the commands of docs/networks.md, behind real Squid and nginx."""

import psutil
import pytest
from typer.testing import CliRunner

from tests.conftest import program
from tests.node.cluster import SCHEMA, Node, until, visits
from wardmesh.cli.setup import app
from wardmesh.experiments.faults.middleboxes import WEB_NAME, Nginx, Squid, location
from wardmesh.experiments.launch.daemons import free_addresses
from wardmesh.node.admin.doctor import examine
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.setup.proxy import ProxySettings, split_password
from wardmesh.protocol.errors import SetupError
from wardmesh.protocol.names import Address
from wardmesh.streams.documents import validate
from wardmesh.streams.errors import InputError

PASSWORD = "s3cret/#@:x"


def run(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def init(cluster, name, *options):
    schema = cluster.root / "schema.toml"
    schema.write_text(SCHEMA.to_toml())
    shared = ["--schema", schema, "--strategy", "tally", "--release-every", "0.5s"]
    return run("init", cluster.root / name, "--name", name, *shared, *options)


def findings(node, subject):
    return [each for each in examine(node.path) if each.subject == subject]


def test_the_mesh_survives_a_restart_of_the_proxy_and_of_nginx(cluster):
    program("nginx"), program("squid")
    web, inside, gate = map(Address.parse, free_addresses(3))
    with (
        Nginx(web.port, location("/wardmesh", inside)) as nginx,
        Squid(gate.port, [web.port], users={"ward": PASSWORD}, inspects=nginx.certificate) as squid,
    ):
        url = f"wss://{WEB_NAME}:{web.port}/wardmesh"
        assert f"from {url} to http://{inside}" in init(cluster, "north", "--listen", url, "--bind", inside)
        proxy = f"http://ward:{PASSWORD}@{gate}"
        init(cluster, "west", "--host", "north", "--host", "south", "--proxy", proxy)
        north, west = nodes = [Node(cluster.root / name, cluster) for name in ("north", "west")]
        for node in nodes:
            run("roster", "add", node.path, north.folder.card, west.folder.card)
            node.start()
        assert url in run("roster", "list", west.path)

        def deliver(first):
            for node in nodes:
                node.drop(visits(first, 10))
            until(lambda: west.heard("north") == north.heard("west") == list(range(first + 10)))

        deliver(0)
        [route] = findings(west, "to north")
        assert route.ok and f"the proxy {gate}, TLS with a certificate from 'Hospital" in route.message
        remote = {
            each.raddr.port for each in psutil.Process(west.process.pid).net_connections() if each.raddr
        }
        assert remote == {gate.port}

        for first, box, cause in [(10, squid, "our proxy cannot be reached"), (30, nginx, "from squid")]:
            box.kill()
            for node in nodes:
                node.drop(visits(first, 10))
            until(lambda cause=cause: cause in (west.peer("north").problem or ""))
            [route] = findings(west, "to north")
            assert not route.ok and cause in route.message
            box.start()
            deliver(first + 10)

    holders = [path.name for path in west.path.glob("*.*") if b"s3cret" in path.read_bytes()]
    assert holders == ["proxy.password"]
    assert (west.path / "proxy.password").stat().st_mode & 0o777 == 0o600
    assert all("Traceback" not in node.log for node in nodes)


@pytest.mark.parametrize(
    ("given", "url", "user", "password"),
    [
        ("proxy.example:3128", "http://proxy.example:3128", "", None),
        (" HTTPS://proxy.example/ ", "https://proxy.example:443", "", None),
        ("http://WARD\\svc@[::1]:8080", "http://WARD%5Csvc@[::1]:8080", "WARD\\svc", ""),
        (
            "http://a@ward.example:p%40/s@s@proxy:1",
            "http://a%40ward.example@proxy:1",
            "a@ward.example",
            "p@/s@s",
        ),
    ],
)
def test_a_proxy_is_read_as_people_write_it(tmp_path, given, url, user, password):
    settings, secret = split_password(given)
    assert (settings.url, settings.open(tmp_path).user, secret) == (url, user, password)


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("socks5://a:s3cret@proxy:1080", "only an HTTP proxy"),
        ("http://wpad/wpad.dat", "PAC file"),
        ("http://a:s3cret@proxy:99999", "HOST:PORT"),
        ("http://a:s3cret", "HOST:PORT"),
        ("http://a:s3cret@proxy:3128", "move that to the file"),
    ],
)
def test_a_wrong_proxy_is_refused_without_showing_its_password(url, remedy):
    with pytest.raises(InputError, match=remedy) as refused:
        validate(ProxySettings, {"url": url}, "node.toml")
    assert "s3cret" not in str(refused.value)


def test_the_password_is_read_as_editors_save_it_and_its_absence_is_explained(cluster):
    printed = init(cluster, "a", "--listen", "127.0.0.1:1", "--proxy", "http://ward@127.0.0.1:2")
    assert "proxy.password: it is empty; write the proxy's password in it" in printed
    proxy, path = Setup.load(cluster.root / "a").proxy(), cluster.root / "a" / "proxy.password"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        for end in ("", "\n", "\r\n\r\n"):
            path.write_bytes(f" pä ss{end}".encode(encoding))
            assert proxy.password() == " pä ss"
    for content, cause in {b"p\xe4ss": "not UTF-8", b"ward\nsecret": "not one short line"}.items():
        path.write_bytes(content)
        with pytest.raises(SetupError, match=cause):
            proxy.password()
