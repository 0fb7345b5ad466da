"""Counts the requests that a block of Uni-Stream rows takes from the tests' stand-in for a bucket.

    python -m experiments.checks.bucket_requests

Utterances last 8 s, and shards hold 8,192 of them. No shard is open when the block is read.
"""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.bucket import Bucket
from unistream_jax.corpus.parts import PART_VIEWS
from unistream_jax.data import packed_source
from unistream_jax.data.labels import Label
from unistream_jax.data.packed_source import PackedRows, PackedSource
from unistream_jax.data.shard_writer import PartWriter, join_parts
from unistream_jax.data.shards import DataSet, shard_name
from unistream_jax.data.utterance import Word
from unistream_jax.unistream.feed import encode_latents


class FirstBlock(PackedSource[int]):
    columns = ("latents",)

    def _plan(self, labels: dict[int, Label], number: int) -> PackedRows[int]:
        return [[*labels]], Counter()


def write(folder: Path, shards: int) -> None:
    """All shards are links to one file, so that the data set takes little space."""
    folder.mkdir(parents=True)
    writer, latents = PartWriter(folder, folder, 0), encode_latents(np.zeros((60, 192)))
    words = tuple(Word("word", 0.4 * n, 0.4 * n + 0.3) for n in range(20))
    for n in range(PART_VIEWS):
        writer.add("train", Label(str(n), "x", 8 * 24000, words), latents=latents)
    first = writer.close()
    for shard in range(1, shards):
        for column in ("labels", "latents"):
            link = folder / shard_name("train", column, shard)
            link.hardlink_to(folder / shard_name("train", column, 0))
    rows = first.entries["train"]
    each = ({"train": [(shard, *row[1:]) for row in rows]} for shard in range(shards))
    join_parts(folder, (replace(first, entries=entries) for entries in each))


def main() -> None:
    print("utterances  requests  of which reads  MB of records")
    for shards in (8, 32, 256, 1024):
        with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
            bucket = Bucket(root).install(patch)
            patch.setattr(packed_source, "COUNTED_BLOCKS", 1)
            patch.setattr(packed_source, "SAMPLED_BLOCKS", 1)
            write(bucket.file(f"bucket/{shards}"), shards)
            split = DataSet(f"gs://bucket/{shards}")["train"]
            utterances = len(split.index)
            bucket.requests.clear()
            FirstBlock(split, 0)
            counts = f"{bucket.requests.total():9,} {bucket.requests['read shard']:15,}"
            print(f"{utterances:10,} {counts} {bucket.shard_bytes / 1e6:14.0f}")


if __name__ == "__main__":
    main()
