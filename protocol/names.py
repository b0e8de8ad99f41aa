"""Members' names and addresses, and the topics that are made from them."""

import hashlib
import re
import unicodedata
from contextlib import suppress
from typing import NamedTuple

MEMBER = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,46}[A-Za-z0-9])?"
"""Safe as it is in a topic, a certificate, a file name, a command and a Mosquitto ACL."""
KIND = r"[A-Za-z0-9][A-Za-z0-9._-]{0,47}"

# No member's name and no kind of a strategy starts with an underscore, so these cannot clash with one.
EVERYONE = "_all"
HEARTBEAT = "_heartbeat"
ABOUT = "_about"

_WEB_PORTS = {"ws": 80, "wss": 443}


def check_name(name: str) -> str:
    if not re.fullmatch(MEMBER, name):
        raise ValueError(
            f"{name[:80]!r} cannot name a member: use up to 48 letters, digits, dots, hyphens and "
            f"underscores, with a letter or digit at each end, such as {member_name(name)!r}"
        )
    return name


def member_name(site: str) -> str:
    """A legal member name for any site: itself if it is one, else a slug with a hash that makes it unique."""
    if re.fullmatch(MEMBER, site):
        return site
    plain = unicodedata.normalize("NFKD", site).encode("ascii", "ignore").decode().replace("'", "")
    slug = "-".join(re.findall(r"[A-Za-z0-9]+", plain))[:40].rstrip("-") or "site"
    return f"{slug}-{hashlib.sha256(site.encode(errors='replace')).hexdigest()[:6]}"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = 0) -> "Address":
        found = re.fullmatch(
            r"(?:\[([0-9A-Fa-f:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::(\d{1,5}))?", text, re.ASCII
        )
        if not found or not 0 < (port := int(found[3] or default_port)) < 65536:
            raise ValueError(f"{text[:80]!r} is not an address; write HOST:PORT, such as ed.example.org:8883")
        return cls(found[1] or found[2], port)

    @property
    def is_wildcard(self) -> bool:
        """Such an address can be listened on, but dialling it reaches the caller's own machine."""
        return self.host in ("0.0.0.0", "::")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Endpoint(NamedTuple):
    """Where a broker is dialled: HOST:PORT, or the URL of a WebSocket that carries the same TLS."""

    address: Address
    scheme: str = ""
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> "Endpoint":
        if "://" not in text:
            return cls(Address.parse(text))
        found = re.fullmatch(r"(?i:(wss?))://([^/]+)(/[\w./~%-]{0,200})?", text, re.ASCII)
        with suppress(ValueError):
            if found:
                scheme = found[1].lower()
                return cls(Address.parse(found[2], _WEB_PORTS[scheme]), scheme, found[3] or "/")
        raise ValueError(
            "this is not a WebSocket's address; write wss://HOST[:PORT]/PATH, with no password or query, "
            "such as wss://ed.example.org/wardmesh"
        )

    @property
    def authority(self) -> str:
        """As in a URL, which leaves out its scheme's usual port."""
        return str(self.address).removesuffix(f":{_WEB_PORTS.get(self.scheme)}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}" if self.scheme else str(self.address)


class Channel(NamedTuple):
    """A stream of messages of which only the latest matters. Without `to`, it is a broadcast."""

    sender: str
    kind: str
    to: str | None = None

    @property
    def topic(self) -> str:
        return f"wardmesh/{self.sender}/{self.to or EVERYONE}/{self.kind}"


class Stamp(NamedTuple):
    """A message's place in its channel. Stamps compare as tuples do, and only ever rise."""

    epoch: int
    version: int


class SignedStamp(NamedTuple):
    """A message's place in its channel, with the proof that its sender signed it."""

    epoch: int
    version: int
    receipt: bytes = b""

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.epoch, self.version)
