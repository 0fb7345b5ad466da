"""Progress on standard error: a bar in a terminal, a plain line now and then in a log."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator

Update = Callable[[int, str], None]  # Takes the count so far, and a note to show.
_FIRST_LOG_SECONDS, _LOG_SECONDS = 2, 30
silent = False


@contextlib.contextmanager
def silenced(quiet: bool = True) -> Iterator[None]:
    """Suppresses messages and progress inside the block, as on all hosts of a job but one."""
    global silent
    before, silent = silent, silent or quiet
    try:
        yield
    finally:
        silent = before


def say(message: str) -> None:
    if not silent:
        print(message, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """Returns a time in seconds, minutes or hours, with its unit."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@contextlib.contextmanager
def progress_bar(name: str, total: int | None, unit: str = "") -> Iterator[Update]:
    """Yields a function that shows the count so far in `unit`, a note and the ETA.

    The ETA counts from the first advance, so neither a resumed part nor compilation skews it.
    """
    first: int | None = None
    baseline: tuple[int, float] | None = None

    def update(done: int, note: str) -> None:
        nonlocal first, baseline
        now, eta = time.monotonic(), ""
        first = done if first is None else first
        if baseline is None and done > first:
            baseline = done, now
        if baseline and total and baseline[0] < done < total:
            eta = f"ETA {duration((now - baseline[1]) * (total - done) / (done - baseline[0]))}"
        count = f"{done}{f'/{total}' if total else ''} {unit}".rstrip()
        show(done, ", ".join(filter(None, (count, note, eta))))

    in_terminal = not silent and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    with (_bar if in_terminal else _log)(name, total) as show:
        yield update


@contextlib.contextmanager
def _bar(name: str, total: int | None) -> Iterator[Update]:
    from rich import console, progress  # Late: a log does without it.

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.TextColumn("{task.fields[text]}", markup=False),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(name, total=total, text="")
        yield lambda done, text: bar.update(task, completed=done, text=text)


@contextlib.contextmanager
def _log(name: str, total: int | None) -> Iterator[Update]:
    """Prints at growing intervals, and at the first and the last count of a known total."""
    wait = _FIRST_LOG_SECONDS
    due = time.monotonic() + (0 if total else wait)

    def update(done: int, text: str) -> None:
        nonlocal due, wait
        if time.monotonic() >= due or done == total:
            say(f"{name}: {text}")
            due, wait = time.monotonic() + wait, min(2 * wait, _LOG_SECONDS)

    yield update


def tracked[T](
    items: Iterable[T], name: str, total: int | None = None, unit: str = ""
) -> Iterator[T]:
    """Yields the items, and shows the progress through them."""
    with progress_bar(name, total, unit) as update:
        for done, item in enumerate(items, start=1):
            yield item
            update(done, "")
