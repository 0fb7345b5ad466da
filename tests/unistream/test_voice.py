"""A voice prompt is the speech in a recording, whatever else is there."""

import numpy as np
import pytest
from scipy import signal

from unistream_jax.audio.files import read_audio, write_audio
from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.voice_activity import speech_pieces
from unistream_jax.corpus.synthetic import hum_words
from unistream_jax.errors import UserError
from unistream_jax.serving.arguments import voice_prompt

RATE = 24000
SPEECH = hum_words("", ["do", "re", "mi", "fa"], "high", np.random.default_rng(0)).audio


def quiet(seconds):
    return np.zeros(round(seconds * RATE))


def clock(seconds):
    return np.arange(round(seconds * RATE)) / RATE


def noise(seconds, below=11_000):
    white = np.random.default_rng(1).normal(size=round(seconds * RATE))
    sound = signal.sosfilt(signal.butter(2, below, fs=RATE, output="sos"), white)
    return sound / np.abs(sound).max()


def struck(hertz, seconds):
    ring = np.sin(2 * np.pi * np.outer(hertz, clock(7 * seconds))).mean(axis=0)
    return ring * np.exp(-clock(7 * seconds) / seconds)


OTHER_SOUNDS = {
    "click": np.full(48, 0.99),
    "clicks": np.tile(np.r_[noise(0.002), quiet(0.12)], 12),
    "thump": struck([90], 0.08),
    "knocks": np.tile(struck([300, 710, 1130], 0.03), 3),
    "bump": noise(0.25, 400) * np.hanning(6000),
    "rumble": noise(0.6, 150),
    "loud noise": noise(1.5),
    "hiss": 0.05 * noise(3),
    "beep": 0.5 * np.sin(2 * np.pi * 1000 * clock(0.4)),
    "mains buzz": 0.1 * signal.sawtooth(2 * np.pi * 50 * clock(2)),
}


def prompt(*parts):
    return voice_prompt((np.concatenate(parts).astype(np.float32), RATE), 30)


def likeness(one, other):
    return signal.correlate(one, other).max() / np.linalg.norm(one) / np.linalg.norm(other)


def test_a_clean_clip_starts_50_ms_before_its_sound_and_is_normalized_and_cut():
    loud = np.flatnonzero(np.abs(SPEECH) > 0.05 * np.abs(SPEECH).max())
    expected = normalize_loudness(SPEECH[loud[0] - 1200 : loud[-1] + 1201])
    np.testing.assert_array_equal(voice_prompt((SPEECH, RATE), 10), expected[:32000])


@pytest.mark.parametrize("name", OTHER_SOUNDS)
@pytest.mark.parametrize("gain", [1, 0.03, 0.001])
def test_other_sounds_before_within_and_after_the_speech_are_left_out(name, gain):
    other, speech = np.r_[quiet(0.5), OTHER_SOUNDS[name], quiet(2)], gain * SPEECH
    found = prompt(other, speech, other, speech, other)
    np.testing.assert_allclose(found, prompt(SPEECH, quiet(1), SPEECH), atol=2e-3)


def test_a_loud_squeak_does_not_hide_quiet_speech():
    squeak = 0.9 * signal.sawtooth(2 * np.pi * 400 * clock(0.3))
    np.testing.assert_allclose(prompt(squeak, quiet(1), SPEECH / 30), prompt(SPEECH), atol=2e-3)


def test_a_long_pause_does_not_use_up_the_prompt():
    assert len(prompt(SPEECH, quiet(20), SPEECH[:12000])) < len(SPEECH) + 12000


def test_the_search_ends_once_it_has_enough_speech():
    pieces = speech_pieces(np.concatenate([quiet(40), *[SPEECH] * 100], dtype=np.float32), 20)
    assert 20 < sum(map(len, pieces)) / RATE < 50


def test_a_click_on_top_of_quiet_speech_does_not_set_the_loudness():
    clicked = SPEECH / 50
    clicked[6000:6048] = 0.99
    found, clean = prompt(clicked), prompt(SPEECH)
    assert likeness(found, clean) > 0.98 and found.std() == pytest.approx(clean.std(), rel=0.02)


@pytest.mark.parametrize("name", ["hiss", "mains buzz"])
def test_steady_noise_under_the_whole_recording_is_not_taken_for_the_speech(name):
    recording = np.r_[quiet(3), SPEECH]
    background = np.resize(OTHER_SOUNDS[name], len(recording))
    found = prompt(recording + background * (0.3 * SPEECH.std() / background.std()))
    assert likeness(found, prompt(SPEECH)) > 0.9


def test_a_whisper_is_a_voice_but_clicks_and_silence_are_none():
    whisper = 0.1 * noise(1)
    found = prompt(OTHER_SOUNDS["click"], quiet(2), whisper)
    assert len(found) < 1.1 * RATE and likeness(found, whisper) > 0.99
    for samples, cause in [
        (OTHER_SOUNDS["clicks"], "under 0.3 s"),
        (SPEECH[:6000], "under 0.3 s"),
        (1e-4 * noise(2), "is silent"),
        (np.zeros(0), "is silent"),
    ]:
        with pytest.raises(UserError, match=cause):
            prompt(samples)


def test_real_speech_is_found_after_each_other_sound(real_speech):
    files = sorted(real_speech.glob("LibriSpeech/test-clean/**/*.flac"))[::20]
    hits = [
        likeness(prompt(other, quiet(2), speech)[:RATE], prompt(speech)[:RATE]) > 0.8
        for speech in (read_audio(path)[: 4 * RATE] for path in files)
        for other in OTHER_SOUNDS.values()
    ]
    assert np.mean(hits) > 0.9


def test_a_voice_comes_in_the_forms_that_libraries_give(tmp_path):
    write_audio(tmp_path / "v.wav", SPEECH)
    for voice in [
        (RATE, SPEECH),
        [SPEECH.tolist(), np.int64(RATE)],
        (SPEECH[None], float(RATE)),
        (RATE, (np.stack([SPEECH, -SPEECH], 1) * 32767).astype(np.int16)),
        {"array": SPEECH, "sampling_rate": RATE, "path": None},
        tmp_path / "v.wav",
    ]:
        np.testing.assert_allclose(voice_prompt(voice, 30), prompt(SPEECH), atol=1e-3)


@pytest.mark.parametrize(
    ("voice", "cause"),
    [
        (SPEECH, r"a pair \(samples, rate\), not ndarray"),
        ((SPEECH, RATE, 1), "a pair"),
        (3, "a pair"),
        ((SPEECH, None), "rate must be a whole number, not None"),
        ((SPEECH, "24000"), "rate must be a whole number, not str"),
        ((SPEECH, SPEECH), "rate must be a whole number"),
        ((SPEECH, float("nan")), "rate must be a whole number"),
        ((RATE, RATE), "samples must"),
        (("v.wav", RATE), "samples must be an array, not str"),
        ((SPEECH.tobytes(), RATE), "np.frombuffer"),
        (([[0.1], [0.1, 0.2]], RATE), "an array of numbers"),
    ],
)
def test_any_other_form_is_refused_with_the_cause(voice, cause):
    with pytest.raises(UserError, match=cause):
        voice_prompt(voice, 30)
