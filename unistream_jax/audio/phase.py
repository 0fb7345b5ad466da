"""Streaming phase reconstruction: fast Griffin-Lim that continues the audio already sent.

It starts from a voice's source, harmonics and noise, and fits only the mel bands. From random
phases and a fixed spectrum it would need eight times the rounds, and would still sound hoarse.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from unistream_jax.audio import mel
from unistream_jax.audio.harmonics import MIDDLE_HERTZ, find_pitch
from unistream_jax.audio.mel import HISTORY, HOP, MEL_BINS, MELS_PER_FRAME, OVERLAP, TAPER, WINDOW
from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE

# The newest spectra have no right-hand neighbours yet, so they are refined again in the next step.
_HELD_SPECTRA = 2
DELAY = HISTORY + _HELD_SPECTRA * HOP
ROUNDS = 8
_MOMENTUM = 0.9
_OVERLAP_GAIN = float(np.sum(TAPER**2) / HOP)

_SPACING = SAMPLE_RATE / WINDOW
_HERTZ = np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE).astype(np.float32)
_VOICED_BAND = 1 / (1 + (_HERTZ / 4000) ** 4)  # Above it, even vowels are mostly breath.
# Phases in turns: to the window's middle, and a chirp, without which a period would be one click.
_OFFSETS = (np.arange(len(_HERTZ)) / 2 % 1 + np.sqrt(_HERTZ / 1000)).astype(np.float32)
_UNVOICED = 0.1  # The voicing below which a frame has no pitch.
_NOISE_MELS = 97  # It repeats after 1.3 s.

Spectra = Complex[Array, "batch mels frequencies"]


class SourceState(NamedTuple):
    """The excitation at the last mel frame."""

    hertz: Float[Array, "batch 1 1"]
    turns: Float[Array, "batch 1 1"]  # The fundamental's phase.
    place: Int[Array, "batch 1"]  # In the noise.


class PhaseState(NamedTuple):
    """What the reconstruction carries from one step to the next."""

    held: Spectra
    held_bands: Float[Array, "batch held bins"]
    overhang: Float[Array, "batch history"]  # What finished spectra add to the samples to come.
    source: SourceState


def silent_state(batch: int) -> PhaseState:
    """Returns the state at the start of a stream."""
    shape = (batch, 1, 1)
    return PhaseState(
        jnp.zeros((batch, _HELD_SPECTRA, WINDOW // 2 + 1), jnp.complex64),
        jnp.zeros((batch, _HELD_SPECTRA, MEL_BINS)),
        jnp.zeros((batch, HISTORY)),
        SourceState(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros((batch, 1), jnp.int32)),
    )


@functools.cache
def _noise() -> Complex[np.ndarray, "mels frequencies"]:
    samples = np.random.default_rng(0).normal(size=_NOISE_MELS * HOP)
    spectra = mel.spectrum(np.pad(samples, (HISTORY, 0), "wrap"))
    return (spectra / np.abs(spectra).mean()).astype(np.complex64)


def _source_spectra(
    state: SourceState, log_mel: Float[Array, "batch mels bins"]
) -> tuple[SourceState, Spectra]:
    """Returns the excitation, harmonics and noise, with a flat envelope and continuous phases."""
    octaves, voicing = find_pitch(log_mel)
    hertz = MIDDLE_HERTZ * 2**octaves
    between = (hertz + jnp.concatenate([state.hertz, hertz[:, :-1]], axis=1)) / 2
    # The phase starts afresh without a clear pitch, or rounding errors would pile up for ever.
    continues, turn, each = voicing > _UNVOICED, state.turns, []
    for n in range(log_mel.shape[1]):
        turn = (turn + between[:, n, None] / mel.MEL_RATE) % 1 * continues[:, n, None]
        each.append(turn)
    turns = jnp.concatenate(each, axis=1)
    nearest = jnp.maximum(jnp.round(_HERTZ / hertz), 1)
    lobes = 0.5 ** ((_HERTZ - nearest * hertz) / _SPACING) ** 2  # Close to the Hann window's.
    angles = 2 * np.pi * (nearest * turns + _OFFSETS)
    voiced = jnp.sqrt(voicing) * _VOICED_BAND
    harmonics = jnp.sqrt(voiced) * lobes * hertz / (2 * _SPACING)
    places = (state.place + 1 + jnp.arange(log_mel.shape[1])) % _NOISE_MELS
    noise = jnp.sqrt(1 - voiced) * jnp.asarray(_noise())[places]
    spectra = noise + harmonics * jnp.cos(angles) + 1j * (harmonics * jnp.sin(angles))
    return SourceState(hertz[:, -1:], turns[:, -1:], places[:, -1:]), spectra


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
    new_bands, (source, new) = mel.expand(log_mel), _source_spectra(state.source, log_mel)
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
    """Returns audio for whole latent frames, `DELAY` samples late. `remainder` gives the rest."""
    batch = len(log_mel)
    frames = log_mel.astype(jnp.float32).reshape(batch, -1, MELS_PER_FRAME, MEL_BINS)
    step = functools.partial(_reconstruct_frame, rounds=rounds)
    state, audio = jax.lax.scan(step, state, frames.swapaxes(0, 1))
    return state, audio.swapaxes(0, 1).reshape(batch, -1)


def remainder(state: PhaseState) -> Float[Array, "batch delay"]:
    """Returns the last `DELAY` samples of a stream."""
    return _overlap_add(state.held, state.overhang)
