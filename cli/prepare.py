"""`wardmesh prepare`: from a publisher's files to a table and its schemas."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()
prepare = typer.Typer(help="Turn MIMIC-IV-ED or NHAMCS into a table with schemas.", no_args_is_help=True)
app.add_typer(prepare, name="prepare")

Out = Annotated[Path, typer.Option(metavar="DIR", help="Where to write. Nothing in it is overwritten.")]


@prepare.command()
def mimic(
    roots: Annotated[
        list[Path],
        typer.Argument(metavar="ROOT...", help="The MIMIC-IV-ED and MIMIC-IV folders, in any order."),
    ],
    out: Out,
    definitions: Annotated[
        str, typer.Option(metavar="NAME", help="corrected, or xie2022 to compare with published results.")
    ] = "corrected",
    coding_delay: Annotated[
        str, typer.Option(metavar="DURATION", help="How long after a discharge its diagnoses can be seen.")
    ] = "0d",
) -> None:
    """Build visits.parquet and a schema for each outcome from PhysioNet's files."""
    from wardmesh.streams.documents import parse_duration
    from wardmesh.streams.mimic import prepare_mimic

    try:
        delay = parse_duration(coding_delay)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--coding-delay") from None
    print(prepare_mimic(roots, out, definitions, delay))


@prepare.command()
def nhamcs(
    files: Annotated[
        list[Path], typer.Argument(metavar="ZIP...", help="CDC's yearly files, such as ed2019_sas.zip.")
    ],
    out: Out,
) -> None:
    """Build ed_visits.parquet and a schema for each outcome from CDC's files."""
    from wardmesh.streams.nhamcs import OUTCOMES, TABLE_FILE, prepare_nhamcs

    table = prepare_nhamcs(files, out)
    for year, visits in table.groupby("year"):
        shares = ", ".join(f"{visits[outcome].mean():.1%} {outcome}" for outcome in OUTCOMES)
        print(f"{len(visits):>11,}  visits in {year}: {shares}")
    print(f"Wrote {TABLE_FILE}, {', '.join(f'{outcome}.toml' for outcome in OUTCOMES)} in {out}.")


@prepare.command()
def cohort(
    out: Out,
    visits: Annotated[int, typer.Option(help="Emergency stays to draw.")] = 50_000,
    hospitals: Annotated[int, typer.Option(help="Hospitals to spread them over.")] = 5,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same files.")] = 0,
) -> None:
    """Write the built-in synthetic cohort as raw MIMIC tables, for `prepare mimic` or `--mimic`."""
    from wardmesh.streams.cohort import write_cohort

    for path, rows in write_cohort(out, visits, hospitals, seed).items():
        print(f"{rows:>11,}  synthetic rows in {path}")


@prepare.command()
def tutorial(out: Out) -> None:
    """Write a schema and three hospitals' CSV files of synthetic visits, to try nodes by hand."""
    from wardmesh.streams.cohort.tutorial import write_tutorial

    print("Wrote synthetic visits:", *write_tutorial(out), sep="\n  ")
