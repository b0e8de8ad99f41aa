"""Real nginx and Squid on loopback, each from its own folder, as a hospital's network would have them."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from wardmesh.experiments.faults.node import until
from wardmesh.protocol.names import Address
from wardmesh.streams.errors import InputError

WEB_NAME = "ed.north.example"
"""A name that only the proxy can look up, as in a network with no outside DNS."""
INSPECTOR = "Hospital inspection CA"

_SQUID_HELPERS = Path("/usr/lib/squid")
_LOCATION = """
    location = {path} {{
        proxy_pass http://{inside};
        proxy_http_version 1.1;
        proxy_set_header Upgrade $http_upgrade;
        proxy_set_header Connection upgrade;
        proxy_set_header X-Forwarded-For $remote_addr;
    }}
"""


def location(path: str, inside: Address | str) -> str:
    """As in compose/nginx.conf."""
    return _LOCATION.format(path=path, inside=inside)


class Middlebox:
    def __init__(self, program: str, port: int) -> None:
        found = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
        if not found:
            raise InputError(f"{program} is not installed; Debian's packages are nginx and squid-openssl")
        self.address, self.folder = Address("127.0.0.1", port), Path(tempfile.mkdtemp(prefix=program))
        self.folder.chmod(0o755)  # started as root, Squid changes user
        self._command = [found]

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        until(self._listens, poll_s=0.02)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _listens(self) -> bool:
        if self.process.poll() is not None:
            raise ChildProcessError(f"{self._command[0]} ended: {(self.folder / 'log').read_text()[-500:]}")
        with socket.socket() as trial:
            return trial.connect_ex(self.address) == 0

    def _certificate(self, name: str) -> Path:
        """A file with a new key and its self-signed certificate, which may issue others."""
        path = self.folder / "key-and-certificate.pem"
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
        names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{WEB_NAME},IP:127.0.0.1"]
        command = ["openssl", "req", "-x509", *key, *names]
        path.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
        return path


class Nginx(Middlebox):
    """It ends TLS. `locations` is the inside of its one server block."""

    def __init__(self, port: int, locations: str) -> None:
        super().__init__("nginx", port)
        self.certificate = self._certificate(WEB_NAME)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.folder / "nginx.conf").write_text(f"""
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
    server {{
        listen {self.address} ssl;
        ssl_certificate {self.certificate};
        ssl_certificate_key {self.certificate};
        ssl_protocols TLSv1.2 TLSv1.3;
        {locations}
    }}
}}
""")
        self._command += ["-p", str(self.folder), "-c", "nginx.conf", "-e", "stderr"]


class Squid(Middlebox):
    """It allows CONNECT to `ports` on loopback, and nothing else.

    With `inspects`, the certificate of a web server that it trusts, it ends and reads each tunnel's TLS.
    """

    def __init__(
        self,
        port: int,
        ports: Iterable[int],
        *,
        users: Mapping[str, str] | None = None,
        inspects: Path | None = None,
        websockets: bool = True,
        secure: bool = False,
    ) -> None:
        super().__init__("squid", port)
        self.certificate = self._certificate(INSPECTOR)
        self.log = self.folder / "access.log"
        self.log.touch()
        self.log.chmod(0o666)
        (self.folder / "hosts").write_text(f"127.0.0.1 {WEB_NAME}\n")
        listener = f"http_port {self.address}"
        lines = [
            "pid_filename none\ncache deny all\ncache_mem 0\ncache_log /dev/null\nnetdb_filename none",
            "pinger_enable off\nshutdown_lifetime 0 seconds",
            "visible_hostname squid\nmax_filedescriptors 1024",
            f"hosts_file {self.folder / 'hosts'}\naccess_log stdio:{self.log}\nsslproxy_session_cache_size 0",
            f"acl hosts dstdomain -n {WEB_NAME} 127.0.0.1\nacl ports port {' '.join(map(str, ports))}",
            "http_access deny !hosts\nhttp_access deny !ports",
        ]
        if users:
            hashed = (f"{user}:{_hashed(password)}" for user, password in users.items())
            (self.folder / "users").write_text("".join(hashed))
            lines += [
                f"auth_param basic program {_SQUID_HELPERS / 'basic_ncsa_auth'} {self.folder / 'users'}",
                "acl known proxy_auth REQUIRED\nhttp_access deny !known",
            ]
        if secure:
            listener = f"https_port {self.address} tls-cert={self.certificate}"
        if inspects:
            listener += f" ssl-bump generate-host-certificates=on tls-cert={self.certificate}"
            lines += [
                f"sslcrtd_program {_SQUID_HELPERS / 'security_file_certgen'}\nsslcrtd_children 1",
                f"tls_outgoing_options cafile={inspects} default-ca=off",
                "acl hello at_step SslBump1\nssl_bump peek hello\nssl_bump bump all",
                "http_upgrade_request_protocols websocket allow all" * websockets,
            ]
        (self.folder / "squid.conf").write_text("\n".join([listener, *lines, "http_access allow all\n"]))
        # The name keeps its shared memory apart from that of any other Squid.
        name = f"wardmesh{secrets.token_hex(4)}"
        self._command += ["-N", "-d1", "-n", name, "-f", str(self.folder / "squid.conf")]


def _hashed(password: str) -> str:
    return subprocess.check_output(["openssl", "passwd", "-apr1", "-stdin"], input=password, text=True)
