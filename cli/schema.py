"""`wardmesh schema`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()
schema = typer.Typer(help="Work with schemas.", no_args_is_help=True)
app.add_typer(schema, name="schema")


@schema.command()
def draft(
    file: Annotated[Path, typer.Argument(help="A data file in any format that the inbox takes.")],
    label: Annotated[str | None, typer.Option(help="The outcome's column; guessed if not given.")] = None,
) -> None:
    """Write a first schema to standard output, for a person to edit and clear as public."""
    from wardmesh.streams.draft import draft_schema

    sys.stdout.buffer.write(draft_schema(file, label).encode())
