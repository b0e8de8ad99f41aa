"""Free text, such as a chief complaint, into a flag for each of the schema's lists of terms.

A term is found as whole words, and not where it is plainly denied. The rules for that are a small subset of
NegEx (Chapman et al. 2001), in English. `models/export/terms.py` restates them for ONNX.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams.parsing import columns
from wardmesh.streams.parsing.cells import Blanks, spelling
from wardmesh.streams.schema import Text

UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
"""Chinese and Japanese put no space between words, so each character counts as one."""
_WORD = rf"[{UNSPACED}]|\d+\.\d+|(?:[^\W_{UNSPACED}]|[\u0300-\u036f\u0900-\u0dff])+"
TOKEN = re.compile(rf"{_WORD}|[.,;:!?()|]")
TERM_WORD = re.compile(rf"\*?(?:{_WORD})\*?")
SHORTHAND = {"w/o": " without ", "w/out": " without ", "c/o": " reports ", "w/": " with ", "n't": " not "}
SHORTHAND |= {"n’t": " not ", "(-)": " (no) ", "+": " positive "}
_SHORT = re.compile(r"\b(?:w/o(?:ut)?\b|c/o\b|w/)|n['’]t\b|\(-\)|(?<!\w)\+(?=[a-z])")

LISTS_ALL = {"denies", "denied", "deny", "denying"}
DENIES = {*LISTS_ALL, "no", "not", "without", "never", "neither", "nil"}
DENIES_WITH = {"negative": "for", "neg": "for", "free": "of", "absence": "of"}
NO_DENIAL = {
    "change",
    "improvement",
    "improving",
    "relief",
    "relieved",
    "better",
    "increase",
    "only",
    "sure",
}
"""As in "no relief of chest pain"."""
DENIES_BEFORE = {"no", "none", "denied", "absent", "negative", "neg", "free"}
"""As in "chest pain: no". Such a word ends its phrase."""
STOPS = {".", ";", "!", "?", ")", "|"}
TURNS = {"but", "however", "although", "though", "except", "yet", "with", "now", "reports", "reporting"}
TURNS |= {
    "has",
    "admits",
    "endorses",
    "complains",
    "presents",
    "positive",
    "because",
    "due",
    "since",
    "after",
}
REACH = 6
"""Words from a denial, or from the last "or" or comma of its list. NegEx takes five."""
ABBREVIATED = 4
"""A term goes on past a point after a word of so many letters at most, as in "abd. pain"."""
_LONGEST_WORD = 60


def prepared(text: str) -> str:
    return _SHORT.sub(lambda found: SHORTHAND[found[0]], spelling(text.replace("\n", ";")))


class Terms:
    """Which lists of terms a text has, as a bit for each."""

    def __init__(self, lists: Iterable[Collection[str]]) -> None:
        self._by_first = defaultdict[str, list[tuple[list[str], int]]](list)
        self._words: set[str] = set()
        for place, terms in enumerate(lists):
            for words in filter(None, (TERM_WORD.findall(prepared(term)) for term in terms)):
                self._by_first[words[0]].append((words[1:], 1 << place))
                self._words.update(words)
        self._open = [word for word in self._words if "*" in word]
        self._fitting = lru_cache(1 << 16)(self._fit)

    def __call__(self, text: str) -> int:
        tokens = TOKEN.findall(prepared(text))
        fits = [self._fitting(token[:_LONGEST_WORD]) for token in tokens]
        if not any(fits):
            return 0
        found, denied = 0, set(_denied(tokens))
        for start, words in enumerate(fits):
            for word in words if start not in denied else ():
                for rest, bit in self._by_first.get(word, ()):
                    end = _end(tokens, fits, start, rest)
                    if end and not _denied_after(tokens[end : end + 3]):
                        found |= bit
        return found

    def _fit(self, token: str) -> frozenset[str]:
        """The terms' words that this one fits."""
        fitting = (word for word in self._open if fnmatchcase(token, word))
        return frozenset((*fitting, *self._words.intersection([token])))


def _end(tokens: list[str], fits: list[frozenset[str]], start: int, rest: list[str]) -> int | None:
    """The place after a term whose first word is at `start`, if the rest of it follows."""
    place = start + 1
    for word in rest:
        place += tokens[place : place + 1] == ["."] and len(tokens[place - 1]) <= ABBREVIATED
        if place >= len(tokens) or word not in fits[place]:
            return None
        place += 1
    return place


def _denied(tokens: list[str]) -> Iterator[int]:
    """The places that a denial before them reaches."""
    for place, token in enumerate(tokens[:-1]):
        following = tokens[place + 1]
        if token == "non":
            yield place + 1
        elif DENIES_WITH.get(token) == following or (token in DENIES and following not in NO_DENIAL):
            answers = following == "," and tokens[place - 1 : place] in ([":"], ["?"])
            reach = 0 if answers else _reach(token, tokens[place + 1 : place + 20 * REACH])
            yield from range(place + 1, place + 1 + reach)


def _reach(denial: str, following: list[str]) -> int:
    """A comma ends a denial, as in "no fever, cough", unless an "or" shows that a list goes on.

    After "denies", an "and" or a second comma shows that too.
    """
    joins = {"or", "nor", "and"} if denial in LISTS_ALL else {"or", "nor"}
    reach, words, pending = 0, 0, False
    for place, token in enumerate(following, 1):
        words = 0 if token == "," or token in joins else words + 1
        if token in STOPS or token in TURNS or words > REACH or (pending and token in DENIES):
            break
        if token == "," and pending and denial in LISTS_ALL:
            joins.add(",")
        pending = token not in joins and (pending or token == ",")
        reach = reach if pending else place
    return reach


def _denied_after(following: list[str]) -> bool:
    answer, after, *_ = [*(following[1:] if following[:1] in ([":"], ["?"], ["("]) else following), ".", "."]
    return answer in DENIES_BEFORE and (after in STOPS or after == ",")


class TextReader:
    def __init__(self, column: Text, blanks: Blanks) -> None:
        self._terms, self._count, self._blanks = Terms(column.terms.values()), len(column.terms), blanks

    def __call__(self, texts: Any, flags: NDArray[np.float32]) -> None:
        """Fill `flags`, which has a row for each of the texts and a column for each list of terms."""
        distinct, places = columns.factorize(texts)
        size, cells = self._count // 8 + 1, [*distinct.to_pylist(), ""]
        # Several columns' cells are joined by line ends.
        given = ["\n".join(c for c in cell.split("\n") if spelling(c) not in self._blanks) for cell in cells]
        packed = np.frombuffer(b"".join(self._terms(text).to_bytes(size, "little") for text in given), "u1")
        found = np.unpackbits(packed.reshape(-1, size), 1, self._count, "little").astype(np.float32)
        found[[not text for text in given]] = np.nan
        flags[:] = found.take(places, axis=0)
