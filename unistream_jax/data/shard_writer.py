"""Writes data sets in parts, each of which leaves a receipt, and then joins the parts."""

import bisect
import contextlib
import hashlib
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.data.index import ENTRY, NO_CHECKSUM, checksum_field, entry_type, index_entry
from unistream_jax.data.labels import Label
from unistream_jax.data.shards import FORMAT, DataSetHeader, Split, SplitSummary, shard_name
from unistream_jax.errors import UserError, first_line
from unistream_jax.folders import hand_over, new_folder
from unistream_jax.locations import is_remote, link_file, locate

SKIPPED, TALLY = "skipped.txt", "tally.json"


@dataclass
class Receipt:
    """What a finished part holds, which is all that joining the parts needs."""

    digest: str = ""
    files: list[str] = field(default_factory=list)
    entries: dict[str, list[tuple[int, ...]]] = field(default_factory=lambda: defaultdict(list))
    # By split and column, one for each of the split's entries.
    checksums: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    inputs: dict[str, list[int]] = field(default_factory=dict)  # Each file read, and its version.
    skipped: list[str] = field(default_factory=list)
    # Summed over the parts.
    tally: dict[str, float] = field(default_factory=lambda: defaultdict(int))


class PartWriter:
    """Writes one shard of each split and column, through `scratch` if they go to a bucket."""

    def __init__(self, scratch: Path, folder: Path, number: int) -> None:
        self._scratch, self._folder, self._number = scratch, folder, number
        self._writers: dict[str, ArrayRecordWriter] = {}
        self._records, self._digest = Counter[str](), hashlib.sha256()
        self.receipt = Receipt()

    def add(self, split: str, label: Label, record: int | None = None, **columns: bytes) -> None:
        """Adds an utterance. `record` is its position in shards that `link` takes over."""
        while record is not None and self._records[split] < record:
            self._write(split, {"labels": b""})
        self.receipt.entries[split].append(index_entry(self._number, self._records[split], label))
        columns["labels"] = label.to_bytes()
        self._write(split, columns)
        checksums = self.receipt.checksums.setdefault(split, {})
        for column, content in columns.items():
            checksums.setdefault(column, []).append(zlib.crc32(content))

    def _write(self, split: str, columns: dict[str, bytes]) -> None:
        for column, record in columns.items():
            name = shard_name(split, column, self._number)
            with self._writing(name):
                if name not in self._writers:
                    (self._scratch / name).unlink(missing_ok=True)  # It may be another's link.
                    options = "group_size:1,uncompressed"
                    self._writers[name] = ArrayRecordWriter(str(self._scratch / name), options)
                self._writers[name].write(record)
            self._digest.update(split.encode())
            self._digest.update(record)
        self._records[split] += 1

    def link(self, source: Split, column: str, shard: int, fingerprint: str) -> None:
        """Takes over a shard, after the last `add`. On one file system, that costs no space."""
        name = shard_name(source.name, column, self._number)
        existing, linked = (
            source.folder / shard_name(source.name, column, shard),
            self._folder / name,
        )
        link_file(existing, linked)
        self.receipt.files.append(name)
        self._digest.update(fingerprint.encode())
        if column in source.summary.columns:
            shards = source.index["shard"]
            entries = source.index[bisect.bisect_left(shards, shard) : bisect.bisect(shards, shard)]
            kept = np.isin(entries["record"], [row[1] for row in self.receipt.entries[source.name]])
            self.receipt.checksums[source.name][column] = source.checksums(column, entries[kept])

    def close(self) -> Receipt:
        while self._writers:
            name, writer = self._writers.popitem()
            with self._writing(name):
                writer.close()
            hand_over(self._scratch / name, self._folder)
            self.receipt.files.append(name)
        self.receipt.digest = self._digest.hexdigest()
        return self.receipt

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise UserError(f"{self._folder / name}: not written ({first_line(error)})") from None


def join_parts(
    scratch: Path, receipts: Iterable[Receipt], drawn_validation: bool | None = None
) -> DataSetHeader:
    """Writes the indices, the list of skipped items and the header, holding a receipt at a time."""
    splits, tally, digest = defaultdict[str, SplitSummary](SplitSummary), Counter[str](), b""
    with contextlib.ExitStack() as stack:
        files, hashes = {}, defaultdict[str, Any](hashlib.sha256)

        def append(name: str, content: bytes) -> None:
            if name not in files:
                files[name] = stack.enter_context((scratch / name).open("wb"))
            files[name].write(content)

        for receipt in receipts:
            digest = hashlib.sha256(digest + receipt.digest.encode()).digest()
            tally.update(receipt.tally)
            for name in receipt.entries:
                if name not in splits:
                    splits[name].columns = tuple(sorted(receipt.checksums.get(name, ())))
                entries = _entries(receipt, name, splits[name].columns)
                append(f"{name}.index", entries.tobytes())
                hashes[name].update(entries.tobytes())
                splits[name].index_sha256 = hashes[name].hexdigest()
                splits[name].utterances += len(entries)
                splits[name].seconds += int(entries["samples"].sum()) / SAMPLE_RATE
                splits[name].shards += 1
            for line in receipt.skipped:
                append(SKIPPED, f"{line}\n".encode(errors="backslashreplace"))
    if tally:
        (scratch / TALLY).write_text(json.dumps(dict(sorted(tally.items())), indent=2) + "\n")
    header = DataSetHeader(digest.hex(), dict(splits), drawn_validation=drawn_validation)
    FORMAT.write_header(scratch, asdict(header))
    return header


def _entries(receipt: Receipt, split: str, columns: tuple[str, ...]) -> np.ndarray:
    rows = receipt.entries[split]
    entries = np.zeros(len(rows), entry_type(columns))
    entries[[*ENTRY.names]] = np.array(list(map(tuple, rows)), ENTRY)  # type: ignore[misc]
    for column in columns:
        entries[checksum_field(column)] = receipt.checksums.get(split, {}).get(column, NO_CHECKSUM)
    return entries


@contextlib.contextmanager
def write_data_set(folder: Path) -> Iterator[PartWriter]:
    """Writes a small data set in one part. It appears at `folder` only once it is complete."""
    with new_folder(folder := locate(folder)) as scratch:
        writer = PartWriter(scratch, folder if is_remote(folder) else scratch, 0)
        try:
            yield writer
        finally:
            receipt = writer.close()
        join_parts(scratch, [receipt])
