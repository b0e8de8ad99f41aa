"""Units of measure, as people and UCUM spell them, and conversions between them."""

import re
from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from wardmesh.streams.documents import fold

Unit = tuple[Fraction, frozenset[tuple[str, int]]]
"""A scale, and the power of each base unit."""

_PREFIXES = {"": 0, "k": 3, "kilo": 3, "d": -1, "c": -2, "centi": -2, "m": -3, "milli": -3}
_PREFIXES |= {"μ": -6, "u": -6, "mc": -6, "micro": -6, "n": -9, "nano": -9, "p": -12, "f": -15}
_METRIC = {
    "g": "g gm gram gramme",
    "l": "l liter litre",
    "m": "m meter metre",
    "mol": "mol mole",
    "eq": "eq val",
    "u": "u iu unit",
    "kat": "kat",
    "osm": "osm osmol",
    "pa": "pa",
    "s": "s sec second",
}
_OTHERS = {
    "%": "% percent percentage pct",
    "degc": "°c oc c degc cel celsius degreec degreesc degreescelsius",
    "degf": "°f of f degf fahrenheit degreef degreesf degreesfahrenheit",
    "mmhg": "mmhg torr",
    "cmh2o": "cmh2o",
    "min": "min minute",
    "h": "h hr hour",
    "d": "d day",
    "wk": "wk week",
    "mo": "mo month",
    "yr": "a y yr year",
    "lb": "lb pound lb_av",
    "oz": "oz ounce",
    "in": "in inch inches in_i",
    "ft": "ft foot feet",
    "": "1 beat breath cell count fraction",
}
_ATOMS = {
    prefix + spelt: (power, base)
    for prefix, power in _PREFIXES.items()
    for base, spellings in _METRIC.items()
    for spelt in spellings.split()
} | {spelt: (0, base) for base, spellings in _OTHERS.items() for spelt in spellings.split()}
_ATOMS |= {"": (0, ""), "k": (3, ""), "thou": (3, ""), "mm3": (-6, "l"), "cumm": (-6, "l")}
_TERM = re.compile(r"(?:[x×*]?10(?:\^|\*{1,2}|e)?(\d{1,2}))?(.*?)(?:\^?(2))?")
_BRACKETED = re.compile(r".*[(\[](.+)[)\]]")
_LONGEST = 80

_MULTIPLES = {
    "min": ("60", "s"),
    "h": ("3600", "s"),
    "d": ("86400", "s"),
    "wk": ("604800", "s"),
    "mo": ("2629800", "s"),  # a twelfth of the Julian year below, as in UCUM
    "yr": ("31557600", "s"),
    "lb": ("453.59237", "g"),
    "oz": ("28.349523125", "g"),
    "in": ("0.0254", "m"),
    "ft": ("0.3048", "m"),
    "mmhg": ("133.322387415", "pa"),
    "cmh2o": ("98.0665", "pa"),
    "%": ("0.01", ""),
}
"""Units that are a fixed multiple of another."""
_CELSIUS, _FAHRENHEIT = ((Fraction(1), frozenset({(base, 1)})) for base in ("degc", "degf"))


class Conversion(NamedTuple):
    """x becomes factor · x + offset."""

    factor: float = 1.0
    offset: float = 0.0

    def back(self, value: float) -> float:
        return (value - self.offset) / self.factor


def conversion(source: str, target: str) -> Conversion | None:
    """None where the units alone do not say how, as from mg/dL to mmol/L, which depends on the substance."""
    if fold(source) == fold(target):
        return Conversion()
    ours, theirs = _parse(source), _parse(target)
    if ours is None or theirs is None:
        return None
    if (ours, theirs) == (_CELSIUS, _FAHRENHEIT):
        return Conversion(1.8, 32)
    if (ours, theirs) == (_FAHRENHEIT, _CELSIUS):
        return Conversion(5 / 9, -160 / 9)
    (scale, bases), (their_scale, their_bases) = _reduced(ours), _reduced(theirs)
    return Conversion(float(scale / their_scale)) if bases == their_bases else None


def _reduced(unit: Unit) -> Unit:
    scale, powers = unit[0], Counter[str]()
    for name, power in unit[1]:
        multiple, base = _MULTIPLES.get(name, ("1", name))
        scale *= Fraction(multiple) ** power
        powers[base] += power
    return scale, frozenset((base, power) for base, power in powers.items() if base and power)


def unit_named(text: str) -> str | None:
    """The part of `text` that is a unit which we know. It may stand in brackets, after other words."""
    bracketed = _BRACKETED.fullmatch(text[:_LONGEST])
    return next((part for part in (text, *(bracketed.groups() if bracketed else ())) if _parse(part)), None)


def contradicts(text: str, unit: str) -> bool:
    """Whether `text` names a unit, and another than `unit`."""
    named = unit_named(text)
    return named is not None and _parse(named) != _parse(unit_named(unit) or unit)


def _parse(text: str) -> Unit | None:
    if len(text) > _LONGEST:
        return None
    text = re.sub(r"\bper\b", "/", re.sub(r"\b(b|br|r)pm\b", "/min", fold(text).removeprefix("in ")))
    text = re.sub(r"\{.*?\}|[][() ]|\.$", "", text)
    text = text.replace("g%", "g/dl")
    if text in ("n/a", "n/d") or not re.search(r"[^\d/]", text):
        return None
    scale, powers = Fraction(1), Counter[str]()
    for place, term in enumerate(text.split("/")):
        parts = _TERM.fullmatch(term)
        atom = parts and (_ATOMS.get(parts[2]) or _ATOMS.get(parts[2].removesuffix("s")))
        if not (parts and atom):
            return None
        power = (-1 if place else 1) * int(parts[3] or 1)
        scale *= Fraction(10) ** ((atom[0] + int(parts[1] or 0)) * power)
        powers[atom[1]] += power
    return scale, frozenset((base, power) for base, power in powers.items() if base and power)
