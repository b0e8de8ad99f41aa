"""Progress on standard error: a bar in a terminal, and a few plain lines in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

LOG_LINES = 10


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, completed=done)

        def advance() -> None:
            bar.advance(task)
            steps = int(bar.tasks[0].completed)
            if not console.is_terminal and steps * LOG_LINES % total < LOG_LINES:
                console.print(f"{title}: {steps}/{total}")

        yield advance
