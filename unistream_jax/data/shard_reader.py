"""Reads the records of one ArrayRecord shard, from a disk or in few requests from a bucket.

ArrayRecord's errors have no status code, so they cannot tell an outage from damage. After one, the
file is fetched by means whose errors can. Only a fault that remains is damage, and is raised as
`RuntimeError` or `IndexError`.
"""

import contextlib
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path

from array_record.python.array_record_module import ArrayRecordReader

from unistream_jax.errors import UserError
from unistream_jax.faults import retried
from unistream_jax.locations import downloaded, is_remote, native_name
from unistream_jax.threads import threaded

REMOTE_READERS = 16
# Passing over this many bytes costs far less time than a further request.
_GAP_BYTES = 256 << 10
_NATIVE_ATTEMPTS = 3


def _open_local(path: Path) -> ArrayRecordReader:
    return ArrayRecordReader(native_name(path), "readahead_buffer_size:0,max_parallelism:0")


class LocalShard:
    """A shard on a disk, which may be a network file system and so have outages too."""

    def __init__(self, path: Path) -> None:
        self._path, self._reader = path, _open_local(_require(path))

    def read(self, records: Sequence[int]) -> list[bytes]:
        """Returns the records with these ascending numbers."""
        with contextlib.suppress(RuntimeError, IndexError):
            return self._reader.read(records)
        retried(self._read_through, self._path)
        self._reader = _open_local(self._path)
        return self._reader.read(records)

    def _read_through(self) -> None:
        with self._path.open("rb") as file:
            while file.read(1 << 24):
                pass


class RemoteShard:
    """A shard in a bucket. It is downloaded only if ArrayRecord's own client keeps failing."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._record_bytes = 0.0
        self._reader: ArrayRecordReader | None = None
        self._copy: ArrayRecordReader | None = None

    def read(self, records: Sequence[int]) -> list[bytes]:
        if self._copy:
            return self._copy.read(records)
        runs = self._runs(records)
        jobs = min(len(runs), REMOTE_READERS)
        found = threaded(self._read_run, runs, jobs) if jobs > 1 else map(self._read_run, runs)
        return list(itertools.chain.from_iterable(found))

    def _is_near(self, skipped: int) -> bool:
        """Returns whether to read through a gap, going by the mean size of this shard's records."""
        if not self._record_bytes and (count := self._open().num_records()):
            self._record_bytes = self._path.stat().st_size / count
        return 0 < skipped * self._record_bytes <= _GAP_BYTES

    def _runs(self, records: Sequence[int]) -> list[list[int]]:
        runs = [[records[0]]]
        for before, record in itertools.pairwise(records):
            if record - before > 1 and not self._is_near(record - before - 1):
                runs.append([])
            runs[-1].append(record)
        return runs

    def _read_run(self, run: list[int]) -> list[bytes]:
        for _ in range(_NATIVE_ATTEMPTS):
            with contextlib.suppress(RuntimeError, IndexError):
                found = self._open().read(run[0], run[-1] + 1)
                return [found[record - run[0]] for record in run]
        return self._download().read(run)

    def _open(self) -> ArrayRecordReader:
        """A reader that could not be opened has no records."""
        with self._lock:
            if self._reader is None or not self._reader.ok():
                # A range of records takes one request for each 16 MB, and nothing past it is read.
                options = "readahead_buffer_size:16M,max_parallelism:0"
                self._reader = ArrayRecordReader(native_name(self._path), options)
            return self._reader

    def _download(self) -> ArrayRecordReader:
        with self._lock:
            if self._copy is None:
                _require(self._path)
                with downloaded(self._path) as copy:  # An open file outlasts its name.
                    self._copy = _open_local(copy)
            return self._copy


def open_shard(path: Path) -> LocalShard | RemoteShard:
    return RemoteShard(path) if is_remote(path) else LocalShard(path)


def _require(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"{path}: this shard is missing")
    return path
