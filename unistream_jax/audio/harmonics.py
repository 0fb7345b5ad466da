"""Log-mel frames as a smooth envelope plus the comb of a pitch's harmonics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from unistream_jax.audio.mel import WINDOW, mel_edges, mel_magnitudes
from unistream_jax.audio.timebase import SAMPLE_RATE

MIDDLE_HERTZ = 160
_OCTAVES = np.linspace(-1.25, 1.35, 80, dtype=np.float32)  # From that: 67 to 408 Hz.
_ENVELOPE_HERTZ = 120  # Smoothing this wide removes the harmonics and leaves the formants.
_RESOLVED_BINS = 30  # Up to 1.3 kHz. Higher harmonics blur as the pitch moves.


@functools.cache
def smoothing() -> Float[np.ndarray, "bins bins"]:
    """Returns the matrix that turns log-mel frames into their spectral envelope."""
    hertz = mel_edges()[1:-1]
    weights = np.exp(-0.5 * ((hertz[:, None] - hertz) / _ENVELOPE_HERTZ) ** 2)
    return (weights / weights.sum(axis=0)).astype(np.float32)


@functools.cache
def _combs() -> Float[np.ndarray, "pitches bins"]:
    rng, time, combs = np.random.default_rng(0), np.arange(3 * WINDOW) / SAMPLE_RATE, []
    for pitch in MIDDLE_HERTZ * 2.0**_OCTAVES:
        harmonics = np.arange(pitch, SAMPLE_RATE / 2, pitch)[:, None]
        tone = np.sin(2 * np.pi * (harmonics * time + rng.random(harmonics.shape))).sum(axis=0)
        combs.append(0.5 * np.log(mel_magnitudes(tone).mean(axis=0) + 0.04))
    return (combs - combs @ smoothing()).astype(np.float32)


def find_pitch(
    log_mel: Float[Array, "*batch bins"],
) -> tuple[Float[Array, "*batch 1"], Float[Array, "*batch 1"]]:
    """Returns the pitch in octaves from 160 Hz, and the voicing from 0 to 1, with gradients."""
    combs = _combs()[:, :_RESOLVED_BINS]
    detail = (log_mel - log_mel @ smoothing())[..., :_RESOLVED_BINS]
    lengths = jnp.sqrt(jnp.sum(detail**2, axis=-1, keepdims=True) + 0.02)
    matches = detail @ (combs.T / np.linalg.norm(combs, axis=1)) / lengths
    probs = jax.nn.softmax(30 * matches)
    match = jnp.sum(probs * matches, axis=-1, keepdims=True)
    return probs @ _OCTAVES[:, None], jax.nn.sigmoid(15 * (match - 0.6))


def comb(
    pitch: Float[Array, "*batch 1"], spread: Float[Array, "*batch 1"]
) -> Float[Array, "*batch bins"]:
    """Returns the mean comb of the pitches within about `spread` octaves."""
    return jax.nn.softmax(-0.5 * ((_OCTAVES - pitch) / spread) ** 2) @ _combs()
