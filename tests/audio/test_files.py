import contextlib
import errno
import io
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from unistream_jax.audio.files import audio_writer, decode_flac, encode_flac, read_audio
from unistream_jax.audio.loudness import normalize_loudness, rms
from unistream_jax.audio.resample import Resampler, resample
from unistream_jax.audio.timebase import frames_until
from unistream_jax.errors import UserError


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "tolerance"),
    [
        ("a.wav", 8000, 1, 1e-3),
        ("b.WAV", 44100, 2, 1e-3),
        ("c d.flac", 96000, 6, 1e-3),
        ("e.mp3", 22050, 1, 0.02),
        ("f.ogg", 48000, 2, 0.03),
    ],
)
def test_any_rate_channel_count_and_format_gives_the_same_audio(
    tmp_path, name, rate, channels, tolerance
):
    # Over ten seconds, so that it is read in more than one block.
    soundfile.write(tmp_path / name, np.tile(tone(rate, 12)[:, None], channels), rate)
    samples = read_audio(tmp_path / name)
    assert len(samples) == 12 * 24000
    assert np.abs(samples - tone(24000, 12))[2000:-2000].max() < tolerance


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("not audio"), "cannot be decoded"),
        (lambda path: soundfile.write(path, np.zeros(0), 16000), "no samples"),
        (lambda path: soundfile.write(path, [np.nan], 16000, "FLOAT"), "NaN"),
        (lambda path: soundfile.write(path, np.zeros(9), 10), "sample rate"),
        (lambda path: soundfile.write(path, np.zeros(50000), 16000), "limit of 3 s"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, make, cause):
    make(tmp_path / "bad.wav")
    with pytest.raises(UserError, match=f"bad.wav: .*{cause}"):
        read_audio(tmp_path / "bad.wav", max_seconds=3)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "out.wav").write_text("old")
    with pytest.raises(KeyError), audio_writer(tmp_path / "out.wav") as file:
        file.write(tone(24000))
        raise KeyError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_flac_turns_loud_audio_down_instead_of_clipping():
    np.testing.assert_allclose(
        decode_flac(encode_flac(3 * tone(24000))), 2 * tone(24000), atol=1e-3
    )


@given(st.lists(st.integers(0, 4000), max_size=8), st.sampled_from([8000, 24000, 44100]))
def test_resampling_does_not_depend_on_chunks(cuts, rate):
    samples = np.random.default_rng(0).normal(size=4000).astype(np.float32)
    resampler = Resampler(rate)
    pieces = [resampler(piece) for piece in np.split(samples, sorted(cuts))]
    joined = np.concatenate([*pieces, resampler(samples[:0], last=True)])
    np.testing.assert_allclose(joined, resample(samples, rate), atol=1e-5)


def test_integer_samples_are_scaled_and_transposed_audio_is_refused():
    assert resample(np.array([[16384, 0]], np.int16), 24000).tolist() == [0.25]
    with pytest.raises(UserError, match="time, channels"):
        resample(np.zeros((2, 16000)), 24000)
    with pytest.raises(UserError, match="reach 16384"):
        resample(np.array([16384.0]), 24000)


def test_loudness():
    assert 20 * np.log10(rms(normalize_loudness(tone(24000)))) == pytest.approx(-25, abs=0.01)
    assert normalize_loudness(np.eye(1, 24000)[0]).max() <= 1
    assert not normalize_loudness(np.zeros(10)).any()


def test_times_map_to_frames_without_float_error():
    assert [frames_until(t, 40) for t in (0, 0.13, 0.134, 4.4, 99)] == [1, 1, 2, 33, 40]


def test_an_outage_of_the_file_system_is_not_taken_for_a_bad_file(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "a.wav", np.zeros(100), 24_000)
    stale = Mock(side_effect=OSError(errno.ESTALE, "Stale file handle"))
    broken = Mock(wraps=io.BytesIO((tmp_path / "a.wav").read_bytes()))
    broken.read = lambda count: stale() if count > 1000 else b""
    monkeypatch.setattr(Path, "open", lambda *_: contextlib.nullcontext(broken))
    with pytest.raises(OSError, match="Stale"):
        read_audio(tmp_path / "a.wav")
