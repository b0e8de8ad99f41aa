"""An MLLP listener. Its position is the sender's queue, which moves on only with an acknowledgement."""

import asyncio
import socket
import time

from wardmesh.node.runtime.sources.events import EventSource, require_plan
from wardmesh.node.setup.configuration import Setup
from wardmesh.node.store.database import StorageError
from wardmesh.streams.errors import InputError

RETRY_S = 2.0


class Hl7Source(EventSource):
    name = "hl7"

    @classmethod
    def require_fit(cls, setup: Setup) -> None:
        from wardmesh.streams.ehr.hl7.mllp import tls_of

        assert setup.config.hl7
        require_plan(setup, "hl7")
        try:
            tls_of(setup.config.hl7, setup.folder.path)
        except InputError as error:
            raise InputError(f"{setup.folder.config}: hl7: {error}") from None

    @classmethod
    def examine(cls, setup: Setup) -> str:
        settings = setup.config.hl7
        assert settings
        how = f"{settings.listen}{', with mutual TLS' * bool(settings.senders)}"
        if setup.folder.running():
            return f"listening on {how}"
        try:
            family = socket.AF_INET6 if ":" in settings.address[0] else socket.AF_INET
            socket.create_server(settings.address, family=family).close()
        except OSError as error:
            raise InputError(_unbound(settings.listen, error)) from None
        return f"the mapping fits, and the node can listen on {how}"

    async def run(self) -> None:
        from wardmesh.streams.ehr.hl7.mllp import MllpListener, tls_of

        setup = self.receiving.setup
        assert setup.config.hl7
        self._settings = settings = setup.config.hl7
        tls = tls_of(settings, setup.folder.path)
        await self.events()
        while True:
            try:
                await MllpListener(self._answer).serve(settings.address, tls, lambda: self.report(None))
            except OSError as error:  # Another program on the port raises an alarm, and learning goes on.
                self.report(f"no messages come: {_unbound(settings.listen, error)}")
            await asyncio.sleep(RETRY_S)

    async def _answer(self, messages: list[bytes]) -> list[bytes] | None:
        from wardmesh.streams.ehr.hl7.acknowledgement import acknowledgements

        try:
            received = await self.receiving.call((await self.events()).store_messages, messages, time.time())
        except StorageError:
            raise
        except InputError as error:
            self.report(f"messages wait at their sender: {error}")
            return None
        self.report(None)
        always = self._settings.acknowledge == "always"
        return [
            answer
            for each in received
            for answer in acknowledgements(each.message, each.fault, original=always)
        ]


def _unbound(listen: str, error: OSError) -> str:
    cause = str(error.strerror).rpartition(": ")[2].split(" (")[0]
    return f"cannot listen on {listen} ({cause}); see `listen` under [hl7] in node.toml"
