"""Changes to whom this hospital trusts. A running node follows them within a second."""

import tomlkit

from wardmesh.node.config import Consortium
from wardmesh.node.folder import Folder, Setup
from wardmesh.node.live import Live
from wardmesh.protocol.identity import Identity, write_private
from wardmesh.protocol.roster import Card, Roster
from wardmesh.streams.errors import InputError


def save_consortium(folder: Folder, consortium: Consortium) -> None:
    content = consortium.model_dump(mode="json", exclude={"members"})
    members = [card.model_dump(mode="json", exclude_defaults=True) for card in consortium.members]
    write_private(folder.consortium, tomlkit.dumps(content | ({"members": members} if members else {})))


def add(setup: Setup, card: Card) -> None:
    """Trust a new member, or take a known one's new address or endorsed new key."""
    roster = setup.roster
    if card.name == setup.card.name:
        if card.keys != setup.card.keys:
            raise InputError(
                f"that card has this node's name, {card.name!r}, and another key; rename one node"
            )
        return
    if card.name in roster and not card.follows(roster[card.name]):
        raise InputError(
            f"{card.name!r} is in the roster with a key that did not sign this card; if you have checked the "
            f"fingerprint {card.fingerprint} with them, run `wardmesh roster remove` first"
        )
    _save(setup, [*(each for each in roster if each.name != card.name), card])


def remove(setup: Setup, name: str) -> None:
    roster = setup.roster
    if name == setup.card.name:
        raise InputError(f"{name!r} is this node; to leave the mesh, stop it and ask the others to remove it")
    if name not in roster:
        raise InputError(f"{name!r} is not in the roster, which has {', '.join(roster.names)}")
    _save(setup, [card for card in roster if card.name != name])


def accept(setup: Setup, name: str) -> Card:
    """Pin the new key that a peer has offered through the mesh, signed by its old one."""
    live = Live.read(setup.folder)
    offered = live.links[name].offered if live and name in live.links else None
    if offered is None:
        raise InputError(
            f"{name!r} has offered this running node no new key; `wardmesh roster add` takes a card"
        )
    add(setup, offered)
    return offered


def begin_rotation(setup: Setup) -> Card:
    """Put a new key on our card beside the old one, which stays in use."""
    return _reissue(setup, setup.identity().begin_rotation())


def finish_rotation(setup: Setup, *, force: bool) -> Card:
    """Change to the new key, once every peer has pinned it."""
    live, identity = Live.read(setup.folder), setup.identity()
    pinned = {name for name, link in live.links.items() if link.pins_our_keys} if live else set()
    behind = set(setup.roster.names) - pinned - {setup.card.name}
    if identity.upcoming and behind and not force:
        raise InputError(
            f"this running node has not seen {', '.join(sorted(behind))} pin the new key, and they would "
            "be cut off; ask them to run `wardmesh roster accept`, or add --force"
        )
    return _reissue(setup, identity.finish_rotation())


def _reissue(setup: Setup, identity: Identity) -> Card:
    card = identity.card(setup.card.listen, setup.card.hosts)
    write_private(setup.folder.card, card.to_toml())
    setup.folder.card.chmod(0o644)
    return card


def _save(setup: Setup, cards: list[Card]) -> None:
    peers = tuple(card for card in Roster(cards) if card.name != setup.card.name)
    save_consortium(setup.folder, setup.consortium.model_copy(update={"members": peers}))
