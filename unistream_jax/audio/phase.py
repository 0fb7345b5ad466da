"""Streaming phase reconstruction: fast Griffin-Lim that continues the audio already sent."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from unistream_jax.audio import mel
from unistream_jax.audio.mel import HISTORY, HOP, MELS_PER_FRAME, OVERLAP, TAPER, WINDOW
from unistream_jax.audio.timebase import FRAME_SAMPLES

# The newest spectra have no right-hand neighbours yet, so they are refined again in the next step.
_HELD_SPECTRA = 2
DELAY = HISTORY + _HELD_SPECTRA * HOP
_FREQUENCIES = WINDOW // 2 + 1
_MOMENTUM = 0.9
_OVERLAP_GAIN = float(np.sum(TAPER**2) / HOP)


class PhaseState(NamedTuple):
    held: Complex[Array, "batch held frequencies"]
    overhang: Float[Array, "batch history"]  # What finished spectra add to the samples to come.


def silent_state(batch: int) -> PhaseState:
    held = jnp.zeros((batch, _HELD_SPECTRA, _FREQUENCIES), jnp.complex64)
    return PhaseState(held, jnp.zeros((batch, HISTORY)))


@functools.cache
def _unmel() -> Float[np.ndarray, "bins frequencies"]:
    return np.linalg.pinv(mel.mel_filters())


def _overlap_add(
    spectra: Complex[Array, "batch mels frequencies"], overhang: Float[Array, "batch history"]
) -> Float[Array, "batch samples"]:
    windows = jnp.fft.irfft(spectra, WINDOW) * (TAPER / _OVERLAP_GAIN)
    signal = jnp.pad(overhang, ((0, 0), (0, spectra.shape[1] * HOP)))
    for i, hops in enumerate(jnp.split(windows, OVERLAP, axis=-1)):
        signal += jnp.pad(hops.reshape(len(hops), -1), ((0, 0), (i * HOP, HISTORY - i * HOP)))
    return signal


def _reconstruct_frame(
    state: PhaseState, magnitudes: Float[Array, "batch mels frequencies"], rounds: int
) -> tuple[PhaseState, Float[Array, "batch frame_samples"]]:
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, magnitudes.shape[1:])
    start = jnp.concatenate([state.held, magnitudes * np.exp(1j * angles).astype("c8")], axis=1)
    target = jnp.abs(start)

    def refine(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        spectra, previous = carry
        consistent = mel.spectrum(_overlap_add(spectra, state.overhang))
        ahead = consistent + _MOMENTUM * (consistent - previous)
        return ahead * (target * jax.lax.rsqrt(ahead.real**2 + ahead.imag**2 + 1e-20)), consistent

    spectra, _ = jax.lax.fori_loop(0, rounds, refine, (start, jnp.zeros_like(start)))
    signal = _overlap_add(spectra[:, :MELS_PER_FRAME], state.overhang)
    state = PhaseState(spectra[:, MELS_PER_FRAME:], signal[:, FRAME_SAMPLES:])
    return state, signal[:, :FRAME_SAMPLES]


def reconstruct(
    state: PhaseState, log_mel: Float[Array, "batch mels bins"], rounds: int
) -> tuple[PhaseState, Float[Array, "batch samples"]]:
    """Audio for whole latent frames, `DELAY` samples late. `remainder` gives those at the end."""
    batch = len(log_mel)
    magnitudes = jnp.maximum(mel.expand(log_mel) @ _unmel(), 0)
    frames = magnitudes.reshape(batch, -1, MELS_PER_FRAME, _FREQUENCIES).swapaxes(0, 1)
    state, audio = jax.lax.scan(functools.partial(_reconstruct_frame, rounds=rounds), state, frames)
    return state, audio.swapaxes(0, 1).reshape(batch, -1)


def remainder(state: PhaseState) -> Float[Array, "batch delay"]:
    return _overlap_add(state.held, state.overhang)
