"""Builds batches in worker processes, which map the data's arrays from a file.

The data set and the batches travel as files in one folder in shared memory. So the workers share
one copy of the data set's tables, and removing the folder frees all that was under way.
"""

import contextlib
import functools
import gc
import io
import itertools
import mmap
import multiprocessing
import os
import pickle
import shutil
import signal
import struct
import sys
import tempfile
import threading
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import cloudpickle
import grain
from jaxtyping import PyTree

from unistream_jax.errors import UserError, first_line
from unistream_jax.faults import reportable
from unistream_jax.text.tokenizer import TextTokenizer
from unistream_jax.threads import environment, threaded

_ALIGNMENT = 64
_COPIED_BYTES = 4096  # Smaller arrays stay inside the pickle.
_OFFSET = struct.Struct("<Q")
_CACHE_TYPE = type(functools.cache(len))


def _empty_cache(function: Any, size: int | None) -> Any:
    return functools.lru_cache(size)(function)


class _Pickler(cloudpickle.Pickler):
    """An object's own caches arrive empty."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, TextTokenizer):  # The library's pickle drops some of its settings.
            return TextTokenizer, (obj._bpe, obj.vocabulary)
        if isinstance(obj, _CACHE_TYPE):
            module, name = sys.modules.get(obj.__module__), getattr(obj, "__qualname__", "")
            if getattr(module, name, None) is not obj:
                return _empty_cache, (obj.__wrapped__, obj.cache_parameters()["maxsize"])
        return super().reducer_override(obj)


def dump(value: Any, path: Path) -> None:
    """Writes the arrays, then their offsets and the pickle, and last where those start."""
    spans, pickled = [], io.BytesIO()
    with path.open("wb") as file:

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < _COPIED_BYTES:
                return True
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append((file.tell(), file.tell() + raw.nbytes))
            file.write(raw)
            return False

        _Pickler(pickled, 5, stays_inside).dump(value)
        start = file.tell()
        file.write(pickle.dumps((spans, pickled.getvalue())) + _OFFSET.pack(start))


def load(path: Path) -> Any:
    """Reads a dump. Large arrays are read-only, and stay valid when the file is removed."""
    with path.open("rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    (start,) = _OFFSET.unpack(view[-_OFFSET.size :])
    spans, pickled = pickle.loads(view[start:])
    return pickle.loads(pickled, buffers=[view[first:end] for first, end in spans])


HELD_CHUNKS = 6  # For each worker: being written, in Grain's buffers, and in use.
_SHARED_MEMORY = Path("/dev/shm")
_DATA_SET = "data_set"
_GRAIN_LOST_WORKER = "Worker process was terminated unexpectedly"
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Or glibc would give each large array back, and page faults would double the mel frames' cost.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}


@dataclass(frozen=True)
class _Worker:
    """Builds chunk `number`, and then every `count`th. A chunk is a run of consecutive batches."""

    folder: Path
    number: int
    count: int
    steps: range
    chunk_steps: int
    readers: int

    @property
    def chunks(self) -> range:
        first, last = self.steps[0] // self.chunk_steps, self.steps[-1] // self.chunk_steps
        return range(first + self.number, last + 1, self.count)

    @property
    def _received(self) -> Path:
        return self.folder / f"received-{self.number}"

    def start(self) -> grain.DatasetIterator[Path]:
        chunks = grain.MapDataset.source(self.chunks).map(self._write)
        # Grain's threads would each hold a chunk, so they serve only chunks of one batch.
        threads = self.readers if self.readers > 1 == self.chunk_steps else 0
        paths = iter(
            chunks.to_iter_dataset(grain.ReadOptions(threads, threads)).mp_prefetch(
                grain.MultiprocessingOptions(1, 1), worker_init_fn=self._prepare
            )
        )
        paths.start_prefetch()
        return paths

    def receive(self, path: Path) -> Sequence[PyTree]:
        """The worker removes the file later, which spares the trainer freeing its pages."""
        batches = load(path)
        path.replace(self._received)
        return batches

    def _prepare(self, *_: int) -> None:
        threading.Thread(target=self._end_with_parent, daemon=True).start()
        _data_set(self.folder)
        # Planning a block makes many small objects, and each collection would pass them all.
        gc.freeze()
        gc.set_threshold(100_000)

    def _end_with_parent(self) -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        _remove(self.folder)
        os._exit(1)

    def _write(self, chunk: int) -> Path:
        first, path = chunk * self.chunk_steps, self.folder / str(chunk)
        steps = range(max(first, self.steps.start), min(first + self.chunk_steps, self.steps.stop))
        try:
            waits = self.readers > 1 and len(steps) > 1
            built = threaded(self._batch, steps, self.readers) if waits else map(self._batch, steps)
            batches = list(built)
            self._received.unlink(missing_ok=True)
            dump(batches, path)
        except Exception as error:
            raise _portable(reportable(error)) from None
        return path

    def _batch(self, step: int) -> PyTree:
        self.folder.stat()  # It is gone once the trainer has stopped, which ends the chunk early.
        return _data_set(self.folder)[step]


@functools.cache
def _data_set(folder: Path) -> grain.MapDataset:
    return load(folder / _DATA_SET)


def _portable(error: BaseException) -> BaseException:
    """Grain would wait for ever for an error that does not survive pickling."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error)).with_traceback(error.__traceback__)
    return error


@contextlib.contextmanager
def _as_workers_start() -> Iterator[None]:
    """Sets what a new process inherits from this thread, or from one that it starts.

    A scheduler or a terminal signals every process of a job, and only the trainer may react: it
    needs its batches until it has saved. With `__main__` hidden, a script does not run again.
    """
    resource_tracker.ensure_running()  # Starting it later would unblock the signals.
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    try:
        with environment(_ENVIRONMENT):
            yield
    finally:
        sys.modules["__main__"] = main
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _new_folder(needed_bytes: int) -> Path:
    """A container may have only 64 MB of shared memory. The page cache then takes its place."""
    roomy = os.access(_SHARED_MEMORY, os.W_OK)
    roomy = roomy and shutil.disk_usage(_SHARED_MEMORY).free > needed_bytes
    return Path(tempfile.mkdtemp(prefix="unistream-input-", dir=_SHARED_MEMORY if roomy else None))


def _remove(folder: Path) -> None:
    """Renames it first, so that no worker can add a file while the others are removed."""
    closed = folder.with_name(f"{folder.name}-closed")
    with contextlib.suppress(FileNotFoundError):  # Another worker came first.
        folder.replace(closed)
    shutil.rmtree(closed, ignore_errors=True)


def _next_path(paths: Iterator[Path]) -> Path:
    try:
        return next(paths)
    except RuntimeError as error:
        if not str(error).startswith(_GRAIN_LOST_WORKER):
            raise
        raise UserError(
            "an input worker was killed; if memory ran out, lower this stage's `jobs`"
        ) from None


@contextlib.contextmanager
def built_by_workers(
    batches: grain.MapDataset,
    steps: range,
    count: int,
    chunk_steps: int,
    readers: int,
    worker_bytes: int,
) -> Iterator[Iterator[PyTree]]:
    """Yields `batches[step]` for each step, in order. Each worker has `readers` threads."""
    folder, streams = _new_folder(count * worker_bytes), list[grain.DatasetIterator[Path]]()
    workers = [_Worker(folder, n, count, steps, chunk_steps, readers) for n in range(count)]
    workers = [worker for worker in workers if worker.chunks]
    try:
        try:
            dump(batches, folder / _DATA_SET)
        except (pickle.PicklingError, TypeError) as error:
            raise UserError(
                f"worker processes cannot take this stage's batches ({first_line(error)}); "
                "set its `jobs` to 0"
            ) from None
        with _as_workers_start():
            streams.extend(worker.start() for worker in workers)
            firsts = list(map(_next_path, streams))  # Grain starts them in the background.
        paths = itertools.chain(firsts, map(_next_path, itertools.cycle(streams)))
        chunks = map(_Worker.receive, itertools.cycle(workers), paths)
        yield itertools.islice(itertools.chain.from_iterable(chunks), len(steps))
    finally:
        _remove(folder)
        list(threaded(lambda stream: stream.close(), streams, max(len(streams), 1)))
