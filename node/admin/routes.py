"""For `init` and `doctor`: what a proxy or a web server needs, and the route to each broker, tried."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import replace

from wardmesh.node.setup.configuration import Setup
from wardmesh.protocol.broker.embedded import bind_address
from wardmesh.protocol.errors import SetupError
from wardmesh.protocol.probe import Diagnosis, probe
from wardmesh.streams.errors import InputError


def next_steps(setup: Setup) -> Iterator[str]:
    """What the operator of a new node has yet to do for its routes."""
    if setup.card.listen and setup.card.endpoint.scheme == "wss":
        inside = bind_address(setup.card, setup.config.bind)
        yield f"Have your web server pass WebSockets from {setup.card.listen} to http://{inside}."
    try:
        check_proxy(setup)
    except SetupError as error:
        yield f"Before it can reach the others: {error}"


def check_proxy(setup: Setup) -> str:
    """What can be told without dialling it."""
    if not (proxy := setup.proxy()):
        named = next((name for name in ("https_proxy", "HTTPS_PROXY") if os.environ.get(name)), None)
        return "none is set" + f"; {named} is not heeded, only [proxy] in node.toml" * bool(named)
    if unknown := set(proxy.direct) - set(setup.roster.names):
        raise InputError(f"proxy.direct: {min(unknown)!r} is not in the roster; list members by name")
    if proxy.user:
        proxy.password()
    if proxy.secure:
        proxy.context()
    user, direct = f" as {proxy.user}", f", but not {', '.join(proxy.direct)}"
    return (
        f"members are dialled through {proxy.address}{user * bool(proxy.user)}{direct * bool(proxy.direct)}"
    )


async def probe_all(setup: Setup) -> dict[str, Diagnosis]:
    """Of every member that has a broker. A message also tells how far the route went."""
    identity, roster, proxy = setup.identity(), setup.roster, setup.proxy()
    hosts = [card.name for card in roster if card.listen]
    answers = await asyncio.gather(*(probe(identity, roster, host, proxy=proxy) for host in hosts))
    return {host: _with_steps(answer) for host, answer in zip(hosts, answers, strict=True)}


def _with_steps(answer: Diagnosis) -> Diagnosis:
    if not answer.steps:
        return answer
    passed = ", through" if answer.ok else ". It got through"
    return replace(answer, message=f"{answer.message}{passed} {', '.join(answer.steps)}")
