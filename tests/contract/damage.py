"""Message bodies that no honest member would send."""

import numpy as np

NONSENSE = ({}, {"nonsense": [1, "two", None]}, {"tensor": np.ones(3, np.float32), "window": "soon"})

_PLACES = 12


def damaged(body):
    """A description and a copy of `body` with one thing wrong, for many such things."""
    places = list(_places(body))
    for place in places[:: -(-len(places) // _PLACES)]:
        value = body
        for step in place:
            value = value[step]
        for wrong in _wrong(value):
            yield f"{place} = {wrong!r:.60}", _replaced(body, place, wrong)


def _places(value, place=()):
    if place:
        yield place
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(min(1, len(value))):
            yield from _places(value[step], (*place, step))


def _wrong(value):
    yield from (None, {"x": [1]})
    if isinstance(value, np.ndarray):
        largest = np.finfo(value.dtype).max if value.dtype.kind == "f" else 127
        yield from (value.ravel()[:-1], value[None], np.full_like(value, largest))
    elif isinstance(value, int | float):
        yield from (-1, 2**70)
    else:
        yield value[:0] if isinstance(value, str | bytes | list) else {}


def _replaced(value, place, wrong):
    if not place:
        return wrong
    copy = value.copy()
    copy[place[0]] = _replaced(value[place[0]], place[1:], wrong)
    return copy
