"""Reads data sets: an index for each split, and ArrayRecord shards for each of its columns."""

import functools
import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unistream_jax import schema
from unistream_jax.audio.files import decode_flac
from unistream_jax.audio.timebase import Samples
from unistream_jax.data.index import (
    NO_CHECKSUM,
    Indices,
    SpeakerIndex,
    checksum_field,
    entry_type,
    is_consistent,
)
from unistream_jax.data.labels import Label
from unistream_jax.data.shard_reader import REMOTE_READERS, open_shard
from unistream_jax.errors import UserError, first_line
from unistream_jax.folders import FolderFormat
from unistream_jax.locations import is_remote, local_file, locate
from unistream_jax.threads import threaded

_OPEN_SHARDS, _CACHED_LABELS = 64, 1 << 14


# Version 2 had no checksums, which is what the defaults of `SplitSummary` say.
FORMAT = FolderFormat("unistream data set", "dataset.json", [lambda header: header], oldest=2)
SHARD_NAME = r".+\.[a-z_]+\.(\d{5,})\.array_record"


@dataclass
class SplitSummary:
    utterances: int = 0
    seconds: float = 0.0
    shards: int = 0
    columns: tuple[str, ...] = ()  # The columns whose records have checksums in the index.
    index_sha256: str = ""


@dataclass(frozen=True)
class DataSetHeader:
    fingerprint: str
    splits: dict[str, SplitSummary]
    indexed: bool = True  # Stored headers have it, and it is always true.
    # Whether `prepare` chose the validation split itself. Version 2 did not say.
    drawn_validation: bool | None = None


def shard_name(split: str, column: str, shard: int) -> str:
    return f"{split}.{column}.{shard:05}.array_record"


class Split:
    """Random access to one split. It reads only the records that it is asked for.

    It is pickled without its readers and its index, which a worker process opens on first use.
    """

    def __init__(self, folder: Path, name: str, summary: SplitSummary) -> None:
        self.folder, self.name, self.summary = folder, name, summary
        self._shard = functools.lru_cache(_OPEN_SHARDS)(
            lambda column, shard: open_shard(folder / shard_name(name, column, shard))
        )
        self._speakers = functools.cache(self._group_speakers)  # Shared with its views.
        self._held: dict[tuple[str, int], bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        kept = {name: x for name, x in vars(self).items() if name in ("_held", "_index_file")}
        return Split, (self.folder, self.name, self.summary), kept

    def __len__(self) -> int:
        return self.summary.utterances

    @functools.cached_property
    def index(self) -> np.ndarray:
        """An `index.ENTRY` for each utterance, in the order of their shards."""
        return np.asarray(np.memmap(self._index_file, entry_type(self.summary.columns), "r"))

    @functools.cached_property
    def _index_file(self) -> Path:
        """The index on this machine, so that worker processes share one download and one check."""
        if not (path := self.folder / f"{self.name}.index").is_file():
            raise UserError(f"{path}: this index is missing")
        if not self._is_whole(local := local_file(path)):
            raise UserError(
                f"{self.folder / self.name}: its index is damaged; copy or make it again"
            )
        return local

    def _is_whole(self, index: Path) -> bool:
        entry = entry_type(self.summary.columns)
        if not 0 < index.stat().st_size == len(self) * entry.itemsize:
            return False
        if not self.summary.index_sha256:
            return is_consistent(np.memmap(index, entry, "r"), self.summary.seconds)
        with index.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.summary.index_sha256

    @functools.cached_property
    def labels(self) -> Sequence[Label]:
        """Each utterance's label, which is read when it is asked for."""
        return _Labels(self)

    @property
    def speakers(self) -> SpeakerIndex:
        """The utterances that are not known to be silent, grouped by speaker."""
        return self._speakers()

    def _group_speakers(self) -> SpeakerIndex:
        silent = self.index["words"] == 0
        return SpeakerIndex(self.index, np.flatnonzero(~silent) if silent.any() else None)

    def read(self, column: str, index: int) -> bytes:
        """Returns an utterance's record in one column, such as "audio"."""
        return self._held.get((column, index)) or self.read_many(column, [index])[0]

    def read_many(self, column: str, indices: Sequence[int] | Indices) -> list[bytes]:
        """Returns several records. From a bucket, neighbours take one request together."""
        entries = self.index[np.asarray(indices, np.int64)]
        places = list(zip(entries["shard"].tolist(), entries["record"].tolist(), strict=True))
        wanted = defaultdict[int, list[int]](list)
        for shard, record in sorted(set(places)):
            wanted[shard].append(record)

        def read(shard: int) -> dict[int, bytes]:
            try:
                records = self._shard(column, shard).read(wanted[shard])
            except (RuntimeError, IndexError) as error:
                raise self._damaged(column, first_line(error)) from None
            return dict(zip(wanted[shard], records, strict=True))

        waits = is_remote(self.folder) and len(wanted) > 1
        each = threaded(read, wanted, REMOTE_READERS) if waits else map(read, wanted)
        found = dict(zip(wanted, each, strict=True))
        records = [found[shard][record] for shard, record in places]
        for record, checksum in zip(records, self.checksums(column, entries), strict=True):
            if checksum not in (NO_CHECKSUM, zlib.crc32(record)):
                raise self._damaged(column, "a record does not match its checksum")
        return records

    def checksums(self, column: str, entries: np.ndarray) -> list[int]:
        """Returns the checksums of these index entries' records in one column."""
        if column not in self.summary.columns:
            return [NO_CHECKSUM] * len(entries)
        return entries[checksum_field(column)].tolist()

    def read_labels(self, indices: Sequence[int] | Indices) -> list[Label]:
        """Returns the labels of several utterances."""
        records = self.read_many("labels", indices)
        # Without checksums, this is what tells another data set's shard.
        labels = [Label.from_bytes(record) for record in records if record]
        samples = self.index["samples"][np.asarray(indices, np.int64)]
        if [label.samples for label in labels] != samples.tolist():
            raise self._damaged("labels", "it does not match the index")
        return labels

    def sample_labels(self, limit: int = 200_000) -> Iterator[Label]:
        """Yields all labels, or runs of them from all over a split of more than `limit`."""
        starts = range(0, len(self), 256)
        for start in starts[:: -(-len(self) // limit)]:
            yield from self.labels[start : start + 256]

    def audio(self, index: int) -> Samples:
        """Returns an utterance's samples at 24 kHz."""
        samples = decode_flac(self.read("audio", index))
        if "audio" not in self.summary.columns and len(samples) != self.index["samples"][index]:
            raise self._damaged("audio", "it does not match the index")
        return samples

    def holding(self, columns: Sequence[str], indices: Indices) -> "Split":
        """Returns a view of this split that has those records in memory."""
        held = {
            (column, index): record
            for column in columns
            for index, record in zip(indices.tolist(), self.read_many(column, indices), strict=True)
        }
        view = Split.__new__(Split)  # `copy.copy` would drop the open readers, as pickling does.
        vars(view).update(vars(self), _held=held)
        return view

    def _damaged(self, column: str, cause: str) -> UserError:
        return UserError(f"{self.folder / self.name}.{column}: a shard is damaged ({cause})")


class _Labels(Sequence[Label]):
    def __init__(self, split: Split) -> None:
        self._split = split
        self._label = functools.lru_cache(_CACHED_LABELS)(lambda i: split.read_labels([i])[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Labels, (self._split,)

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._split.read_labels(range(len(self))[index])
        return self._label(range(len(self))[index])

    def __iter__(self) -> Iterator[Label]:
        for start in range(0, len(self), 1024):
            yield from self[start : start + 1024]


class DataSet:
    """A folder made by `unistream prepare` or `label`. Opening it reads only its header.

    `data["train"]` is a `Split`, with `labels[i]` and `audio(i)` for each utterance.

    Args:
        folder: A local path or a `gs://` one.

    Attributes:
        splits: Each `Split` by name.
        fingerprint: A hash that changes with any record.
        drawn_validation: Whether `prepare` drew the validation split itself, if that is known.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = locate(folder)
        header = schema.parse(DataSetHeader, FORMAT.read_header(self.folder), str(self.folder))
        self.fingerprint, self.drawn_validation = header.fingerprint, header.drawn_validation
        self.splits = {
            name: Split(self.folder, name, summary) for name, summary in header.splits.items()
        }

    def __getitem__(self, split: str) -> Split:
        if split not in self.splits:
            raise UserError(f"{self.folder}: no split '{split}'; it has {', '.join(self.splits)}")
        return self.splits[split]

    @property
    def training_splits(self) -> dict[str, Split]:
        """The split `train`, and `validation` if there is one."""
        held_out = {"validation": self["validation"]} if "validation" in self.splits else {}
        return {"train": self["train"], **held_out}
