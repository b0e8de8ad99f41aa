"""[proxy] in node.toml: the HTTP proxy through which this node dials the other members."""

import json
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self
from urllib.parse import quote, unquote

from pydantic import model_validator

from wardmesh.protocol.errors import SetupError
from wardmesh.protocol.names import Address
from wardmesh.streams.documents import Document
from wardmesh.streams.errors import InputError

if TYPE_CHECKING:
    from wardmesh.protocol.mesh import Proxy

PASSWORD_FILE = "proxy.password"
_MAX_PASSWORD_BYTES = 4096
_PORTS = {"http": 80, "https": 443}


class _Url(NamedTuple):
    scheme: str
    user: str
    password: str | None
    address: Address

    @classmethod
    def parse(cls, text: str) -> "_Url":
        """People paste passwords with @, / and # unescaped. No message quotes the text, for that reason."""
        found = re.fullmatch(
            r"(?:(\w+)://)?(?:([^:]*)(?::(.*))?@)?([^@/]*)(/[^@]*)?", text.strip(), re.DOTALL
        )
        scheme, user, password, host, path = found.groups() if found else (None,) * 5
        scheme = (scheme or "http").lower()
        if scheme not in _PORTS:
            raise ValueError("only an HTTP proxy can be used; write http://HOST:PORT or https://HOST:PORT")
        if path and path != "/":
            raise ValueError(
                "a proxy's address has no path; if this is a PAC file, open it and give the HOST:PORT that "
                "follows the word PROXY"
            )
        try:
            address = Address.parse(host or "", _PORTS[scheme])
        except ValueError:
            raise ValueError("write the proxy as http://HOST:PORT, or http://USER@HOST:PORT") from None
        return cls(scheme, unquote(user or ""), password and unquote(password), address)


class ProxySettings(Document):
    url: str
    password_file: str | None = None
    """By default proxy.password. A relative path starts at the node's folder."""
    ca_file: str | None = None
    """The authority of an https:// proxy's own certificate, in place of the system's."""
    direct: tuple[str, ...] = ()
    """Members that are dialled without the proxy."""

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        url = _Url.parse(self.url)
        if url.password is not None:
            raise ValueError(f"the url holds a password; move that to the file {PASSWORD_FILE}")
        if self.password_file and not url.user:
            raise ValueError("password_file needs a user; write the url as http://USER@HOST:PORT")
        return self

    def open(self, folder: Path) -> "Proxy":
        from wardmesh.protocol.mesh import Proxy  # it loads the MQTT client, which most commands do not need

        url = _Url.parse(self.url)
        password = partial(_read_password, folder, self.password_file)
        ca_file = folder / self.ca_file if self.ca_file else None
        return Proxy(url.address, url.scheme == "https", url.user, password, ca_file, self.direct)


def split_password(text: str) -> tuple[ProxySettings, str | None]:
    """The settings for `--proxy URL`, and what its password file is to hold, if it needs one."""
    try:
        url = _Url.parse(text)
    except ValueError as error:
        raise InputError(f"--proxy: {error}") from None
    if not url.user:
        return ProxySettings(url=f"{url.scheme}://{url.address}"), None
    written = f"{url.scheme}://{quote(url.user, safe='')}@{url.address}"
    return ProxySettings(url=written, password_file=PASSWORD_FILE), url.password or ""


def _read_password(folder: Path, name: str | None) -> str:
    # Another name is not shown, in case the password itself was written in its place.
    path, usual = folder / (name or PASSWORD_FILE), name in (None, PASSWORD_FILE)
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_PASSWORD_BYTES + 1)
        # Notepad and PowerShell may save UTF-16, or a byte order mark.
        lines = content.decode(json.detect_encoding(content)).strip("\r\n").splitlines()
        if len(lines) == 1 and len(content) <= _MAX_PASSWORD_BYTES:
            return lines[0]
        cause = "it is not one short line" if lines else "it is empty"
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
    shown = path if usual else "the file that proxy.password_file names"
    raise SetupError(f"{shown}: {cause}; write the proxy's password in it")
