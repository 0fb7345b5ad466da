import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.corpora.piper import VOICES, PiperSpeaker
from unistream_jax.corpora.sentences import training_text
from unistream_jax.errors import UserError
from unistream_jax.labels.forced_alignment import align_words, best_path
from unistream_jax.recipes.prepare import WordAligner

ALPHABET = ["<pad>", "|", "N", "O"]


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


def test_words_surround_their_spikes_and_unknown_symbols_get_times_too():
    log_probs = spikes("---NO-|-----O--|----ON-----")
    words = align_words(log_probs, ["No,", "7", "\u00f6n"], ALPHABET, 0, 0.1)
    assert [word.text for word in words] == ["No,", "7", "\u00f6n"]
    times = [(word.start, word.end) for word in words]
    np.testing.assert_allclose(times, [(0.27, 0.6), (1.17, 1.4), (1.97, 2.3)])


@pytest.mark.parametrize("word", ["nonono", "noo"])
def test_audio_too_short_for_its_text_is_refused(word):
    with pytest.raises(UserError, match="too short"):
        align_words(spikes("NOO"), [word], ALPHABET, 0, 0.02)


def test_wav2vec2_finds_pipers_known_times():
    pytest.importorskip("transformers")
    pytest.importorskip("piper")
    aligner, rng, errors = WordAligner(), random.Random("unseen"), []
    for speaker in map(PiperSpeaker, VOICES):
        for utterance in filter(None, (speaker.say("x", training_text(rng)) for _ in range(6))):
            found = aligner(utterance.audio, utterance.text.split())
            pairs = zip(found, utterance.words, strict=True)
            errors += [(a.start - b.start, a.end - b.end) for a, b in pairs]
    assert len(errors) > 40
    assert np.abs(errors).mean() < 0.045
