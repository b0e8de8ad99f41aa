"""Mutual TLS 1.3 with pinned certificates, on sockets that never block the loop."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import Any

from wardmesh.protocol.errors import SetupError
from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.identity.roster import Roster
from wardmesh.protocol.names import Address
from wardmesh.protocol.tasks import within

HANDSHAKE_S = 30.0
"""Generous, since a whole mesh may start at once on one busy machine."""
DIAL_S = 3.0
"""Short, because TCP backs off exponentially: after a partition, a new attempt gets through sooner."""


class WrongMember(ssl.SSLError):
    """The certificate is pinned, but not for the member that was dialled."""


def context(identity: Identity, roster: Roster, *, server: bool) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname = False  # a member is known by its exact certificate, wherever it is
    made.verify_mode = ssl.CERT_REQUIRED
    if server:
        made.num_tickets = 0  # a resumed session would skip the check of the certificate
    try:
        made.load_cert_chain(identity.path)
    except OSError as error:
        raise SetupError(f"{identity.path}: {error.strerror}; restore the key file from a backup") from None
    made.load_verify_locations(cadata=roster.bundle)
    return made


async def dial(address: Address) -> socket.socket:
    """A TCP connection to the first of the host's addresses that answers."""
    loop = asyncio.get_running_loop()
    failure: OSError = socket.gaierror(socket.EAI_NONAME, "no address")
    for family, kind, protocol, _, target in await loop.getaddrinfo(*address, type=socket.SOCK_STREAM):
        try:
            return await _connect(socket.socket(family, kind, protocol), target)
        except OSError as error:
            failure = error
    raise failure


async def _connect(plain: socket.socket, target: Any) -> socket.socket:
    try:
        plain.setblocking(False)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await within(DIAL_S, asyncio.get_running_loop().sock_connect(plain, target))
    except BaseException:
        plain.close()
        raise
    return plain


async def handshake(plain: socket.socket, tls: ssl.SSLContext, roster: Roster, member: str) -> ssl.SSLSocket:
    """Do the TLS handshake, and check that the other end is `member`. The socket is closed if that fails."""
    with plain:  # wrapping takes its descriptor over
        secured = tls.wrap_socket(plain, do_handshake_on_connect=False)
    try:
        await complete(secured, secured.do_handshake)
        owner = roster.owner(secured.getpeercert(binary_form=True))
        if owner != member:
            raise WrongMember(owner or "no member")
    except BaseException:
        secured.close()
        raise
    return secured


async def complete(waiting: socket.socket, step: Callable[[], Any]) -> Any:
    """Repeat an operation on a non-blocking socket until it goes through."""
    loop, descriptor = asyncio.get_running_loop(), waiting.fileno()
    while True:
        ready = asyncio.Event()
        try:
            return step()
        except (ssl.SSLWantReadError, BlockingIOError):
            loop.add_reader(descriptor, ready.set)
        except ssl.SSLWantWriteError:
            loop.add_writer(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(descriptor)
            loop.remove_writer(descriptor)
