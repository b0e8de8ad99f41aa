"""Files in inbox/. Its position is which files are still there."""

import asyncio

from wardmesh.node.runtime.inbox.reader import InboxReader
from wardmesh.node.runtime.sources.source import Source
from wardmesh.node.setup.configuration import Setup


class InboxSource(Source):
    name = "inbox"

    @classmethod
    def in_use(cls, setup: Setup) -> bool:
        return True

    @classmethod
    def require_fit(cls, setup: Setup) -> None:
        """Files need no ids: a file that comes twice is known as a whole."""

    async def run(self) -> None:
        node = self.receiving
        reader = await node.call(InboxReader, node.inbox, node.database, node.live, node.stopping)
        while True:
            for path in await node.call(reader.poll, node.setup):
                await node.store(reader.take, path, node.intake, node.setup)
            await asyncio.sleep(reader.rest_s)
