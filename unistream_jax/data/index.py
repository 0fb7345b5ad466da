"""The index of a split: what sampling and packing need to know of each utterance, in 23 bytes."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from unistream_jax.audio.timebase import SAMPLE_RATE
from unistream_jax.data.labels import Label

UNTIMED = -1
ENTRY = np.dtype(
    [
        ("shard", "<u4"),
        ("record", "<u4"),
        ("samples", "<u4"),
        ("speaker", "<u8"),  # A hash of the name.
        ("words", "<i2"),  # How many have times, or UNTIMED.
        ("transcribed", "?"),
    ]
)
Indices = Int[np.ndarray, " utterances"]
NO_CHECKSUM = 0  # Records of format version 2 have none.


def entry_type(columns: Sequence[str]) -> np.dtype:
    """Returns `ENTRY`, followed by the CRC-32 of the utterance's record in each column."""
    return np.dtype(ENTRY.descr + [(checksum_field(column), "<u4") for column in columns])


def checksum_field(column: str) -> str:
    return f"{column} checksum"


def is_consistent(index: np.ndarray, seconds: float) -> bool:
    """Returns whether an index's records are in order, and add up to this duration."""
    places = index["shard"].astype(np.uint64) << np.uint64(32) | index["record"]
    total = int(index["samples"].sum(dtype=np.uint64)) / SAMPLE_RATE
    return bool((places[1:] > places[:-1]).all()) and math.isclose(total, seconds)


def index_entry(shard: int, record: int, label: Label) -> tuple[int, ...]:
    speaker = hashlib.sha256(label.speaker.encode(errors="surrogatepass")).digest()[:8]
    words = UNTIMED if label.words is None else min(len(label.words), 2**15 - 1)
    return shard, record, label.samples, int.from_bytes(speaker), words, bool(label.text)


def by_speaker(index: np.ndarray, among: Indices) -> dict[int, list[int]]:
    """Maps each of a few utterances to those of them that have its speaker and hold speech."""
    entries, groups, found = index[among], defaultdict[int, list[int]](list), {}
    columns = among.tolist(), entries["speaker"].tolist(), entries["words"].tolist()
    for utterance, speaker, words in zip(*columns, strict=True):
        found[utterance] = groups[speaker]
        if words:
            groups[speaker].append(utterance)
    return found


class SpeakerIndex:
    """Groups utterances by speaker. Speakers are numbered in the order of their first one."""

    def __init__(self, index: np.ndarray, among: Indices | None = None) -> None:
        self._index = index  # Whole, since a worker process would get its own copy of a column.
        keys = np.array(index["speaker"] if among is None else index["speaker"][among])
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1])[: len(keys)])
        self._sorted, self._bounds = keys[starts], np.append(starts, len(keys))
        self._utterances = order if among is None else among[order]
        self._by_arrival = np.argsort(order[starts])

    def __len__(self) -> int:
        return len(self._sorted)

    def __getitem__(self, speaker: int) -> Indices:
        return self._group(self._by_arrival[speaker])

    def of(self, utterance: int) -> Indices:
        """Returns the utterances by this utterance's speaker."""
        key = self._index["speaker"][utterance]
        group = int(self._sorted.searchsorted(key))
        known = group < len(self) and self._sorted[group] == key
        return self._group(group) if known else self._utterances[:0]

    def samples(self) -> Int[np.ndarray, " speakers"]:
        each = self._index["samples"][self._utterances].astype(np.int64)
        return np.add.reduceat(each, self._bounds[:-1])[self._by_arrival]

    def _group(self, group: int) -> Indices:
        return self._utterances[self._bounds[group] : self._bounds[group + 1]]
