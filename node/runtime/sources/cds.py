"""The CDS Hooks service brings no records. It stands here to be checked at the start, and by `doctor`."""

import asyncio
from urllib.parse import urlsplit

from wardmesh.node.runtime.sources.source import Source
from wardmesh.node.setup.configuration import Setup
from wardmesh.streams.errors import InputError


class CdsService(Source):
    name = "cds"

    @classmethod
    def require_fit(cls, setup: Setup) -> None:
        from wardmesh.streams.ehr.plan import plan_for

        try:
            plan_for(setup.schema, "fhir", setup.absent, learning=False)
        except InputError as error:
            raise InputError(f"{setup.folder.mapping}: [cds] reads FHIR: {error}") from None

    @classmethod
    def examine(cls, setup: Setup) -> str:
        from wardmesh.streams.ehr.fhir.callers import keys_of

        settings, http = setup.config.cds, setup.config.http
        assert settings
        if not http.answers_to(host := urlsplit(settings.url).hostname or ""):
            raise InputError(f"the node does not go by the name {host}; add it to `hosts` under [http]")
        if not http.listen:
            raise InputError("the node's port changes at each start; set `listen` under [http]")
        keys = sum(len(asyncio.run(keys_of(each, setup.folder.path))) for each in settings.callers)
        return f"at {settings.url.rstrip('/')}/cds-services; callers: {len(settings.callers)}, keys: {keys}"

    async def run(self) -> None:
        await asyncio.Event().wait()
