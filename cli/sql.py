"""`sql`: try a node's query."""

from functools import partial
from typing import Annotated

from typer import Option, Typer

from wardmesh.cli.arguments import NodeDir, load_setup, subcommands
from wardmesh.cli.data import report
from wardmesh.streams.errors import InputError

app = Typer()
commands = subcommands(app, "sql", "Work with the query that a node polls.")


@commands.command()
def check(
    folder: NodeDir,
    print_rows: Annotated[bool, Option("--print", help="Write the cleaned rows as CSV.")] = False,
) -> None:
    """Run the query in node.toml, and say what is wrong with it or its rows. Nothing is stored."""
    from wardmesh.node.runtime.sources.sql import chunks_of, fetch_all
    from wardmesh.streams.sources.listing import printable
    from wardmesh.streams.sources.sql import QueryFailed

    setup = load_setup(folder)
    try:
        with fetch_all(setup) as result:
            report(partial(chunks_of, result, setup), "the query", setup.schema, print_rows)
    except QueryFailed as failed:
        if failed.detail:
            raise InputError(
                "\n".join(["the database says:", *map(printable, failed.detail.splitlines())])
            ) from None
        raise
