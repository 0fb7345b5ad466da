"""Streaming phase reconstruction: fast Griffin-Lim that continues the audio already sent.

It starts from a voice's source, harmonics and noise, and fits only the mel bands. From random
phases and a fixed spectrum it would need eight times the rounds, and would still sound hoarse.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from unistream_jax.audio import mel
from unistream_jax.audio.mel import HISTORY, HOP, MEL_BINS, MELS_PER_FRAME, OVERLAP, TAPER, WINDOW
from unistream_jax.audio.source import SourceState, silent_source, source_spectra
from unistream_jax.audio.timebase import FRAME_SAMPLES

# The newest spectra have no right-hand neighbours yet, so they are refined again in the next step.
_HELD_SPECTRA = 2
DELAY = HISTORY + _HELD_SPECTRA * HOP
ROUNDS = 8
_MOMENTUM = 0.9
_OVERLAP_GAIN = float(np.sum(TAPER**2) / HOP)

Spectra = Complex[Array, "batch mels frequencies"]


class PhaseState(NamedTuple):
    held: Spectra
    held_bands: Float[Array, "batch held bins"]
    overhang: Float[Array, "batch history"]  # What finished spectra add to the samples to come.
    source: SourceState


def silent_state(batch: int) -> PhaseState:
    return PhaseState(
        jnp.zeros((batch, _HELD_SPECTRA, WINDOW // 2 + 1), jnp.complex64),
        jnp.zeros((batch, _HELD_SPECTRA, MEL_BINS)),
        jnp.zeros((batch, HISTORY)),
        silent_source(batch),
    )


@functools.cache
def _between_bands() -> Float[np.ndarray, "bins frequencies"]:
    return mel.mel_triangles(WINDOW).T.astype(np.float32)


def _fitted(spectra: Spectra, bands: Float[Array, "batch mels bins"]) -> Spectra:
    """Moves the spectra towards these mel magnitudes, and keeps the detail within each band."""
    found = jnp.sqrt(spectra.real**2 + spectra.imag**2) @ mel.mel_filters()
    return spectra * ((bands / (found + 1e-9)) @ _between_bands())


def _overlap_add(
    spectra: Spectra, overhang: Float[Array, "batch history"]
) -> Float[Array, "batch samples"]:
    windows = jnp.fft.irfft(spectra, WINDOW) * (TAPER / _OVERLAP_GAIN)
    signal = jnp.pad(overhang, ((0, 0), (0, spectra.shape[1] * HOP)))
    for i, hops in enumerate(jnp.split(windows, OVERLAP, axis=-1)):
        signal += jnp.pad(hops.reshape(len(hops), -1), ((0, 0), (i * HOP, HISTORY - i * HOP)))
    return signal


def _reconstruct_frame(
    state: PhaseState, log_mel: Float[Array, "batch mels bins"], rounds: int
) -> tuple[PhaseState, Float[Array, "batch frame_samples"]]:
    new_bands, (source, new) = mel.expand(log_mel), source_spectra(state.source, log_mel)
    start = jnp.concatenate([state.held, _fitted(_fitted(new, new_bands), new_bands)], axis=1)
    bands = jnp.concatenate([state.held_bands, new_bands], axis=1)

    def refine(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        spectra, previous = carry
        consistent = mel.spectrum(_overlap_add(spectra, state.overhang))
        return _fitted(consistent + _MOMENTUM * (consistent - previous), bands), consistent

    spectra, _ = jax.lax.fori_loop(0, rounds, refine, (start, jnp.zeros_like(start)))
    signal = _overlap_add(spectra[:, :MELS_PER_FRAME], state.overhang)
    held = spectra[:, MELS_PER_FRAME:], bands[:, MELS_PER_FRAME:]
    return PhaseState(*held, signal[:, FRAME_SAMPLES:], source), signal[:, :FRAME_SAMPLES]


def reconstruct(
    state: PhaseState, log_mel: Float[Array, "batch mels bins"], rounds: int
) -> tuple[PhaseState, Float[Array, "batch samples"]]:
    """Audio for whole latent frames, `DELAY` samples late. `remainder` gives those at the end."""
    batch = len(log_mel)
    frames = log_mel.astype(jnp.float32).reshape(batch, -1, MELS_PER_FRAME, MEL_BINS)
    step = functools.partial(_reconstruct_frame, rounds=rounds)
    state, audio = jax.lax.scan(step, state, frames.swapaxes(0, 1))
    return state, audio.swapaxes(0, 1).reshape(batch, -1)


def remainder(state: PhaseState) -> Float[Array, "batch delay"]:
    return _overlap_add(state.held, state.overhang)
