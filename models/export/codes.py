"""Lists of codes into flags, by the rules of `streams.parsing.codes`."""

from collections.abc import Collection, Iterable

import numpy as np

from wardmesh.models.export.graph import FLOAT, Tensor
from wardmesh.models.export.strings import any_by_row, either, literal, matches, split, tokenize, unroll
from wardmesh.streams.parsing.cells import Blanks
from wardmesh.streams.parsing.codes import CODE, SHAPES, plain
from wardmesh.streams.schema import Codes
from wardmesh.streams.schema.comorbidities import CONDITIONS, expand

_EMPTY_LIST = r"\[\]|\{\}"


def read(texts: Tensor, column: Codes, blanks: Blanks, version: int | None) -> Tensor:
    """A row for each text, and a column for each group."""
    graph = texts.graph
    texts = graph.concat([texts, ["0"]], 0)  # so that no step meets an empty tensor
    tokens, rows = unroll(tokenize(texts, tokenexp=rf"(?:[\w.-]|{_EMPTY_LIST})+"), texts.places())
    written, places = tokens.distinct()

    def by_record(found: Tensor) -> Tensor:
        return any_by_row(found.take(places), rows, texts.length())

    def any_code(found: Tensor) -> Tensor:
        return by_record(found.column())

    spelt = [CODE.findall(text) for text in sorted(blanks.texts)]
    counts = ~matches(written, (rf"{literal(words[0])}(?:\.0)?" for words in spelt if len(words) == 1))
    blank_part = matches(written, (literal(word) for words in spelt for word in words))
    code = tokenize(written, tokenexp=r"[^.-](?:.*[^.-])?").take(0, 1)
    if not column.index:
        groups = _groups(code, written, column.groups.values(), r"\..*") & counts.column()
        grouped = groups.cast(FLOAT).op("ReduceSum", [1], keepdims=0) > 0.0
        found, given = by_record(groups), any_code(counts & (grouped | ~blank_part))
    else:
        only_9, both, like_10 = (matches(code, [shape]) & counts for shape in SHAPES)
        both, only_10 = both & ~only_9, like_10 & ~only_9 & ~both
        likely_9 = code.filled(version == 9) if version else matches(code, ["V.*"])
        shows_9, shows_10 = any_code(only_9), any_code(only_10)
        found = texts.column().filled(False)
        for each, certain, likely, ruled_out in (
            (9, only_9, both & likely_9, shows_10 & ~shows_9),
            (10, only_10, both & ~likely_9, shows_9 & ~shows_10),
        ):
            prefixes = [[f"{p}*" for p in sorted(CONDITIONS[name].prefixes(each))] for name in column.flags]
            groups = _groups(code, written, prefixes, r"(?:\..*)?")
            presumed = by_record(groups & likely.column())
            found = (
                found
                | by_record(groups & certain.column())
                | (presumed if version else presumed & ~ruled_out)
            )
        is_icd = only_9 | both | only_10 | (matches(code, ["_", _EMPTY_LIST]) & counts)
        given = any_code(is_icd) & any_code(counts & ~blank_part)
    return given.where(found.cast(FLOAT), np.nan).span(0, -1)


def _groups(code: Tensor, written: Tensor, groups: Iterable[Collection[str]], padded_before: str) -> Tensor:
    """Each code is first mended as by `plain`. Zeros pad 1 or 2 digits that `padded_before` follows."""
    code = matches(code, [r"\d{4,}\.0"]).where(split(code, ".").take(0, 1), code)
    zeros = matches(code, [rf"\d\d{padded_before}"]).where("0", "")
    zeros = matches(code, [rf"\d{padded_before}"]).where("00", zeros)
    both = zeros.op("StringConcat", code).op("StringConcat", " ").op("StringConcat", written)
    return code.graph.stack([matches(both, _patterns(group)) for group in groups])


def _patterns(group: Collection[str]) -> list[str]:
    """For a mended code, a space, and the code as it was written, where 496.0 may stand for 496."""
    starts = [
        start for entry in group for start in expand(entry) or [plain(entry[:-1])] * entry.endswith("*")
    ]
    whole = [plain(entry) for entry in group if not (expand(entry) or entry.endswith("*"))]
    starting, being = (either("[.-]*".join(code) for code in codes) for codes in (starts, whole))
    return [f"{starting}.*", f"{being} .*", rf".* {either(filter(str.isdecimal, whole))}\.0"]
