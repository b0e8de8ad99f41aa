"""What a proxy and a WebSocket cost beside a direct link: a guest and its host, both in this process."""

import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import uvloop

from wardmesh.experiments.bench.workbench import Bench
from wardmesh.experiments.faults.middleboxes import WEB_NAME, Nginx, Squid, location
from wardmesh.experiments.launch.daemons import free_addresses
from wardmesh.experiments.reports.page import Cell, Section, Table
from wardmesh.protocol.identity.keys import Identity
from wardmesh.protocol.identity.roster import Roster
from wardmesh.protocol.mesh import Mesh, MeshSettings, Proxy
from wardmesh.protocol.messages.envelope import Terms, seal
from wardmesh.protocol.names import Address
from wardmesh.protocol.probe import probe

TERMS = Terms("bench", "bench", "1", "bench", ("release",))
MESSAGES = {33_000: 200, 2_000_000: 8}
"""How many of each size in bytes: a usual release, and the largest. More would be paced as a flood."""
CONNECTS = 30


def run(bench: Bench, share: float = 1.0) -> Section:
    web, inside, passing, inspecting = map(Address.parse, free_addresses(4))
    with ExitStack() as stack:
        nginx = stack.enter_context(Nginx(web.port, location("/wardmesh", inside)))
        stack.enter_context(Squid(passing.port, [inside.port, web.port]))
        stack.enter_context(Squid(inspecting.port, [web.port], inspects=nginx.certificate))
        by_name = f"wss://{WEB_NAME}:{web.port}/wardmesh"
        routes = {
            "Direct TLS": (str(inside), None),
            "Squid": (str(inside), passing),
            "nginx": (f"wss://{web}/wardmesh", None),
            "Squid and nginx": (by_name, passing),
            "Squid that inspects, and nginx": (by_name, inspecting),
        }
        trials = [
            [uvloop.run(_measure(*route, inside, share)) for route in routes.values()]
            for _ in range(bench.seeds)
        ]
    rows: list[list[Cell]] = [
        [name, *(f"{median(figures):.2f}" for figures in zip(*runs, strict=True))]
        for name, runs in zip(routes, zip(*trials, strict=True), strict=True)
    ]
    works = ["Connect", *(f"{size / 1000:,.0f} KB" for size in MESSAGES)]
    columns = ["Route", *(f"{work}, {unit}" for work in works for unit in ("ms", "CPU ms"))]
    note = (
        "A message goes from the guest to its host and one comes back; the figures are for one way, up to "
        "the checked signature. CPU time is that of both members, and leaves out nginx and Squid. "
        f"Medians of {bench.seeds} runs. The machine's load was {os.getloadavg()[0]:.1f}."
    )
    return Section("Routes", [Table("On loopback", columns, rows, note)])


async def _measure(listen: str, through: Address | None, inside: Address, share: float) -> list[float]:
    proxy = Proxy(through) if through else None
    with tempfile.TemporaryDirectory() as folder:
        host, guest = (Identity.create(Path(folder, name), name) for name in ("host", "guest"))
        roster = Roster([host.card(listen), guest.card(hosts=("host", "another"))])
        async with (
            Mesh(
                identity=host, roster=roster, terms=TERMS, settings=MeshSettings(bind=str(inside))
            ) as hosting,
            Mesh(identity=guest, roster=roster, terms=TERMS, settings=MeshSettings(proxy=proxy)) as visiting,
        ):

            async def connect() -> None:
                if not (diagnosis := await probe(guest, roster, "host", 30, proxy)).ok:
                    raise ConnectionError(diagnosis.message)

            async def exchange() -> None:
                for sender, receiver in ((visiting, hosting), (hosting, visiting)):
                    sender.publish("release", None, sealed.pop(0))
                    await asyncio.wait_for(receiver.receive(), 30)

            figures, version = await _timed(connect, int(CONNECTS * share) or 1), 0
            for size, count in MESSAGES.items():
                sealed: list[bytes] = []
                for _ in range(rounds := int(count * share) or 1):
                    version, payload = version + 1, os.urandom(size)
                    sealed += [
                        seal(
                            each,
                            roster,
                            TERMS,
                            kind="release",
                            to=None,
                            epoch=0,
                            version=version,
                            payload=payload,
                            encrypt=False,
                        )
                        for each in (guest, host)
                    ]
                figures += [each / 2 for each in await _timed(exchange, rounds)]
    return figures


async def _timed(work: Callable[[], Awaitable[None]], times: int) -> list[float]:
    """The median time and the mean CPU time, in milliseconds."""
    walls, began = [], time.process_time()
    for _ in range(times):
        started = time.perf_counter()
        await work()
        walls.append(time.perf_counter() - started)
    return [1000 * median(walls), 1000 * (time.process_time() - began) / times]
