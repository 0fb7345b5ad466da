"""A stage's batches, read ahead of the devices."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import grain
import jax
from jaxtyping import PyTree
from threadpoolctl import threadpool_limits

from unistream_jax.audio.timebase import Samples
from unistream_jax.locations import is_remote
from unistream_jax.threads import job_count, threaded
from unistream_jax.train.workers import HELD_CHUNKS, built_by_workers

_REMOTE_READERS, _PLACING_THREADS = 16, 4
_STARTING_SECONDS = 30  # With less work than this in all, starting workers gains little.
_PROCESS_BYTES = 3 << 29  # A worker's libraries, and its cache of clips or blocks.


def readers_for(folders: Iterable[Path]) -> int:
    """Returns the reader threads for these folders. Several help only while they wait."""
    return _REMOTE_READERS if any(map(is_remote, folders)) else 1


def _unchanged(batch: PyTree) -> PyTree:
    return batch


@dataclass(frozen=True)
class Feed:
    """This host's share of a stage's batches.

    Attributes:
        training: The batches. Batch `n` must depend on `n` alone, so that a run can resume.
        validation: The batches that are scored at each validation.
        previews: A function from parameters to named audio clips for TensorBoard.
        readers: The number of threads, in this process or in each worker.
        workers: The number of worker processes. With none, this process builds the batches.
        shortest_step_seconds: The step time that the workers must be able to keep up with.
        chunk_steps: How many consecutive batches a worker builds, as they share their reads.
        shrink: Turns a batch into a smaller form in which it leaves its worker.
        restore: The inverse of `shrink`.
        report: A JSON description of how the data was packed.
    """

    training: grain.MapDataset
    validation: Sequence[PyTree] = ()
    previews: Callable[[PyTree], Mapping[str, Samples]] | None = None
    readers: int = 1
    workers: int = 0
    shortest_step_seconds: float = 0.002
    chunk_steps: int = 1
    shrink: Callable[[PyTree], PyTree] = _unchanged
    restore: Callable[[PyTree], PyTree] = _unchanged
    report: Mapping[str, object] | None = None

    def workers_needed(self, batch_seconds: float, steps: int, cores: int | None = None) -> int:
        """Returns the workers for batches that take this much CPU time, as far as cores allow."""
        if batch_seconds * steps < _STARTING_SECONDS:
            return 0
        cores = cores or job_count(None)
        spare = cores - 1 - cores // 32  # The trainer and the drivers need some too.
        busy = 0.5 if self.readers > 1 else 1  # They also wait for the network.
        return min(math.ceil(batch_seconds / busy / self.shortest_step_seconds), spare)

    def workers_that_fit(self, wanted: int) -> int:
        """Limits the workers to what half of this host's memory holds."""
        if not wanted:
            return 0
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(wanted, memory // 2 // (_PROCESS_BYTES + self._worker_bytes(0)))

    @contextlib.contextmanager
    def batches(
        self, start: int, stop: int, place: Callable[[PyTree], PyTree]
    ) -> Iterator[Iterator[PyTree]]:
        """Yields batches `start` to `stop` in order, each put on the devices by `place`."""
        if not self.workers or start >= stop:
            options = grain.ReadOptions(self.readers, 4 * self.readers)
            batches = iter(self.training[start:stop].map(place).to_iter_dataset(options))
            # As in a worker: a matrix product's rounding depends on its threads.
            with threadpool_limits(1, "blas"), contextlib.closing(batches):
                yield batches
            return
        small, steps = self.training.map(self.shrink), range(start, stop)
        sizes = self.workers, self.chunk_steps, self.readers, self._worker_bytes(start)
        with built_by_workers(small, steps, *sizes) as built:
            placed = threaded(lambda batch: place(self.restore(batch)), built, _PLACING_THREADS)
            with contextlib.closing(placed):  # type: ignore[type-var]
                yield placed

    def _worker_bytes(self, step: int) -> int:
        """Returns the size of the batches that one worker may have under way."""
        size = sum(array.nbytes for array in jax.tree.leaves(self.shrink(self.training[step])))
        return size * (HELD_CHUNKS * self.chunk_steps + self.readers)
