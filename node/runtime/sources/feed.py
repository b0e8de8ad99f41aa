"""The hospital's own MQTT broker. Its position is the node's session there."""

from functools import partial

from wardmesh.node.runtime.sources.source import Source
from wardmesh.protocol.tasks import race


class FeedSource(Source):
    name = "feed"

    async def run(self) -> None:
        # It loads Arrow, which a node without a feed may never need.
        from wardmesh.streams.sources.subscription import follow

        config, folder = self.receiving.setup.config, self.receiving.setup.folder.path
        client, absent = f"wardmesh-{config.name}", config.intake.absent
        assert config.feed
        while True:
            schema = self.receiving.setup.schema
            store = partial(self.submit, schema=schema)
            following = follow(config.feed, client, schema, absent, store, folder=folder, report=self.report)
            await race(following, self.receiving.schema_changed(schema))
