"""Causal mel frames. Each function takes NumPy or JAX arrays and returns the same kind."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Complex, Float

from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE, Samples

HOP = 320
OVERLAP = 3
WINDOW = OVERLAP * HOP
HISTORY = WINDOW - HOP
MEL_BINS = 80
MEL_RATE = SAMPLE_RATE / HOP
MELS_PER_FRAME = FRAME_SAMPLES // HOP
TYPICAL_LOG_MEL = 1.3
_FLOOR = 3e-5  # About 90 dB below a full-scale sine.

# A Hann window, scaled so that a full-scale sine has magnitude 1.
TAPER = (np.sin(np.pi * np.arange(WINDOW) / WINDOW) ** 2 * 4 / WINDOW).astype(np.float32)


def mel_edges() -> Float[np.ndarray, " edges"]:
    """In Hz, on Slaney's scale up to 12 kHz. Bin `i` peaks at edge `i + 1`."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, MEL_BINS + 2)
    return np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))


def mel_triangles(window: int) -> Float[np.ndarray, "frequencies bins"]:
    edges, hertz = mel_edges(), np.fft.rfftfreq(window, 1 / SAMPLE_RATE)
    return np.stack([np.interp(hertz, edges[i : i + 3], [0, 1, 0]) for i in range(MEL_BINS)], 1)


@functools.cache
def mel_filters() -> Float[np.ndarray, "frequencies bins"]:
    """Each sums to 1."""
    filters = mel_triangles(WINDOW)
    return (filters / filters.sum(axis=0)).astype(np.float32)


def exact_product(
    x: Float[Any, "*batch inputs"], matrix: Float[Any, "inputs outputs"]
) -> Float[Any, "*batch outputs"]:
    """In real fp32. By default a GPU rounds the factors to TF32, and a TPU to bf16."""
    xp = x.__array_namespace__()
    return x @ matrix if xp is np else xp.matmul(x, matrix, precision="highest")


def spectrum(signal: Float[Any, "*batch samples"]) -> Complex[Any, "*batch mels frequencies"]:
    """One spectrum per hop. The first `HISTORY` samples are only context."""
    xp = signal.__array_namespace__()
    hops = signal.reshape(*signal.shape[:-1], -1, HOP)
    count = hops.shape[-2] - OVERLAP + 1
    windows = xp.concatenate([hops[..., i : i + count, :] for i in range(OVERLAP)], axis=-1)
    return xp.fft.rfft(windows * TAPER)


def mel_magnitudes(signal: Float[Any, "*batch samples"]) -> Float[Any, "*batch mels bins"]:
    """The first `HISTORY` samples are only context."""
    return exact_product(abs(spectrum(signal)), mel_filters())


def clip_mel_magnitudes(samples: Samples) -> Float[np.ndarray, "mels bins"]:
    """A whole clip from silence on, padded to whole latent frames."""
    return mel_magnitudes(np.pad(samples, (HISTORY, -len(samples) % FRAME_SAMPLES)))


def compress(magnitudes: Float[Any, "*batch bins"]) -> Float[Any, "*batch bins"]:
    """Log-mel: 0 for silence, about 3.5 at the peaks of speech."""
    return 0.5 * magnitudes.__array_namespace__().log(1 + magnitudes / _FLOOR)


def expand(log_mel: Float[Any, "*batch bins"]) -> Float[Any, "*batch bins"]:
    """The inverse of `compress`, limited to what audio can hold."""
    xp = log_mel.__array_namespace__()
    return _FLOOR * (xp.exp(2 * xp.clip(log_mel, 0, 5.2)) - 1)


MELS_PER_TOKEN = 3
TOKEN_SAMPLES = MELS_PER_TOKEN * HOP
TOKEN_RATE = SAMPLE_RATE / TOKEN_SAMPLES
TOKEN_VALUES = MELS_PER_TOKEN * MEL_BINS
BATCH_MELS = 4096 * MELS_PER_TOKEN


def token_count(samples: int) -> int:
    return -(-samples // TOKEN_SAMPLES)


def token_bucket(mels: int) -> int:
    """The length that a clip is padded to, so that only each power of 2 compiles."""
    return MELS_PER_TOKEN * max(64, 1 << ((mels - 1) // MELS_PER_TOKEN).bit_length())
