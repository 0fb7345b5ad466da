"""A voice's source, as short-time spectra: the harmonics of a log-mel stream's pitch, and noise."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from unistream_jax.audio.harmonics import MIDDLE_HERTZ, find_pitch
from unistream_jax.audio.mel import HISTORY, HOP, MEL_RATE, WINDOW, spectrum
from unistream_jax.audio.timebase import SAMPLE_RATE

_SPACING = SAMPLE_RATE / WINDOW
_HERTZ = np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE).astype(np.float32)
_VOICED_BAND = 1 / (1 + (_HERTZ / 4000) ** 4)  # Above it, even vowels are mostly breath.
# In turns: to the window's middle, and a chirp, without which each period would be one sharp click.
_OFFSETS = (np.arange(len(_HERTZ)) / 2 % 1 + np.sqrt(_HERTZ / 1000)).astype(np.float32)
_UNVOICED = 0.1  # In clarity.
_NOISE_MELS = 97  # It repeats after 1.3 s.


class SourceState(NamedTuple):
    """Of the last mel frame."""

    hertz: Float[Array, "batch 1 1"]
    turns: Float[Array, "batch 1 1"]  # The fundamental's phase.
    place: Int[Array, "batch 1"]  # In the noise.


def silent_source(batch: int) -> SourceState:
    shape = (batch, 1, 1)
    return SourceState(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros((batch, 1), jnp.int32))


@functools.cache
def _noise() -> Complex[np.ndarray, "mels frequencies"]:
    samples = np.random.default_rng(0).normal(size=_NOISE_MELS * HOP)
    spectra = spectrum(np.pad(samples, (HISTORY, 0), "wrap"))
    return (spectra / np.abs(spectra).mean()).astype(np.complex64)


def source_spectra(
    state: SourceState, log_mel: Float[Array, "batch mels bins"]
) -> tuple[SourceState, Complex[Array, "batch mels frequencies"]]:
    """Their envelope is flat, and their phases go on from those before."""
    octaves, clarity = find_pitch(log_mel)
    hertz = MIDDLE_HERTZ * 2**octaves
    between = (hertz + jnp.concatenate([state.hertz, hertz[:, :-1]], axis=1)) / 2
    # The phase starts afresh without a clear pitch, or rounding errors would pile up for ever.
    goes_on, turn, each = clarity > _UNVOICED, state.turns, []
    for n in range(log_mel.shape[1]):
        turn = (turn + between[:, n, None] / MEL_RATE) % 1 * goes_on[:, n, None]
        each.append(turn)
    turns = jnp.concatenate(each, axis=1)
    nearest = jnp.maximum(jnp.round(_HERTZ / hertz), 1)
    lobes = 0.5 ** ((_HERTZ - nearest * hertz) / _SPACING) ** 2  # Close to the Hann window's.
    angles = 2 * np.pi * (nearest * turns + _OFFSETS)
    voiced = jnp.sqrt(clarity) * _VOICED_BAND
    harmonics = jnp.sqrt(voiced) * lobes * hertz / (2 * _SPACING)
    places = (state.place + 1 + jnp.arange(log_mel.shape[1])) % _NOISE_MELS
    noise = jnp.sqrt(1 - voiced) * jnp.asarray(_noise())[places]
    spectra = noise + harmonics * jnp.cos(angles) + 1j * (harmonics * jnp.sin(angles))
    return SourceState(hertz[:, -1:], turns[:, -1:], places[:, -1:]), spectra
