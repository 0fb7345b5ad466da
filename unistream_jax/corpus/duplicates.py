"""Keeps held-out audio out of training where a corpus also has it under another name."""

from collections.abc import Callable, Iterator
from itertools import compress
from pathlib import Path

import numpy as np
from jaxtyping import Bool, UInt64

from unistream_jax.data.index import ENTRY
from unistream_jax.data.labels import Label
from unistream_jax.data.shard_reader import open_shard
from unistream_jax.data.shard_writer import Receipt
from unistream_jax.data.shards import shard_name
from unistream_jax.progress import say

Keys = UInt64[np.ndarray, " utterances"]


def without_held_out_copies(
    folder: Path, receipts: Callable[[], Iterator[Receipt]]
) -> Iterator[Receipt]:
    """`train` gives way to any other split, and `validation` to the test splits."""
    barred = {name: _held_out(receipts(), name) for name in ("train", "validation")}
    for name, keys in barred.items():
        own = (_among(_keys(each, name), keys).all() for each in receipts() if name in each.entries)
        if len(keys) and next(own, False) and all(own):
            # That is no leak but a choice, as when a model is fitted to a few clips as a check.
            say(f"warning: all the audio of the split '{name}' is also held out from it")
            barred[name] = keys[:0]
    for receipt in receipts():
        for name in [name for name in barred if name in receipt.entries]:
            if (copies := _among(_keys(receipt, name), barred[name])).any():
                _leave_out(folder, receipt, name, copies)
        yield receipt


def _held_out(receipts: Iterator[Receipt], split: str) -> Keys:
    keys = [_keys(r, name) for r in receipts for name in r.entries if name not in ("train", split)]
    return np.sort(np.concatenate([np.zeros(0, np.uint64), *keys]))


def _keys(receipt: Receipt, split: str) -> Keys:
    """The length and the checksum of the stored audio, which no container or tag changes."""
    samples = np.array(list(map(tuple, receipt.entries[split])), ENTRY)["samples"].astype(np.uint64)
    return samples << np.uint64(32) | np.array(receipt.checksums[split]["audio"], np.uint64)


def _among(keys: Keys, ordered: Keys) -> Bool[np.ndarray, " utterances"]:
    return ordered.searchsorted(keys, "left") < ordered.searchsorted(keys, "right")


def _leave_out(
    folder: Path, receipt: Receipt, split: str, copies: Bool[np.ndarray, " utterances"]
) -> None:
    """Their records stay in the shards, where the index does not list them."""
    rows = receipt.entries.pop(split)
    shard = open_shard(folder / shard_name(split, "labels", rows[0][0]))
    for label in map(Label.from_bytes, shard.read([row[1] for row in compress(rows, copies)])):
        receipt.skipped.append(f"{label.id}: left out of {split}, as the same audio is held out")
    if not copies.all():
        receipt.entries[split] = list(compress(rows, ~copies))
        for checksums in receipt.checksums[split].values():
            checksums[:] = compress(checksums, ~copies)
