"""Batches from a large split take few reads, and stay uniform."""

from collections import Counter

import chex
import jax
import numpy as np
import pytest

from tests.toys import TEXT
from unistream_jax.audio.mel import TOKEN_SAMPLES
from unistream_jax.data import packed_source
from unistream_jax.data.labels import Label
from unistream_jax.data.packing import Share
from unistream_jax.data.shard_writer import write_data_set
from unistream_jax.data.shards import DataSet, Split
from unistream_jax.data.utterance import Word
from unistream_jax.flashtts.batches import (
    GROUP_STEPS,
    TokenSplit,
    TrackLayout,
    TrackSource,
    token_columns,
)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Read as a large split is. Utterance `n` has the value `n` everywhere, and speaker n // 8."""
    sizes = {"WHOLE_UTTERANCES": 200, "BLOCK_UTTERANCES": 100, "_FEWEST_RUNS": 10}
    for name, value in sizes.items():
        monkeypatch.setattr(packed_source, name, value)
    with write_data_set(tmp_path / "data") as writer:
        for n in range(320):
            label = Label(str(n), str(n // 8), 6 * TOKEN_SAMPLES, (Word("do", 0.0, 0.2),))
            columns = token_columns(np.full(6, n), np.full(2, n), np.full((18, 80), n))
            writer.add("train", label, **columns)
    return DataSet(tmp_path / "data")["train"]


@pytest.fixture
def reads(monkeypatch):
    found, read = [], Split.read_many
    monkeypatch.setattr(Split, "read_many", lambda *x: found.append(x[1]) or read(*x))
    return found


def test_crops_of_a_large_split_share_their_reads_and_stay_uniform(large, reads):
    source = TokenSplit(large)
    batches = [source.crops(8, 4, (0, 1, step), Share()) for step in range(20 * GROUP_STEPS)]
    tokens, voices = (
        np.array([getattr(b, x)[:, 0] for b in batches]) for x in ("tokens", "speaker")
    )
    assert np.array_equal(tokens // 8, voices // 8) and np.mean(tokens != voices) > 0.5
    assert len(reads) < len(batches) / 2  # Each row would otherwise take three.
    assert min(Counter(tokens.ravel() // 80).values()) > 0.18 * tokens.size
    halves = [TokenSplit(large).crops(8, 4, (0, 1, 77), Share((host,), 2)) for host in (0, 1)]
    chex.assert_trees_all_equal(batches[77], jax.tree.map(lambda *x: np.concatenate(x), *halves))


def test_a_block_of_tracks_has_its_voices_at_hand(large, reads):
    source = TrackSource(large, TrackLayout(999, 2), TEXT, 40, 0)
    reads.clear()
    rows = [source.row(n, np.random.default_rng(n)) for n in range(len(source.first_rows))]
    batch = jax.tree.map(lambda *x: np.stack(x), *rows)
    own, voices = batch.targets[batch.positions == 1], batch.sparse().speaker[:, 0]
    assert not reads and np.array_equal(own // 8, voices // 8) and np.mean(own != voices) > 0.5
    chex.assert_trees_all_equal(batch.sparse().dense(), batch, strict=True)
