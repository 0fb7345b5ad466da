import itertools
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.toys import TEXT
from unistream_jax.audio.harmonics import find_pitch
from unistream_jax.audio.pieces import in_pieces
from unistream_jax.corpus.readers.tones import hum_corpus
from unistream_jax.cyclecodec.batches import SpeakerPerturbation
from unistream_jax.data.share import Share
from unistream_jax.data.speaker_crops import SpeakerSampler, clip_frames
from unistream_jax.flashtts.batches import Sentence, TrackLayout, pack_tracks
from unistream_jax.flashtts.objectives import draft_targets
from unistream_jax.recipes.corpus_stages import store_utterances
from unistream_jax.text.segments import Segmenter, text_tokens
from unistream_jax.text.tokenizer import TextTokenizer


def test_every_speaker_has_two_rows_and_hosts_share_one_batch(tmp_path):
    corpus = [replace(x, speaker=str(n % 5), words=None) for n, x in enumerate(hum_corpus(8, 0))]
    split = store_utterances(corpus, tmp_path / "data")["train"]
    assert split.labels[0].words is None and split.labels[0].text == corpus[0].text
    sampler = SpeakerSampler(split, 40, True, SpeakerPerturbation(2, 3), SpeakerPerturbation(1, 1))
    for step in range(5):
        whole = sampler.batch(8, (0, step))
        assert sorted(np.bincount(whole.speakers, minlength=5)) == [0, 2, 2, 2, 2]
        halves = [sampler.batch(8, (0, step), Share((host,), 2)) for host in (0, 1)]
        chex.assert_trees_all_equal(whole, jax.tree.map(lambda *x: np.concatenate(x), *halves))
    assert np.abs(whole.disguised - whole.speech).mean() > 0.01


@pytest.mark.parametrize("hertz", [120, 180, 290])
def test_the_pitch_is_found_with_or_without_a_disguise(hertz):
    tone = 0.1 * ((np.arange(4000) * hertz / 24000) % 1 - 0.5).astype("f")
    log_mel = clip_frames(tone, on_mel=True)[2:-2]
    pitch, clarity = find_pitch(
        np.stack([log_mel, SpeakerPerturbation(3, 3)(log_mel, np.random.default_rng(0))])
    )
    assert np.abs(pitch - np.log2(hertz / 160)).max() < 0.05 and clarity.min() > 0.5


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 5), st.integers(0, 4))
def test_pieces_hold_the_whole_stream(lengths, step, overlap):
    stream = np.arange(sum(lengths))
    first, *rest = in_pieces(np.split(stream, np.cumsum(lengths)), step + overlap, overlap)
    np.testing.assert_array_equal(np.concatenate([first, *(x[overlap:] for x in rest)]), stream)
    assert [len(x) == step + overlap for x in (first, *rest)] == [True] * len(rest) + [False]


def test_tracks_lag_by_one_and_draft_targets_stay_in_their_sequence():
    one = Sentence(np.array([5, 6, 7]), [20, 21], 1, np.ones(2), np.array([0, 0, 1]))
    row = pack_tracks([one, Sentence(np.array([8]), [22], 2, np.ones(2))], TrackLayout(9, 2), 9)
    assert row.speech[1:5].tolist() == [9, 5, 6, 7]
    assert row.text.tolist() == [-1, 20, 21, -1, -1, -1, 22, -1, -1]
    assert row.targets.tolist() == [-1, 5, 6, 7, 9, -1, 8, 9, -1]
    assert row.spoken[1:5].tolist() == [[20, 21], [20, 21], [21, 0], [-1, -1]]
    for ahead, wanted in {1: [6, 7, 9, 9], 2: [7, 9], 5: []}.items():
        targets, mask = draft_targets(jax.tree.map(lambda x: x[None], row), ahead)
        assert targets[mask].tolist() == wanted


@given(st.text("dore .!你好ー \n", max_size=60), st.lists(st.integers(0, 60)), st.integers(1, 9))
def test_segments_hold_all_tokens_however_the_text_is_cut(text, cuts, limit):
    tokenizer = TextTokenizer(TEXT._bpe)

    def segments(pieces):
        segmenter = Segmenter(tokenizer, limit)
        for piece in pieces:
            segmenter.feed(piece)
        segmenter.close()
        return list(segmenter.segments)

    cuts, whole = [0, *sorted(cuts), 60], segments([text])
    assert segments(text[a:b] for a, b in itertools.pairwise(cuts)) == whole
    assert [token for each in whole for token in each.tokens] == text_tokens(tokenizer, text)
    assert all(each.ended and 0 < len(each.tokens) <= limit for each in whole)
