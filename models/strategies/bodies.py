"""The check of a peer's message, as strategies import it."""

from wardmesh.models.bodies import MAX_MEMBERS, Count, MessageBody, Names, parsed, validated

__all__ = ["MAX_MEMBERS", "Count", "MessageBody", "Names", "parsed", "validated"]
