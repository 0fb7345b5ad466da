"""Progress on standard error: a bar in a terminal, a plain line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

T = TypeVar("T")
_LOG_SECONDS = 30
silent = False  # Set on all hosts of a job but one.


def say(message: str) -> None:
    if not silent:
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(name: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes the count so far and a note to show."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    last_line = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=silent or not console.is_terminal
    ) as bar:
        task = bar.add_task(name, total=total, note="")

        def update(done: int, note: str) -> None:
            nonlocal last_line
            bar.update(task, completed=done, note=note)
            if not console.is_terminal and time.monotonic() - last_line > _LOG_SECONDS:
                last_line = time.monotonic()
                say(f"{name}: {done}{f'/{total}' if total else ''} {note}".rstrip())

        yield update


def tracked(items: Iterable[T], name: str, total: int | None = None) -> Iterator[T]:
    with progress_bar(name, total) as update:
        for done, item in enumerate(items, start=1):
            yield item
            update(done, "")
