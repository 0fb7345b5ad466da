import jax
import numpy as np
import pytest

from unistream_jax.audio import mel, phase
from unistream_jax.corpus.synthetic import hum_words

reconstruct = jax.jit(phase.reconstruct, static_argnums=2)


def played(samples, rounds=phase.ROUNDS):
    log_mel = mel.compress(mel.clip_mel_magnitudes(samples))
    state, audio = reconstruct(phase.silent_state(1), log_mel[None], rounds)
    return np.concatenate([audio[0], phase.remainder(state)[0]])[phase.DELAY :]


def periodicity(samples, lag):
    middle = samples[6000:18000]
    return np.corrcoef(middle[lag:], middle[:-lag])[0, 1]


def test_it_restores_the_spectrum_on_time():
    samples = hum_words("x", ["do", "mi", "re"], "high", np.random.default_rng(0)).audio
    wanted = mel.clip_mel_magnitudes(samples)
    before, after = (
        np.linalg.norm(mel.clip_mel_magnitudes(played(samples, n)) - wanted)
        / np.linalg.norm(wanted)
        for n in (0, phase.ROUNDS)
    )
    assert after < 0.1 and after < before / 2


@pytest.mark.parametrize("period", [80, 150, 240])
def test_a_steady_voice_comes_back_periodic(period):
    harmonics = np.arange(1, period // 2)[:, None]
    voice = (np.sin(2 * np.pi * harmonics * np.arange(24000) / period) / harmonics).sum(axis=0)
    assert periodicity(played(0.1 * voice.astype("f")), period) > 0.95


def test_hiss_gets_no_pitch_and_silence_stays_silent():
    hiss = played(np.random.default_rng(0).normal(0, 0.05, 24000).astype("f"))
    assert max(periodicity(hiss, lag) for lag in range(58, 360)) < 0.15
    assert not played(np.zeros(24000, "f")).any()
