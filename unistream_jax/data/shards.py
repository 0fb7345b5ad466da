"""Data sets: ArrayRecord shards with a file per split, column and shard."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from array_record.python.array_record_data_source import ArrayRecordDataSource
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from unistream_jax import schema
from unistream_jax.audio.files import decode_flac
from unistream_jax.audio.timebase import Samples
from unistream_jax.data.labels import Label
from unistream_jax.errors import UserError, first_line
from unistream_jax.folders import FolderFormat, hand_over, new_folder
from unistream_jax.locations import locate, native_name

FORMAT = FolderFormat("unistream data set", "dataset.json")
_SHARD_BYTES = 256 << 20
_SPLIT_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")


@dataclass
class SplitSummary:
    utterances: int = 0
    seconds: float = 0.0
    shards: int = 0


@dataclass(frozen=True)
class _Header:
    fingerprint: str
    splits: dict[str, SplitSummary]


def _shard_path(folder: Path, split: str, column: str, shard: int) -> Path:
    return folder / f"{split}.{column}.{shard:05}.array_record"


class Split:
    """Random access to one split. Record `i` of every column belongs to `labels[i]`."""

    def __init__(self, folder: Path, name: str, summary: SplitSummary) -> None:
        self.folder, self.name, self.summary = folder, name, summary
        self._columns: dict[str, ArrayRecordDataSource] = {}

    def __len__(self) -> int:
        return self.summary.utterances

    def _paths(self, column: str) -> list[str]:
        paths = [_shard_path(self.folder, self.name, column, i) for i in range(self.summary.shards)]
        for path in paths:
            if not path.is_file():
                raise UserError(f"{path}: this shard is missing")
        return list(map(native_name, paths))

    @contextlib.contextmanager
    def _reading(self, column: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, IndexError) as error:
            name = f"{self.folder / self.name}.{column}"
            raise UserError(f"{name}: a shard is damaged ({first_line(error)})") from None

    @functools.cached_property
    def labels(self) -> list[Label]:
        labels: list[Label] = []
        with self._reading("labels"):
            for path in self._paths("labels"):
                with contextlib.closing(ArrayRecordReader(path)) as reader:
                    labels += map(Label.from_bytes, reader.read_all())
            if len(labels) != len(self):
                raise RuntimeError(f"{len(labels)} of {len(self)} records remain")
        return labels

    def read(self, column: str, index: int) -> bytes:
        with self._reading(column):
            if column not in self._columns:
                self._columns[column] = ArrayRecordDataSource(self._paths(column))
            return self._columns[column][index]

    def audio(self, index: int) -> Samples:
        return decode_flac(self.read("audio", index))


class DataSet:
    """Opening one reads its header only. `fingerprint` changes with any record."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = locate(folder)
        header = schema.parse(_Header, FORMAT.read_header(self.folder), str(self.folder))
        self.fingerprint = header.fingerprint
        self.splits = {name: Split(self.folder, name, s) for name, s in header.splits.items()}

    def __getitem__(self, split: str) -> Split:
        if split not in self.splits:
            raise UserError(f"{self.folder}: no split '{split}'; it has {', '.join(self.splits)}")
        return self.splits[split]


class DataSetWriter:
    def __init__(self, folder: Path, destination: Path) -> None:
        self.folder, self._destination = folder, destination
        self.splits: dict[str, SplitSummary] = {}
        self.digest = hashlib.sha256()
        self._writers: dict[str, dict[str, ArrayRecordWriter]] = {}
        self._shard_bytes: dict[str, int] = {}

    def add(self, split: str, label: Label, **columns: bytes) -> None:
        if not _SPLIT_NAME.fullmatch(split):
            raise UserError(f"{label.id}: a split's name holds only a-z, 0-9, '-', '_' and '.'")
        columns["labels"] = label.to_bytes()
        summary = self.splits.setdefault(split, SplitSummary())
        if split not in self._writers:
            self._writers[split] = {c: self._open(split, c, summary.shards) for c in columns}
            self._shard_bytes[split] = 0
            summary.shards += 1
        for column, record in columns.items():
            self._writers[split][column].write(record)
            self._shard_bytes[split] += len(record)
            self.digest.update(split.encode() + record)
        summary.utterances += 1
        summary.seconds += label.seconds
        if self._shard_bytes[split] >= _SHARD_BYTES:
            self.close_shard(split)

    def _open(self, split: str, column: str, shard: int) -> ArrayRecordWriter:
        # Labels are read all at once; other columns at random, and they compress no further.
        options = "group_size:1024" if column == "labels" else "group_size:1,uncompressed"
        return ArrayRecordWriter(str(_shard_path(self.folder, split, column, shard)), options)

    def close_shard(self, split: str) -> None:
        for column, writer in self._writers.pop(split, {}).items():
            writer.close()
            shard = _shard_path(self.folder, split, column, self.splits[split].shards - 1)
            hand_over(shard, self._destination)


@contextlib.contextmanager
def write_data_set(folder: Path) -> Iterator[DataSetWriter]:
    """The data set appears at `folder` only once it is complete."""
    with new_folder(folder) as scratch:
        writer = DataSetWriter(scratch, folder)
        try:
            yield writer
        finally:
            for split in writer.splits:
                writer.close_shard(split)
        FORMAT.write_header(scratch, asdict(_Header(writer.digest.hexdigest(), writer.splits)))
