"""Speech survives its channels' polarity, its integer type and its level."""

import numpy as np
import pytest
import soundfile

from tests.audio.media import voice
from unistream_jax.audio.files import read_audio
from unistream_jax.audio.loudness import AutomaticGain, audible, rms
from unistream_jax.audio.resample import Resampler, resample
from unistream_jax.errors import UserError

RATE = 16000
X = np.append(np.zeros(700, np.float32), voice(RATE, 2))
NOISE = np.random.default_rng(0).normal(0, 1, (len(X), 2)).astype(np.float32)
HISS = NOISE[:, 0] * 1e-3
# The samples, and what they must give.
CASES = {
    "opposite": (np.stack([X, -X], 1), X),
    "opposite int16": ((np.stack([X, -X], 1) * 2**15).astype(np.int16), X),
    "opposite and unequal": (np.stack([X, -X / 2], 1), 0.75 * X),
    "opposite after a silent channel": (np.stack([0 * X, X, -X, X], 1), 0.75 * X),
    "in phase with opposite offsets": (np.stack([X + 0.4, X - 0.4], 1), X),
    "unrelated": (NOISE / 9, NOISE.mean(1) / 9),
    "16 bits in int32": ((X * 2**15).astype(np.int32), X),
    "24 bits in int32": ((X * 2**23).astype(np.int32), X),
    "16 opposite bits in int32": ((np.stack([X, -X], 1) * 2**15).astype(np.int32), X),
    "32 bits after a faint start": (
        (np.concatenate([HISS / 2, X]) * 2**31).astype(np.int32),
        np.concatenate([HISS / 2, X]),
    ),
    "faint 16 bits, shifted": ((HISS / 2 * 2**15).astype(np.int32) << 16, HISS / 2),
}


@pytest.mark.parametrize("name", CASES)
def test_arrays_files_and_any_chunks_agree(tmp_path, name):
    samples, expected = CASES[name]
    np.testing.assert_allclose(resample(samples, RATE, RATE), expected, atol=1e-4)
    whole, rng = resample(samples, RATE), np.random.default_rng(0)
    subtype = {"int16": "PCM_16", "int32": "PCM_32", "float32": "FLOAT"}[samples.dtype.name]
    soundfile.write(tmp_path / "a.wav", samples, RATE, subtype)
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav"), whole, atol=1e-6)
    for count in (1, 10, 300):
        resampler, cuts = Resampler(RATE), np.sort(rng.integers(0, len(samples), count))
        pieces = [resampler(piece) for piece in np.split(samples, cuts)]
        joined = np.concatenate([*pieces, resampler(np.zeros(0), last=True)])
        np.testing.assert_allclose(joined, whole, atol=1e-6)


def test_polarity_and_width_may_change_in_a_stream():
    stereo = np.concatenate([np.stack([X, X], 1), *[np.stack([X, -X], 1)] * 3])
    np.testing.assert_allclose(resample(stereo, RATE, RATE)[-len(X) :], X, atol=1e-6)
    wide = resample((np.concatenate([HISS / 2, X]) * 2**23).astype(np.int32), RATE, RATE)
    np.testing.assert_allclose(wide[-RATE:], X[-RATE:], atol=1e-6)
    assert np.abs(wide).max() <= 1


def test_a_refused_chunk_or_another_shape_loses_nothing_that_was_held():
    resampler = Resampler(RATE, RATE)
    first = resampler((np.stack([X, -X], 1)[:1000] * 2**15).astype(np.int32))
    with pytest.raises(UserError, match="NaN"):
        resampler([np.nan])
    np.testing.assert_allclose(np.append(first, resampler(X[1000:], last=True)), X, atol=1e-4)


def through_gain(samples):
    gain = AutomaticGain()
    return np.concatenate([gain(block) for block in np.array_split(samples, len(samples) // 9600)])


def test_gain_raises_faint_speech_and_no_loud_speech_or_steady_noise():
    speech, hiss = voice(24000), np.tile(HISS, 4)
    assert np.array_equal(through_gain(speech), speech)
    assert rms(through_gain(hiss / 100)) < 0.005
    for level in (1e-2, 1e-3, 1e-5):
        faint = np.append(np.zeros(9600, np.float32), level * speech)
        faint[100:148] = 0.9  # A click.
        assert 0.01 < rms(through_gain(faint)[-48000:]) < 0.07


def test_only_a_very_faint_clip_is_stored_louder():
    speech = voice(24000)
    assert np.array_equal(audible(speech / 20), speech / 20) and not audible(0 * speech).any()
    assert 0.01 < rms(audible(speech / 1000)) < 0.07
