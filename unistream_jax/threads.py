"""Spreads work over the cores. Decoders, NumPy and XLA release the interpreter's lock."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from unistream_jax.errors import UserError

MAX_JOBS = 1024


def job_count(jobs: int | None) -> int:
    """Returns `jobs`, or by default the number of cores that this process may use."""
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise UserError(f"jobs must lie in 1..{MAX_JOBS}, not {jobs}")
    return jobs or len(os.sched_getaffinity(0))


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables inside the block, for a process or library that starts there."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def threaded[T, R](
    work: Callable[[T], R], items: Iterable[T], jobs: int | None = None
) -> Iterator[R]:
    """Maps in threads, in order, and never more than a few items ahead of its reader."""
    jobs, pending = job_count(jobs), deque[Future[R]]()
    pool = ThreadPoolExecutor(jobs)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * jobs:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
