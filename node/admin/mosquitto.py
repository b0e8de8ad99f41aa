"""Mosquitto in place of the embedded broker, configured from a node's folder."""

import asyncio
import logging
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wardmesh.node.setup.configuration import Setup
from wardmesh.node.setup.folder import Folder
from wardmesh.protocol.broker import mosquitto
from wardmesh.protocol.rate_limits import RateLimitedLog
from wardmesh.streams.errors import InputError

log = logging.getLogger(__name__)


def write(path: Path, target: Path) -> Path:
    if (config := _load(path)).gateway:
        raise InputError(
            "this member has a WebSocket's address, which Mosquitto's files alone cannot serve; run "
            "`wardmesh broker` without --write"
        )
    return mosquitto.write_config(target, config)


def run(path: Path) -> None:
    """Until SIGTERM or SIGINT."""
    setup, sparse = _load(path), RateLimitedLog(log)

    def follow() -> mosquitto.MosquittoConfig:
        nonlocal setup
        try:
            setup = _load(path)
        except Exception as error:  # whatever is wrong with another file, a revocation holds
            setup = replace(setup, roster=Folder(path).roster())
            sparse.warn("load", f"Mosquitto follows only the roster until this is mended: {error}")
        return setup

    async def supervise() -> None:
        task = asyncio.create_task(mosquitto.run_mosquitto(path / "mosquitto", follow))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(supervise())


def _load(path: Path) -> mosquitto.MosquittoConfig:
    setup = Setup.load(path)
    if not (setup.config.mosquitto and setup.card.listen):
        raise InputError(
            f'{setup.folder.config}: this node uses no Mosquitto; set mosquitto = "HOST:PORT" at the top, to '
            "where the node can dial it"
        )
    bind, own = setup.config.bind, setup.config.mosquitto
    return mosquitto.MosquittoConfig(setup.identity(), setup.roster, setup.terms(), bind, own)
