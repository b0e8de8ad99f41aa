"""The ids that have turned out to be one patient's, by their keyed hashes.

`aliases` sends each of them to the one that now stands for the patient. Stored records take that one, while
the ledger's rows stay as they were written. Under zCDP, what the ids spent in one noised answer adds as
sensitivities do, and separate answers compose:

    ρ = Σ over answers (Σ over ids √ρ)²

Nothing is refunded, so a merge can show that a patient has already spent more than the budget.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

from wardmesh.models.privacy.ledger import epsilon_of
from wardmesh.node.store import audit
from wardmesh.node.store.database import Database

ROOT = "coalesce((SELECT patient FROM aliases WHERE alias = {0}), {0})"
"""SQL for the id that stands for the patient of the one in braces."""
_LISTED = "(SELECT value FROM json_each(?1))"
_SPENDS = f"""
WITH ids (id, root) AS (
    SELECT alias, patient FROM aliases WHERE patient IN {_LISTED} UNION SELECT value, value FROM json_each(?1)
)
SELECT root, id, entry, NULL, total(coalesce(own_cost, cost))
FROM ids CROSS JOIN spent ON patient = id CROSS JOIN ledger USING (entry) GROUP BY id, entry
UNION ALL SELECT root, id, entry, new, cost FROM ids CROSS JOIN charges ON patient = id
"""


def root(database: Database, patient: int) -> int:
    """The id that stands for this one's patient."""
    return int(database.value(f"SELECT {ROOT.format('?1')}", (patient,)))


def with_aliases(database: Database, patients: Iterable[int]) -> set[int]:
    """Every id of these patients."""
    roots = database.column(f"SELECT {ROOT.format('value')} FROM json_each(?)", (str(list(patients)),))
    return {*roots, *database.column(f"SELECT alias FROM aliases WHERE patient IN {_LISTED}", (str(roots),))}


def merge(database: Database, pairs: Iterable[tuple[int, int]]) -> int:
    """Each first id is the second's patient. Returns how many of the pairs that is news for.

    Call it inside a transaction, and `journal.reconcile` after that, so that no restore undoes it.
    """
    merged = 0
    for pair in pairs:
        old, new = (root(database, each) for each in pair)
        if old != new:
            database.execute("INSERT OR IGNORE INTO merges VALUES (?, ?)", (old, new))
            _join(database, old, new)
            _report(database, new)
            merged += 1
    if merged:
        _repoint(database)
    return merged


def link(database: Database, reference: int, patient: int) -> int:
    """As `merge`, where the first is only how a FHIR server refers to the patient.

    One that is new has spent nothing and has no records, so it needs no place in the journal.
    """
    used = (
        "SELECT 1 FROM aliases WHERE alias = ?1 OR patient = ?1 UNION ALL SELECT 1 FROM forgotten"
        " WHERE patient = ?1 UNION ALL"
        " SELECT 1 FROM visits JOIN seen ON key = record WHERE visits.patient = ?1"
    )
    if database.value(used, (reference,)):
        return merge(database, [(reference, patient)])
    if reference != (patient := root(database, patient)):
        _join(database, reference, patient)
        database.execute("UPDATE visits SET patient = ? WHERE patient = ?", (patient, reference))
    return 0


def inherit(database: Database, former: int, patient: int) -> None:
    """A visit that has met its window as one patient's turns out to be another's, who is then charged too.

    The ledger cannot always tell which of the first one's spends were that visit's, so all of them count.
    """
    own, both = (
        _spends(database, ids, patient).get(patient, (0.0,))[0] for ids in ([patient], [former, patient])
    )
    if both > own:
        # The journal copies counts from the latest entry on, and no count has a negative kind.
        database.execute(
            "INSERT INTO counted SELECT (SELECT coalesce(max(entry), 0) FROM counted),"
            " -1 - (SELECT count(*) FROM counted WHERE patient = ?1), ?1, ?2",
            (patient, both - own),
        )


def recover(database: Database) -> None:
    """Follow the merges that the journal has just given back to a restored database."""
    for pair in database.rows("SELECT alias, patient FROM main.merges"):
        old, new = (root(database, each) for each in pair)
        if old != new:
            _join(database, old, new)
    _repoint(database)


def rename(database: Database, table: str, where: str = "1") -> None:
    """Give those rows of `table` that name an alias the id that stands for their patient."""
    if database.value("SELECT 1 FROM aliases LIMIT 1"):
        # OR IGNORE and OR FAIL keep SQLite from copying records' pages to a file outside the node's folder.
        database.execute(
            f"UPDATE OR IGNORE {table} SET patient = {ROOT.format(f'{table}.patient')}"
            f" WHERE {where} AND EXISTS (SELECT 1 FROM aliases WHERE alias = {table}.patient)"
        )


def carry(database: Database) -> None:
    """Fill the temporary table `carried`: what each merged patient has spent beyond their present id."""
    database.execute("CREATE TEMP TABLE IF NOT EXISTS carried (patient INTEGER PRIMARY KEY, cost REAL)")
    database.execute("DELETE FROM carried")
    spends = _spends(database, _merged(database))
    database.connection.executemany(
        "INSERT INTO carried VALUES (?, ?)", ((each, whole - own) for each, (whole, own) in spends.items())
    )


def overspent(database: Database, patients: Iterable[int] | None = None) -> list[float]:
    """The ε of each merged patient who has spent more than the largest budget that was ever in force."""
    spends = _spends(database, _merged(database) if patients is None else patients)
    if not spends:
        return []
    [(rho, delta)] = database.rows("SELECT max(rho), delta FROM ledger")
    return [epsilon_of(whole, delta) for whole, _ in spends.values() if rho and whole > rho * (1 + 1e-9)]


def _merged(database: Database) -> list[int]:
    return database.column(f"SELECT DISTINCT {ROOT.format('merges.patient')} FROM merges")


def _spends(
    database: Database, roots: Iterable[int], one: int | None = None
) -> dict[int, tuple[float, float]]:
    """The ρ of each patient who has spent any, and the part of it that is written under their present id.

    With `one`, they are all taken for that patient.
    """
    sensitivities: defaultdict[int, defaultdict[object, float]] = defaultdict(lambda: defaultdict(float))
    own: defaultdict[int, float] = defaultdict(float)
    for whose, name, *answer, cost in database.rows(_SPENDS, (str(list(roots)),)):
        patient = whose if one is None else one
        sensitivities[patient][tuple(answer)] += math.sqrt(cost)
        own[patient] += cost * (name == patient)
    return {each: (sum(s * s for s in sums.values()), own[each]) for each, sums in sensitivities.items()}


def _join(database: Database, old: int, new: int) -> None:
    database.execute("UPDATE aliases SET patient = ?2 WHERE patient = ?1", (old, new))
    database.execute("INSERT INTO aliases VALUES (?, ?)", (old, new))
    if database.value("SELECT 1 FROM forgotten WHERE patient IN (?, ?)", (old, new)):
        everyone = str(list(with_aliases(database, [new])))
        database.execute("INSERT OR IGNORE INTO forgotten SELECT value FROM json_each(?)", (everyone,))


def _repoint(database: Database) -> None:
    for table in ("records", "seen", "labels", "cases", "visits"):
        rename(database, table)
    if database.value("SELECT 1 FROM forgotten LIMIT 1"):
        database.count(forgotten=database.execute("DELETE FROM records WHERE patient IN forgotten").rowcount)


def _report(database: Database, patient: int) -> None:
    database.count(patients_merged=1)
    for epsilon in overspent(database, [patient]):
        database.count(merges_overspent=1)
        audit.record(database, "merged patient is over the budget", epsilon=round(epsilon, 2))
