import itertools
import random

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.corpus.label_sources import Clips, _Ctc, open_label_source
from unistream_jax.corpus.synthetic import PiperSpeaker, natural_sentence
from unistream_jax.data.labels import Label
from unistream_jax.labels.forced_alignment import (
    Alphabet,
    Attention,
    align_by_attention,
    align_words,
    best_path,
)
from unistream_jax.labels.timing import Unaligned
from unistream_jax.speech.wav2vec2 import DEFAULT_MODEL
from unistream_jax.torch_models.recognizers import Wav2Vec2

ALPHABET = Alphabet(["<pad>", "|", "N", "O"], 0, 1)


@given(st.lists(st.integers(1, 2), min_size=1, max_size=3), st.integers(0, 99))
def test_the_path_is_the_best_of_all(targets, seed):
    scores = np.random.default_rng(seed).normal(size=(5, 3))
    best = max(
        scores[range(5), path].sum()
        for path in itertools.product(range(3), repeat=5)
        if [symbol for symbol, _ in itertools.groupby(path) if symbol] == targets
    )
    symbols = np.array([*targets, 0])[best_path(scores, targets, blank=0)]
    assert scores[range(5), symbols].sum() == pytest.approx(best)


def spikes(frames):
    return np.log(0.01 + np.eye(4)[["-|NO".index(symbol) for symbol in frames]])


def test_words_surround_their_spikes_and_unknown_symbols_get_times_marked_as_guesses():
    log_probs = spikes("---NO-|-----O--|----ON-----")
    timing = align_words(log_probs, ["No,", "7", "\u00f6n"], ALPHABET, 0.1)
    np.testing.assert_allclose(timing.times, [(0.27, 0.6), (1.17, 1.4), (1.97, 2.3)])
    assert timing.guessed.tolist() == [False, True, False]
    assert timing.score > 0.9 > align_words(log_probs, ["on", "no", "no"], ALPHABET, 0.1).score
    assert ALPHABET.read(log_probs) == "no o on"


def test_a_closing_separator_neither_moves_the_last_word_nor_lowers_the_score():
    log_probs = spikes("--NO---|||--")
    log_probs[7:10, 0] = -20
    timing = align_words(log_probs, ["no"], ALPHABET, 0.1)
    np.testing.assert_allclose(timing.times, [(0.17, 0.5)])
    assert timing.score == pytest.approx(1)


def test_speech_that_a_transcript_leaves_out_lowers_its_score():
    assert align_words(spikes("NO|ON|NO-"), ["no"], ALPHABET, 0.1).score < 0.4


@pytest.mark.parametrize(
    ("word", "reason"),
    [("nonono", "too short"), ("noo", "too short"), ("\u4e2d", "alphabet lacks")],
)
def test_what_cannot_be_aligned_has_a_reason(word, reason):
    with pytest.raises(Unaligned, match=reason):
        align_words(spikes("NOO"), [word], ALPHABET, 0.02)


def test_attention_gives_each_word_its_tokens_frames():
    owner = np.repeat([-1, 0, 1, 2, 3], [12, 10, 20, 30, 8])  # The last step predicts the end.
    weights = (owner == np.arange(4)[:, None])[None].astype(float)
    timing = align_by_attention(Attention(weights, [2, 1]), 0.02)
    np.testing.assert_allclose(timing.times[:, 1], [0.84, 1.44])
    assert timing.times[0, 0] <= 0.24 and timing.times[1, 0] == timing.times[0, 1]


@pytest.mark.slow
def test_hub_models_find_pipers_known_times():
    pytest.importorskip("transformers")
    pytest.importorskip("piper_tts")
    rng, speaker = random.Random("unseen"), PiperSpeaker("john")
    texts = filter(speaker.keeps_words_apart, (natural_sentence(rng) for _ in range(4)))
    said = [speaker.say("x", text) for text in texts]
    clips = Clips([Label("x", "", 0, None)] * len(said), [u.audio for u in said])
    true = np.array([(word.start, word.end) for u in said for word in u.words])
    batched = _Ctc("batched", Wav2Vec2(batch_seconds=6))
    whisper, default = map(open_label_source, ("openai/whisper-tiny", DEFAULT_MODEL))
    for source, error in ((batched, 0.045), (default, 0.045), (whisper, 0.08)):
        timings = source.times(clips, [u.text.split() for u in said])
        assert (
            np.abs(
                np.concatenate([t.times for t in timings]) - source.error_model.bias - true
            ).mean()
            < error
        )
        assert jiwer.cer([u.text for u in said], [t.lower() for t in source.texts(clips)]) < 0.25
