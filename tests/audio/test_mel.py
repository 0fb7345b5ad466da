import librosa
import numpy as np

from unistream_jax.audio import mel, phase
from unistream_jax.corpora.tones import hum_words


def test_mel_magnitudes_match_librosa():
    samples = np.random.default_rng(0).normal(size=6400).astype(np.float32)
    spectra = librosa.stft(np.pad(samples, (640, 0)), n_fft=960, hop_length=320, center=False)
    filters = librosa.filters.mel(sr=24000, n_fft=960, n_mels=80, norm=1)
    expected = (filters @ np.abs(spectra)).T / 240
    np.testing.assert_allclose(mel.clip_mel_magnitudes(samples), expected, rtol=1e-3)


def test_phase_reconstruction_restores_the_spectrum_on_time():
    samples = hum_words("x", ["do", "mi", "re"], "high", np.random.default_rng(0)).audio
    wanted = mel.clip_mel_magnitudes(samples)

    def error(rounds):
        state, audio = phase.reconstruct(phase.silent_state(1), mel.compress(wanted)[None], rounds)
        whole = np.concatenate([audio[0], phase.remainder(state)[0]])[phase.DELAY :]
        return np.linalg.norm(mel.clip_mel_magnitudes(whole) - wanted) / np.linalg.norm(wanted)

    assert error(16) < 0.2 < 0.4 < error(0)
