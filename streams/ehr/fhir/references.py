"""A reference may be relative, absolute, versioned, within a Bundle, or by an identifier."""

import re
from collections.abc import Mapping
from urllib.parse import parse_qs

from wardmesh.streams.ehr.fhir.elements import Reference
from wardmesh.streams.parsing.cells import identifier

_LITERAL = re.compile(r"(?:^|/)([A-Z][A-Za-z]+/[^/?#]+)(?:/_history/[^/]+)?$")


def literal(reference: str, kind: str, addresses: Mapping[str, str]) -> str | None:
    """As TYPE/ID, or None if it is by an identifier. `addresses` has those of a Bundle's entries."""
    if addresses and reference in addresses:
        return addresses[reference]
    if "?" in reference:
        return None
    if reference.count("/") == 1:
        return reference
    if reference.startswith("urn:uuid:"):
        return f"{kind}/{reference[9:]}"
    found = _LITERAL.search(reference[-2000:])
    return found and found[1]


def person_of(reference: Reference | None, system: str | None, addresses: Mapping[str, str]) -> str | None:
    """A reference by a number of the hospital's own `system` gives that number, as files have it."""
    if reference is None:
        return None
    if found := literal(reference.reference, "Patient", addresses):
        return found if found.startswith("Patient/") else None
    token = parse_qs(reference.reference.partition("?")[2]).get("identifier", [""])[0]
    if reference.identifier and not token:
        token = f"{reference.identifier.system}|{reference.identifier.value}"
    theirs, _, value = token.rpartition("|")
    return (identifier(value) if theirs == system else token) or None
