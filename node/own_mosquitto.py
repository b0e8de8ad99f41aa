"""Mosquitto in place of the embedded broker, configured from a node's folder."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

from wardmesh.node.folder import Setup
from wardmesh.protocol import mosquitto
from wardmesh.streams.errors import InputError


def write(path: Path, target: Path) -> Path:
    return mosquitto.write_config(target, _load(path))


def run(path: Path) -> None:
    """Until SIGTERM or SIGINT."""

    async def supervise() -> None:
        task = asyncio.create_task(mosquitto.run_mosquitto(path / "mosquitto", lambda: _load(path)))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(supervise())


def _load(path: Path) -> mosquitto.Setup:
    setup = Setup.load(path)
    if not (setup.config.mosquitto and setup.card.listen):
        raise InputError(
            f'{setup.folder.config}: this node uses no Mosquitto; set mosquitto = "HOST:PORT" at the top, to '
            "where the node can dial it"
        )
    return mosquitto.Setup(setup.identity(), setup.roster, setup.terms(), setup.config.bind)
