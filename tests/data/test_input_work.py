"""The short cuts that keep a batch cheap give what the long way would."""

from dataclasses import replace
from types import SimpleNamespace

import chex
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.audio import files
from unistream_jax.audio.mel import HISTORY, HOP, TOKEN_SAMPLES, fast_mel_magnitudes, mel_magnitudes
from unistream_jax.corpus.synthetic import hum_corpus
from unistream_jax.data import speaker_crops
from unistream_jax.data.augment import Augmentation
from unistream_jax.data.ctc_batches import CtcSampler
from unistream_jax.data.index import ENTRY, SpeakerIndex
from unistream_jax.data.packing import Share
from unistream_jax.data.shards import Split
from unistream_jax.data.speaker_crops import SpeakerPairs, SpeakerSampler
from unistream_jax.recipes.corpus_stages import store_utterances


@given(st.integers(1, 300), st.integers(0, 9))
def test_fast_mel_frames_are_the_usual_ones(mels, seed):
    signal = np.random.default_rng(seed).normal(size=HISTORY + mels * HOP).astype("f")
    np.testing.assert_allclose(fast_mel_magnitudes(signal), mel_magnitudes(signal), 1e-4, 1e-7)


@given(st.integers(1, 200), st.integers(1, 8), st.integers(0, 99))
def test_speakers_are_drawn_as_numpy_would_without_replacement(count, pairs, seed):
    index = np.zeros(count, ENTRY)
    index["speaker"], index["samples"] = range(count), np.arange(1, count + 1) ** 2
    drawn, _ = SpeakerPairs(SimpleNamespace(), SpeakerIndex(index)).draw(2 * pairs, (seed,))
    probs = np.arange(1, count + 1) / np.arange(1, count + 1).sum()
    wanted = np.random.default_rng((seed,)).choice(count, min(pairs, count), False, probs)
    assert drawn[::2].tolist() == np.resize(wanted, pairs).tolist()


def test_only_clips_that_fit_their_row_are_decoded(tmp_path, monkeypatch):
    split = store_utterances([replace(x, speaker="a") for x in hum_corpus(30, 0)], tmp_path / "d")
    split, decode, decoded = split["train"], files.decode_flac, []
    monkeypatch.setattr(speaker_crops, "_CACHED_BYTES", 0)
    monkeypatch.setattr(files, "decode_flac", lambda x: decoded.append(y := decode(x)) or y)
    tokens = int(split.index["samples"].max()) // TOKEN_SAMPLES + 1
    batch = CtcSampler(split, tokens, Augmentation()).batch(6, (0, 0), Share())
    assert batch.counts.all() and len(decoded) >= 3
    assert sum(map(len, decoded)) <= 6 * tokens * TOKEN_SAMPLES


def test_from_a_bucket_a_batch_asks_for_all_its_clips_at_once(tmp_path, monkeypatch, reads):
    split = store_utterances(hum_corpus(30, 0), tmp_path / "data")["train"]
    wanted = SpeakerSampler(split, 20, on_mel=False).batch(8, (0, 0))
    monkeypatch.setattr(speaker_crops, "is_remote", lambda folder: True)
    reads.clear()
    chex.assert_trees_all_equal(SpeakerSampler(split, 20, on_mel=False).batch(8, (0, 0)), wanted)
    assert reads == ["audio"]


@pytest.fixture
def reads(monkeypatch):
    found, read = [], Split.read_many
    monkeypatch.setattr(Split, "read_many", lambda *x: found.append(x[1]) or read(*x))
    return found
