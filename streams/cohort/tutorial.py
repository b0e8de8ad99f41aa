"""The built-in cohort as the files that hospitals would export, for trying real nodes by hand."""

from pathlib import Path

from wardmesh.streams.cohort import synthetic_cohort
from wardmesh.streams.destination import new_files
from wardmesh.streams.export import write_csv

VISITS = 30_000
HOSPITALS = ("north", "south", "east")
LATEST = 2_000


def write_tutorial(out: Path) -> list[Path]:
    """A schema, each hospital's visits, and the latest visits of all, which none of them has."""
    schema, visits = synthetic_cohort(VISITS, len(HOSPITALS), seed=0)
    # These outcomes are already known, and with the usual delay no release would hold them for days.
    schema = schema.model_copy(update={"label_delay": 0.0, "label_time": None})
    columns = [schema.id, schema.patient, schema.time, *schema.columns, schema.label]
    earlier = visits[:-LATEST].groupby("hospital", observed=True)
    tables = {name: table for name, (_, table) in zip(HOSPITALS, earlier, strict=True)}
    files = {f"{name}.csv": table for name, table in (tables | {"latest": visits[-LATEST:]}).items()}
    with new_files(out, ["schema.toml", *files]) as staging:
        (staging / "schema.toml").write_text(schema.to_toml(), encoding="utf-8")
        for name, table in files.items():
            with (staging / name).open("wb") as file:
                write_csv(table[columns], file)
    return [out / name for name in ("schema.toml", *files)]
