"""Finds the columns that name patients, by their names and by what they hold."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from wardmesh.streams.parsing import columns
from wardmesh.streams.parsing.cells import FLAGS, Blanks, words
from wardmesh.streams.parsing.plausibility import Held
from wardmesh.streams.parsing.tables import RawTable, locate_fields
from wardmesh.streams.schema import Schema

_PERSON = (
    "patient(en|in)?|pat|pt|pa[cz]ient[ea]?|subject|subj|person|participant|member|beneficiary|bene|client"
    "|individual|respondent|resident|donor"
)
_NUMBER = (
    "id|ident|identifier|no|nr|nbr|num|number|nummer|numero|key|sk|code|ref|uid|uuid|guid|hash|token|pseudonym"
    "|pseudoid|durablekey|sourcevalue"
)
_QUALIFIER = (
    "unique|uniq|u|master|enterprise|global|local|source|src|study|hospital|internal|external|pseudo"
    "|anon(ymous|ymi[sz]ed)?|hashed|masked|encrypted|deid(entified)?"
)
_REGISTER = "med(ical)?rec(ord)?|health(card|record)|chart|nhs|chi|national|socialsecurity|insurance"
_NAMES_PATIENT = re.compile(
    rf"({_QUALIFIER})*(({_PERSON})({_QUALIFIER})?({_NUMBER})*|({_NUMBER})({_PERSON})|({_REGISTER})({_NUMBER})+"
    rf"|({_PERSON})?(mrn|e?mpi|pid|ssn|pseudonym)({_NUMBER})*|hospital(no|number))({_QUALIFIER})?"
)
_NAMES_NO_PERSON = re.compile(
    r"\b(dx\d*|diag\w*|icd\w*|snomed|loinc|ndc|concept|drug|procedure|provider|physician|doctor|nurse|npi|site"
    r"|hospital|ward|unit|bed|zip\w*|post\w*|date|time|day|cost|charges?|amount|income|count|weight)\b"
)
_NAMES_A_TRAIT = re.compile(r"\b(sex|gender|female|male|dob|birth ?(date|year)|(date|year) of birth)\b")
_CODE = re.compile(r"(?!\d{4}-\d\d-\d\d)[\w-]*\d[\w-]*")
_DAY = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?")
_SAMPLE_CELLS = 2_000_000
_SAMPLE_ROWS = 20_000
_GLANCE = 50
_FEWEST_PATIENTS = 10
_MOST_VISITS = 20
"""On average. A column whose values each stand in more rows is a category."""
_AGREEMENT = 0.95
"""Of a patient's rows on sex and birth, which clerks sometimes get wrong."""
_BY_CHANCE = 1e-6

Texts = NDArray[np.object_]


def patient_columns(table: RawTable, blanks: Blanks) -> tuple[list[int], list[int]]:
    """The places of those found by name, and of those found by content. Judged by the table's first rows."""
    sample = _sample(table, blanks)
    names = {place: words(table.names[place]) for place in sample}
    traits = {place for place, name in names.items() if _NAMES_A_TRAIT.search(name)}
    by_name, by_content = [], []
    for place, cells in sample.items():
        if _NAMES_PATIENT.fullmatch(names[place].replace(" ", "")):
            if not _is_category(set(cells) - {""}, int((cells != "").sum())):
                by_name.append(place)
        elif place not in traits and _holds_patients(names[place], cells, [sample[t] for t in traits]):
            by_content.append(place)
    return by_name, by_content


def require_distinct(table: RawTable, schema: Schema) -> None:
    """Hold a table in which one patient plainly has two records."""
    blanks = Blanks(schema.missing)
    named = locate_fields(schema, [name for name in (schema.id, schema.patient) if name], table)
    keys = {name: places[0] for name, places in named.items()}
    (by_name, by_content), id_place = patient_columns(table, blanks), keys.get(schema.id or "")
    declared = [keys[schema.patient]] if schema.patient in keys else []
    for place in dict.fromkeys([*declared, *by_name, *by_content]):
        if place != id_place and (repeats := _repeats(table, place, id_place, blanks)):
            name = table.names[place].strip()
            raise Held(
                f"{table.source}: column {name!r} seems to name patients, and {repeats:,} of its values are "
                "repeats, but each row is taken for another patient (distinct_patients); name the schema's "
                "`id` and `patient` and remove any such declaration, or export one row for each "
                "patient; if the column names something else, leave it out of the export",
                name,
            )


def _repeats(table: RawTable, place: int, id_place: int | None, blanks: Blanks) -> int:
    """Records beyond each patient's first. Rows that share an id are one record."""
    pairs = [np.empty((0, 2), np.int64)]
    for block in table.blocks([place] if id_place is None else [place, id_place]):
        patients, records = _texts(block.cells[place], blanks), block.rows
        if id_place is not None:
            ids = _texts(block.cells[id_place], blanks)
            records = np.where(ids == "", records, _hashes(ids))
        pairs.append(np.column_stack([_hashes(patients), records])[patients != ""])
    records = np.unique(np.concatenate(pairs), axis=0)
    return len(records) - len(np.unique(records[:, 0]))


def _hashes(texts: Texts) -> NDArray[np.int64]:
    return np.fromiter(map(hash, texts), np.int64, len(texts))


def _texts(cells: columns.Cells, blanks: Blanks) -> Texts:
    texts = columns.identifiers(cells, blanks)
    return np.where(np.equal(texts, np.array(None)), "", texts)


def _sample(table: RawTable, blanks: Blanks) -> dict[int, Texts]:
    """The first rows of the columns that may name patients, or give a trait of theirs."""
    places = [place for place, name in enumerate(table.names) if name.strip() and place not in table.nested]
    if not places:
        return {}
    parts: list[list[Texts]] = []
    left = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(places))
    for block in table.blocks(places):
        if not parts:
            places = [n for n in places if _matters(table.names[n], block.cells[n][:_GLANCE], blanks)]
        parts.append([_texts(block.cells[place][:left], blanks) for place in places])
        if (left := left - len(block.rows)) <= 0:
            break
    return dict(zip(places, map(np.concatenate, zip(*parts, strict=True)), strict=False))


def _matters(name: str, cells: columns.Cells, blanks: Blanks) -> bool:
    """A few cells rule out most columns, since every value of one that holds patients is a code."""
    if _NAMES_A_TRAIT.search(words(name)) or _NAMES_PATIENT.fullmatch(words(name).replace(" ", "")):
        return True
    return all(map(_CODE.fullmatch, filter(None, _texts(cells, blanks))))


def _is_category(values: set[str], rows: int) -> bool:
    """A column named "member" may hold yes and no, and a masked number is the same word in every row."""
    if len(values) >= _FEWEST_PATIENTS or len(values) == rows:
        return False
    masked = len(values) == 1 and rows >= _MOST_VISITS
    return masked or values <= FLAGS.keys() or not any(map(_CODE.fullmatch, values))


def _holds_patients(name: str, cells: Texts, traits: Sequence[Texts]) -> bool:
    """Whether the cells are many codes that repeat as patients' numbers do."""
    given = cells != ""
    values, rows = set(cells[given]), int(given.sum())
    if not max(_FEWEST_PATIENTS, rows / _MOST_VISITS) <= len(values) < rows or _NAMES_NO_PERSON.search(name):
        return False
    if not all(map(_CODE.fullmatch, values)) or all(map(_DAY.fullmatch, values)):
        return False
    by_chance = 1.0
    for trait in traits:
        known = given & (trait != "")
        agreeing, repeats, chance = _agreement(cells[known], trait[known])
        if agreeing < _AGREEMENT * repeats:
            return False
        by_chance = min(by_chance, chance**agreeing)
    return by_chance < _BY_CHANCE or _are_serial_numbers(values, rows)


def _agreement(cells: Texts, trait: Texts) -> tuple[int, int, float]:
    """How many repeats have the trait of their value's first row, of how many; and the chance of that."""
    _, firsts, which = np.unique(_hashes(cells), return_index=True, return_inverse=True)
    shares = np.unique(_hashes(trait), return_counts=True)[1] / max(len(trait), 1)
    agreeing = int((trait == trait[firsts[which]]).sum()) - len(firsts)
    return agreeing, len(cells) - len(firsts), float(shares @ shares)


def _are_serial_numbers(values: set[str], rows: int) -> bool:
    """Whether these are issued numbers or hashes. Counts and sums are short, round, or seldom the same."""
    if len({value[-1] for value in values}) < 5:
        return False
    if all(value.isdecimal() and len(value) < 19 for value in values):
        numbers = np.array(list(map(int, values)))
        low, high = np.percentile(numbers, [25, 75])
        # A register's numbers have one length. Else the repeats must be far more than chance would give.
        chance_repeats = rows**2 / (4 * max(high - low, 1))
        one_length = len(set(map(len, values))) == 1
        return bool(low >= 100_000 and (one_length or rows - len(values) > 10 * chance_repeats + 3))
    prefixes = {re.sub(r"\d+$", "", value) for value in values}
    return min(map(len, values)) >= (4 if len(prefixes) == 1 else 8)
