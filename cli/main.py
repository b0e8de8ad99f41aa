"""The `wardmesh` command."""

import gc
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

import typer

import wardmesh.cli

app = typer.Typer(
    help="Hospitals learn risk models together, with no coordinator and no patient record leaving.",
    epilog="Start with `wardmesh launch`, which runs five hospitals on synthetic visits.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback with its local variables could print records.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    # The networks are small: more threads cost CPU time and gain nothing.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # Importing torch makes a million objects, which the collector would otherwise scan again and again.
    gc.set_threshold(50_000, 20, 20)
    for module in pkgutil.iter_modules(wardmesh.cli.__path__):
        if "main" not in module.name:
            commands = getattr(importlib.import_module(f"wardmesh.cli.{module.name}"), "app", None)
            if commands:
                app.add_typer(commands)
    invoke(sys.argv[1:])


def invoke(arguments: Sequence[str]) -> None:
    try:
        app(arguments, prog_name="wardmesh")
    except Exception as error:
        from wardmesh.protocol.errors import SetupError
        from wardmesh.streams.errors import InputError

        if not isinstance(error, InputError | SetupError | OSError):
            raise
        print(f"wardmesh: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # or the interpreter scans them all once more on its way out
