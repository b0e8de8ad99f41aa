"""What several commands take or print alike."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

NodeDir = Annotated[Path, Argument(metavar="DIR", help="The node's folder.")]
ModelNumber = Annotated[
    int | None, Option(min=1, max=10**9, metavar="VERSION", help="A kept model.  [default: the one served]")
]


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("wardmesh").setLevel(logging.INFO)


def print_columns(rows: Iterable[Sequence[object]]) -> None:
    """A peer chooses some of what is printed, so control characters never reach the terminal."""
    cells = [["".join(c if c.isprintable() else "?" for c in str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


@contextmanager
def share_progress(title: str) -> Iterator[Callable[[float], None]]:
    """Gives the function to call with the share of the work that is done."""
    from wardmesh.experiments.progress import progress

    with progress(title, 100) as advance:
        shown = 0

        def show(share: float) -> None:
            nonlocal shown
            while shown < int(100 * share):
                shown += 1
                advance()

        yield show


def spell_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"


def ago(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit} ago"
    return f"{seconds:.0f} s ago"
