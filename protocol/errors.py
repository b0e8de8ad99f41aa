"""What can go wrong, by whose fault it is."""


class SetupError(Exception):
    """Ours: a bad key, card, roster or address. The message names the remedy."""
