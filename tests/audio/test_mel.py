import librosa
import numpy as np

from unistream_jax.audio import mel


def test_mel_magnitudes_match_librosa():
    samples = np.random.default_rng(0).normal(size=6400).astype(np.float32)
    spectra = librosa.stft(np.pad(samples, (640, 0)), n_fft=960, hop_length=320, center=False)
    filters = librosa.filters.mel(sr=24000, n_fft=960, n_mels=80, norm=1)
    expected = (filters @ np.abs(spectra)).T / 240
    np.testing.assert_allclose(mel.clip_mel_magnitudes(samples), expected, rtol=1e-3)
