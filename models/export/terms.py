"""Free text into flags, by the rules of `streams.parsing.terms`, denials included.

All records' tokens stand end to end in one tensor. Each line ends with a semicolon, which no rule passes.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from wardmesh.models.export.graph import BOOL, FLOAT, INT, Tensor
from wardmesh.models.export.strings import (
    SPACE,
    any_by_row,
    cell_pattern,
    literal,
    matches,
    split,
    tokenize,
    unroll,
)
from wardmesh.streams.parsing import terms as rules
from wardmesh.streams.parsing.cells import Blanks
from wardmesh.streams.schema import Text

_LETTER = rf"(?:[^\PL{rules.UNSPACED}]|[\pN\x{{300}}-\x{{36f}}\x{{900}}-\x{{dff}}])"
_NOT = r"(?i:n['’]t)"
_TOKEN = "|".join(
    [
        rf"[{rules.UNSPACED}]|\d+\.\d+|{_LETTER}+|[.,;:!?()|]",
        rf"(?i:w/o(?:ut)?\b|c/o\b|w/)|{_LETTER}*{_NOT}\b|\(-\)|\B\+\b",
    ]
)
"""Words, stops and shorthand. The longest match is taken."""


class _Tokens:
    def __init__(self, tokens: Tensor) -> None:
        self.distinct, self.codes = tokens.distinct()
        self.places, self._last = tokens.places(), tokens.length() - 1

    def fit(self, *patterns: str) -> Tensor:
        return matches(self.distinct, patterns).take(self.codes)

    def among(self, words: Iterable[str]) -> Tensor:
        return self.fit(*map(literal, sorted(words)))

    def after(self, places: Tensor, steps: int | Tensor) -> Tensor:
        return (places + steps).op("Min", self._last)

    def shifted(self, found: Tensor, steps: int) -> Tensor:
        """What holds for the token so many places on. Before the first stands the last, a semicolon."""
        return found.take(self.after(self.places, steps))


def read(texts: Tensor, column: Text, blanks: Blanks) -> Tensor:
    """A row for each text, and a column for each list of terms."""
    graph = texts.graph
    texts, places = texts.distinct()
    texts = graph.concat([texts, ["no such record"]], 0)  # so that no step meets an empty tensor
    lines, rows = unroll(split(texts, "\n"), texts.places())
    given = ~matches(lines, map(cell_pattern, sorted(blanks.texts)), f"{SPACE}*")
    lines = given.where(lines, "").op("StringConcat", " ;")
    tokens, owners = _written_out(*unroll(tokenize(lines, tokenexp=_TOKEN), rows))
    found = any_by_row(_found(_Tokens(tokens), column), owners, texts.length())
    return any_by_row(given.column(), rows, texts.length()).where(found.cast(FLOAT), np.nan).take(places)


def _written_out(tokens: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """A shorthand becomes up to three tokens."""
    given = _Tokens(tokens)
    raw = given.distinct
    parts = [tokenize(raw, separators=[f"{_NOT}$"]).take(0, 1), matches(raw, [f".*{_NOT}"]).where("not", "")]
    parts.append(raw.filled(""))
    for short, long in rules.SHORTHAND.items():
        words, is_it = [*rules.TOKEN.findall(long), "", ""], matches(raw, [literal(short)])
        parts = [is_it.where(word, part) for word, part in zip(words, parts, strict=False)]
    kept = ~tokens.equals("+") | given.shifted(given.fit("[a-z].*"), 1)
    codes = given.codes.only(kept)
    # Column by column: of a row of strings, ONNX Runtime's Gather copies only the first.
    return unroll(raw.graph.stack([part.take(codes) for part in parts]), rows.only(kept))


def _found(tokens: _Tokens, column: Text) -> Tensor:
    """For each token, the lists of which a term starts there and is not denied."""
    terms = [
        (words, group)
        for group, listed in enumerate(column.terms.values())
        for words in filter(None, (rules.TERM_WORD.findall(rules.prepared(term)) for term in listed))
    ]
    vocabulary = {word: at for at, word in enumerate(dict.fromkeys(w for words, _ in terms for w in words))}
    patterns = (".*".join(map(literal, word.split("*"))) for word in vocabulary)
    graph = tokens.places.graph
    fits = graph.stack([matches(tokens.distinct, [pattern]) for pattern in patterns])
    abbreviated = tokens.fit(f".{{1,{rules.ABBREVIATED}}}") & tokens.shifted(tokens.among("."), 1)
    following = tokens.after(tokens.places, abbreviated.where(2, 1))
    affirmed, denied_after = ~_denied(tokens), _denied_after(tokens)

    positions, found = [tokens.places], graph.constant(0.0)
    for length in sorted({len(words) for words, _ in terms}):
        while len(positions) < length:
            positions.append(following.take(positions[-1]))
        its = [(words, group) for words, group in terms if len(words) == length]
        whole = (affirmed & ~denied_after.take(positions[-1])).column()
        for step, position in enumerate(positions):
            wanted = fits.take([vocabulary[words[step]] for words, _ in its], 1)
            whole = whole & wanted.take(tokens.codes.take(position))
        found = found + whole.cast(FLOAT) @ np.eye(len(column.terms))[[group for _, group in its]]
    return found > 0.0


def _denied_after(tokens: _Tokens) -> Tensor:
    """Which tokens are followed by a denial that ends its phrase."""
    answer = tokens.among(rules.DENIES_BEFORE) & tokens.shifted(tokens.among([*rules.STOPS, ","]), 1)
    return tokens.shifted(answer | (tokens.among(":?(") & tokens.shifted(answer, 1)), 1)


def _denied(tokens: _Tokens) -> Tensor:
    """Which tokens a denial before them reaches."""
    denial = tokens.among(rules.DENIES) & ~tokens.shifted(tokens.among(rules.NO_DENIAL), 1)
    for first, second in rules.DENIES_WITH.items():
        denial = denial | (tokens.among([first]) & tokens.shifted(tokens.among([second]), 1))
    answers = tokens.shifted(tokens.among(","), 1) & tokens.shifted(tokens.among(":?"), -1)
    starts = tokens.places.only(denial & ~answers)
    marks = tokens.places.filled(0)
    for place, change in ((starts + 1, 1), (tokens.after(starts + 1, _reaches(tokens, starts)), -1)):
        marks = marks.op("ScatterElements", place, starts.filled(change), reduction="add")
    return (marks.op("CumSum", 0) > 0) | tokens.shifted(tokens.among(["non"]), -1)


def _reaches(tokens: _Tokens, starts: Tensor) -> Tensor:
    """How many tokens each denial covers. All denials walk on together, a token at a time."""
    lists_all = tokens.among(rules.LISTS_ALL).take(starts)
    kinds = [",", ["or", "nor"], ["and"], rules.STOPS | rules.TURNS, rules.DENIES]
    truths = [tokens.among(kind) for kind in kinds]

    def step(
        done: Tensor, going: Tensor, pending: Tensor, commas_join: Tensor, words: Tensor, reach: Tensor
    ) -> Sequence[Tensor]:
        place = tokens.after(starts, done + 1)
        comma, is_or, is_and, ends, denies = (each.take(place) for each in truths)
        joins = is_or | (is_and & lists_all)
        words = (comma | joins).where(0, words + 1)
        going = going & ~(ends | (words > rules.REACH) | (pending & denies))
        commas_join = commas_join | (comma & pending & lists_all)
        pending = ~(joins | (comma & commas_join)) & (pending | comma)
        reach = (going & ~pending).where(done + 1, reach)
        return going.cast(FLOAT).op("ReduceSum", keepdims=0) > 0.0, going, pending, commas_join, words, reach

    state = [(BOOL, starts.filled(each)) for each in (True, False, False)] + [(INT, starts.filled(0))] * 2
    return starts.graph.loop(20 * rules.REACH - 1, state, step)[-1]
