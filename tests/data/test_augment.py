import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.toys import TEXT
from unistream_jax.audio.mel import MEL_RATE, clip_mel_magnitudes, expand
from unistream_jax.corpora.tones import hum_corpus, hum_words
from unistream_jax.data.augment import Augmentation, Clip
from unistream_jax.data.mel_batches import MelRows
from unistream_jax.recipes.corpus.synthetic import store_utterances

UTTERANCE = hum_words("x", ["do", "fa", "re", "mi"], "low", np.random.default_rng(0))
CLIP = Clip(clip_mel_magnitudes(UTTERANCE.audio), UTTERANCE.words)


def middle(mel, word):
    return mel[round((word.start + word.end) / 2 * MEL_RATE)]


def word_in(frame):
    """Each hummed word has its loudest band in a place of its own."""
    peak = frame[6:].argmax()
    return min(CLIP.words, key=lambda word: abs(middle(CLIP.mel, word)[6:].argmax() - peak)).text


@given(st.integers(0, 10_000))
def test_word_times_follow_the_audio(seed):
    augment = Augmentation(delay=True, tempo=0.3, warp=0.02, gain_db=20, reorder=0.7, pause=0.3)
    mel, words = augment(CLIP, np.random.default_rng(seed))
    assert len(mel) % 10 == 0 and len(words) == 4
    assert [word_in(middle(mel, word)) for word in words] == [word.text for word in words]


@given(st.integers(0, 10_000), st.integers(1, len(CLIP.mel)), st.booleans())
def test_any_clip_stays_finite_and_is_left_untouched(seed, length, transcribed):
    clip = Clip(CLIP.mel[:length].copy(), CLIP.words if transcribed else None)
    augment = Augmentation(True, 0.3, 0.2, 30, 6, 0.5, 0.5, 2, 0.5, 0.3, 0.2, 0.1)
    mel, _ = augment(clip, np.random.default_rng(seed))
    assert len(mel) and np.isfinite(mel).all() and mel.min() >= 0
    np.testing.assert_array_equal(clip.mel, CLIP.mel[:length])


def test_tokenizer_rows_are_labelled_with_what_they_hold(tmp_path):
    split = store_utterances(hum_corpus(10, 0), tmp_path / "data")["train"]
    rows, rng = MelRows(split, TEXT, frames=12), np.random.default_rng(0)
    for _ in range(30):
        row = rows.labelled(Augmentation(), rng)
        assert row.counts > 0 and row.labels[: row.counts].tolist() == [c for c in row.ended if c]
        for frame in np.flatnonzero(row.ended):
            heard = word_in(expand(row.log_mel[frame * 10 - 14]))
            assert TEXT.decode_words([row.ended[frame] - 1]) == [heard]
