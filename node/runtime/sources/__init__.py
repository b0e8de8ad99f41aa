"""The ways by which records come to a running node. `source.py` says how to add one."""

from wardmesh.node.runtime.sources.cds import CdsService
from wardmesh.node.runtime.sources.events import VisitSource
from wardmesh.node.runtime.sources.feed import FeedSource
from wardmesh.node.runtime.sources.fhir import FhirSource
from wardmesh.node.runtime.sources.hl7 import Hl7Source
from wardmesh.node.runtime.sources.inbox import InboxSource
from wardmesh.node.runtime.sources.source import Source
from wardmesh.node.runtime.sources.sql import SqlSource
from wardmesh.node.setup.configuration import Setup

_KINDS: tuple[type[Source], ...] = (
    InboxSource,
    FeedSource,
    SqlSource,
    Hl7Source,
    FhirSource,
    VisitSource,
    CdsService,
)


def sources_of(setup: Setup) -> list[type[Source]]:
    """Those that this node uses."""
    return [kind for kind in _KINDS if kind.in_use(setup)]
