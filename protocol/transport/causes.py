"""Why a connection to a broker failed, in words that name the remedy."""

import socket
import ssl
from datetime import UTC, datetime
from enum import StrEnum
from typing import NamedTuple

from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.names import Endpoint
from wardmesh.protocol.transport.tls import WrongMember


class Stage(StrEnum):
    """How far a connection got."""

    DIAL = "dial"
    HANDSHAKE = "handshake"
    CONNECT = "connect"
    LINKED = "linked"


class Cause(StrEnum):
    """Each value is the text that an operator sees."""

    UNKNOWN_HOST = "the host name is not known; check the address on its card, and DNS"
    CLOSED_PORT = "the port is closed; its node or broker is not running, or listens elsewhere"
    UNREACHABLE = "no answer; the machine is down, or a firewall on either side drops the connection"
    MUTE = "it accepts the connection and says nothing; it is frozen, or is not a broker"
    NOT_TLS = "what answers does not speak TLS 1.3; check the port on its card"
    HUNG_UP = "the connection is accepted and closed at once; a proxy is up and its broker is down"
    THEIR_KEY_UNKNOWN = (
        "it shows a key that is not on its card; check the address, or ask for its "
        "current card, and make sure that no proxy inspects TLS"
    )
    OUR_KEY_UNKNOWN = "it refuses our key; ask it to add our current card to its roster"
    THEIR_KEY_EXPIRED = "its certificate has expired by our clock; it must rotate its key"
    OUR_KEY_EXPIRED = "our certificate has expired; rotate our key and send it the new card"
    CLOCK = "a certificate is not valid at the time on one side's clock; set both clocks"
    LOST = "the connection was lost; it restarted, or the network failed"

    INSPECTED = (
        "it shows a certificate that an authority issued, so a proxy inspects TLS or a web server answers; "
        "ask it for a card with a wss:// address"
    )
    PROXY_UNKNOWN = "our proxy's host name is not known; check proxy.url in node.toml, and DNS"
    PROXY_DOWN = "our proxy cannot be reached; it is not running, or proxy.url in node.toml is wrong"
    NOT_A_PROXY = "what answers at proxy.url is not an HTTP proxy; check its port, and http:// or https://"
    PROXY_CERTIFICATE = "our proxy's certificate is not trusted; name its authority's file as proxy.ca_file"
    PROXY_FILE = "a file of our proxy's settings cannot be used"
    PROXY_LOGIN = "our proxy wants a user and a password; put the user in proxy.url, as http://USER@HOST:PORT"
    PROXY_PASSWORD = "our proxy refuses our user or password; correct proxy.url or the password's file"
    PROXY_SCHEME = (
        "our proxy wants a way of signing in other than Basic; have this machine exempted, or run a relay "
        "such as Cntlm and name that in proxy.url"
    )
    PROXY_FORBIDS = "our proxy forbids this host; ask its administrator to allow CONNECT to it"
    PROXY_FORBIDS_PORT = (
        "our proxy forbids this host or port, and many allow only 443; ask its administrator to allow "
        "CONNECT to it, or the member for a card with a wss:// address"
    )
    PROXY_NO_ROUTE = "our proxy cannot reach it; it is down, or its card has the wrong address"
    NOT_HTTPS = "no web server answers there as the address says; check the port on its card, and wss://"
    WEB_FORBIDS = (
        "the request is forbidden, by its web server or by a proxy that inspects TLS; have the one that "
        "answered allow us this address"
    )
    WEB_NO_ROUTE = (
        "the request is not passed on; if its web server answered, its node is not running or listens "
        "elsewhere, and if our proxy did, that cannot reach or does not trust the web server"
    )
    NO_UPGRADE = (
        "the request reaches its node without the WebSocket headers; its web server must pass on Upgrade and "
        "Connection, and a proxy that inspects TLS must allow WebSockets"
    )
    WRONG_PATH = (
        "a web page answers in place of its node; check the path on its card against its web server's "
        "settings, and that no proxy shows a sign-in page"
    )


# OpenSSL's X509_V_ERR_ numbers. A member's certificate is self-signed, and 19 to 21 are about an issuer.
_VERIFY_CODES = {9: Cause.CLOCK, 10: Cause.THEIR_KEY_EXPIRED} | dict.fromkeys((19, 20, 21), Cause.INSPECTED)


class RouteError(OSError):
    """A proxy or a web server on the way to a broker did not let us through."""

    def __init__(self, cause: Cause, detail: str = "") -> None:
        super().__init__(cause)
        self.cause, self.detail = cause, detail


class Failure(NamedTuple):
    cause: Cause
    detail: str = ""

    def message(self, member: str, endpoint: Endpoint) -> str:
        return f"{member} at {endpoint}: {self.cause}" + f" ({self.detail})" * bool(self.detail)


def explain(error: BaseException, stage: Stage, identity: Identity) -> Failure:
    if isinstance(error, RouteError):
        return Failure(error.cause, error.detail)
    return Failure(_cause(error, stage, identity))


def _cause(error: BaseException, stage: Stage, identity: Identity) -> Cause:
    if stage is Stage.DIAL:
        if isinstance(error, socket.gaierror):
            return Cause.UNKNOWN_HOST
        return Cause.CLOSED_PORT if isinstance(error, ConnectionRefusedError) else Cause.UNREACHABLE
    if isinstance(error, TimeoutError):
        return Cause.MUTE if stage is not Stage.LINKED else Cause.UNREACHABLE
    if stage is Stage.LINKED:
        return Cause.LOST
    if stage is Stage.CONNECT:
        # In TLS 1.3 the client finishes its handshake first, and only then learns that it was refused.
        if identity.active.certificate.not_valid_after_utc < datetime.now(UTC):
            return Cause.OUR_KEY_EXPIRED
        return Cause.CLOCK if "EXPIRED" in str(getattr(error, "reason", "")) else Cause.OUR_KEY_UNKNOWN
    if isinstance(error, ssl.SSLCertVerificationError):
        return _VERIFY_CODES.get(error.verify_code, Cause.THEIR_KEY_UNKNOWN)
    if isinstance(error, WrongMember):
        return Cause.THEIR_KEY_UNKNOWN
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError):
        return Cause.NOT_TLS
    return Cause.HUNG_UP
