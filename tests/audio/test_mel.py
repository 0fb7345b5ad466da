import subprocess
import sys

import librosa
import numpy as np
import pytest

from unistream_jax.audio import mel


def test_mel_magnitudes_match_librosa():
    samples = np.random.default_rng(0).normal(size=6400).astype(np.float32)
    spectra = librosa.stft(np.pad(samples, (640, 0)), n_fft=960, hop_length=320, center=False)
    filters = librosa.filters.mel(sr=24000, n_fft=960, n_mels=80, norm=1)
    expected = (filters @ np.abs(spectra)).T / 240
    np.testing.assert_allclose(mel.clip_mel_magnitudes(samples), expected, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize("window", [256, 512, 960, 1024, 2048])  # The last one is not stored.
def test_the_stored_filters_are_librosas(window):
    wanted = librosa.filters.mel(sr=24000, n_fft=window, n_mels=80, norm=None, dtype=np.float64)
    np.testing.assert_allclose(mel.mel_triangles(window), wanted.T, rtol=0, atol=1e-12)
    np.testing.assert_allclose(mel.mel_edges(), librosa.mel_frequencies(82, fmax=12000), rtol=1e-14)


def test_the_packages_own_filters_do_not_load_librosa():
    code = """
import sys
import numpy as np
from unistream_jax.audio import mel
mel.clip_mel_magnitudes(np.zeros(3200, "f"))
assert "jax" not in sys.modules
from unistream_jax.losses.adversarial import MEL_SIZES
for size in MEL_SIZES.values():
    mel.ln_mel(np.zeros((1, 3200), "f"), *size)
assert not {"librosa", "chex"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
