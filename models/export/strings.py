"""Strings in a graph. ONNX cannot change a string's case or trim it, so patterns (in RE2) allow for both."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from onnx import helper

from wardmesh.models.export.graph import FLOAT, STRING, Tensor
from wardmesh.streams.parsing.cells import canonical, spelling

SPACE = r"[\s\pZ\x{feff}\x{200b}\x{200e}\x{200f}\x{2060}]"
_NOTHING = r"[^\x00-\x{10ffff}]"


def literal(text: str) -> str:
    """For folded text. An accent may be a character of its own, and ß folds to ss."""
    return re.sub(r"ss|[^A-Za-z0-9]", lambda found: _spellings(found[0]), text)


def _spellings(part: str) -> str:
    if part in (" ", "ss"):
        return f"{SPACE}+" if part == " " else "(?:ss|ß)"
    forms = dict.fromkeys((part, unicodedata.normalize("NFD", part)))
    return either("".join(rf"\x{{{ord(each):x}}}" for each in form) for form in forms)


def either(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns) or _NOTHING})"


def cell_pattern(text: str) -> str:
    """The cells that read as `text`, but for the spaces around them. 1, 01 and 1.0 are one number."""
    text = spelling(text)
    number = re.fullmatch(r"(-?)0*(\d*)(?:\.(\d+))?", canonical(text), re.ASCII)
    if not (number and re.search(r"\d", text)):
        return literal(text)
    sign, whole, fraction = number.groups()
    digits = rf"0*{whole}\.{fraction}0*" if fraction else rf"0*{whole or 0}(?:\.0*)?"
    return (sign or r"\+?") + digits


def matches(strings: Tensor, patterns: Iterable[str], around: str = "") -> Tensor:
    """Which of them one of the patterns fits whole, in any letter case."""
    return strings.op("RegexFullMatch", pattern=f"(?is){around}{either(patterns)}{around}")


def tokenize(strings: Tensor, **how: Any) -> Tensor:
    """A row of tokens for each string, filled up with empty ones. One string at least must have a token."""
    tokens = strings.op("Tokenizer", mark=0, mincharnum=1, pad_value="", **how)
    strings.graph.hints.append(helper.make_tensor_value_info(tokens.name, STRING, [None, None]))
    return tokens


def split(strings: Tensor, delimiter: str) -> Tensor:
    return strings.graph.call("StringSplit", [strings], 2, delimiter=delimiter)[0]


def unroll(table: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The strings of a table that are not empty, end to end, and for each what `rows` has for its row."""
    kept = ~table.flat().equals("")
    return table.flat().only(kept), rows.column().op("Expand", table.op("Shape")).flat().only(kept)


def any_by_row(found: Tensor, rows: Tensor, count: Tensor) -> Tensor:
    """From a row of truths for each token, and the place of its record, to a row for each record."""
    graph, shape = found.graph, found.op("Shape")
    zeros = graph.constant(0.0).op("Expand", graph.concat([count.flat(), shape.span(1, 2)], 0))
    places = rows.column().op("Expand", shape)
    return zeros.op("ScatterElements", places, found.cast(FLOAT), axis=0, reduction="add") > 0.0
