import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.audio.mel import MEL_RATE, clip_mel_magnitudes, mel_edges
from unistream_jax.audio.timebase import FRAME_RATE, frames_until
from unistream_jax.corpus.synthetic import hum_words
from unistream_jax.data.augment import Augmentation, TimedClip
from unistream_jax.data.utterance import Word
from unistream_jax.errors import UserError

UTTERANCE = hum_words("x", ["do", "fa", "re", "mi"], "low", np.random.default_rng(0))
CLIP = TimedClip(clip_mel_magnitudes(UTTERANCE.audio), UTTERANCE.words)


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
    clip = TimedClip(CLIP.mel[:length].copy(), CLIP.words if transcribed else None)
    augment = Augmentation(
        True, 0.3, 0.2, 30, 6, 0.5, 0.5, 2, 0.5, 0.3, 0.2, 0.1, 0, 0.5, 0.3, 0.3, 0.2
    )
    mel, _ = augment(clip, np.random.default_rng(seed))
    assert len(mel) and np.isfinite(mel).all() and mel.min() >= 0
    np.testing.assert_array_equal(clip.mel, CLIP.mel[:length])


@given(st.integers(0, 10_000))
def test_snapped_words_end_with_a_frame_and_follow_the_audio(seed):
    augment = Augmentation(tempo=0.3, reorder=0.7, pause=0.3, snap_words=True)
    mel, words = augment(CLIP, np.random.default_rng(seed))
    assert len(mel) % 10 == 0
    ends = [frames_until(word.end, len(mel) // 10) for word in words]
    np.testing.assert_allclose(ends, [word.end * FRAME_RATE for word in words])
    assert [word_in(middle(mel, word)) for word in words] == [word.text for word in words]


def test_a_snapped_word_has_the_same_frames_wherever_it_stands():
    def last_word(delay):
        words = tuple(Word(x.text, x.start + delay / 75, x.end + delay / 75) for x in CLIP.words)
        clip = TimedClip(np.pad(CLIP.mel, ((delay, 0), (0, 0))), words)
        mel, words = Augmentation(snap_words=True)(clip, np.random.default_rng(0))
        first, last = (frames_until(word.end, len(mel)) for word in words[-2:])
        return mel[10 * first : 10 * last]

    assert last_word(0).any()
    for delay in range(1, 10):
        np.testing.assert_array_equal(last_word(delay), last_word(0))


@given(st.lists(st.sampled_from([0, 0.01, 0.3, 5]), min_size=1, max_size=6))
def test_words_of_no_length_or_past_the_end_get_a_frame_each(durations):
    ends = np.cumsum(durations).tolist()
    clip = TimedClip(CLIP.mel, tuple(map(Word, "abcdef", [0, *ends], ends)))
    mel, words = Augmentation(snap_words=True)(clip, np.random.default_rng(0))
    assert len({frames_until(word.end, len(mel) // 10) for word in words}) == len(durations)
    assert all(word.start <= word.end for word in words)


@pytest.mark.parametrize("other", [{"delay": True}, {"jitter_seconds": 0.1}])
def test_snapping_refuses_what_would_move_the_words_again(other):
    with pytest.raises(UserError, match="would be undone"):
        Augmentation(snap_words=True, **other)


def test_an_ending_follows_texts_of_every_length():
    augment, lengths = Augmentation(reorder=1.0, drop_words=1.0), set()
    for seed in range(40):
        mel, words = augment(CLIP, np.random.default_rng(seed))
        assert words[-1].text == "mi"
        assert [word_in(middle(mel, word)) for word in words] == [word.text for word in words]
        lengths.add(len(words))
    assert lengths == {1, 2, 3, 4}


def test_any_word_may_come_last():
    augment = Augmentation(reorder=1.0, move_last=1.0)
    endings = {augment(CLIP, np.random.default_rng(seed)).words[-1].text for seed in range(30)}
    assert endings == {"do", "re", "mi", "fa"}


@given(st.integers(0, 10_000))
def test_sounds_without_speech_are_audible_and_have_no_words(seed):
    mel, words = Augmentation(non_speech=1.0)(CLIP, np.random.default_rng(seed))
    assert words == () and 0.01 < mel.max() < 1


def test_a_telephone_keeps_the_middle_of_the_band():
    flat, hertz = TimedClip(np.ones((10, 80), np.float32), None), mel_edges()[1:-1]
    for seed in range(20):
        gains = Augmentation(telephone=1.0)(flat, np.random.default_rng(seed)).mel[0]
        assert gains[(hertz > 700) & (hertz < 2000)].min() > 0.85
        assert gains[(hertz < 50) | (hertz > 9000)].max() < 0.25


def test_a_room_rings_after_a_click_and_then_falls_silent():
    click = np.zeros((120, 80), np.float32)
    click[10] = 1
    for seed in range(20):
        mel, _ = Augmentation(reverberation=1.0)(
            TimedClip(click, None), np.random.default_rng(seed)
        )
        assert not mel[:10].any() and mel[12].min() > 0 and mel[90:].max() < 1e-3
