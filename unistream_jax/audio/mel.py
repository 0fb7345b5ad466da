"""Mel filters and frames. Each function takes NumPy or JAX arrays and returns the same kind.

librosa makes the filters. Loading it takes half a second, so those that the package uses are stored
in `mel_filters.npz`, which `python -m unistream_jax.audio.mel` writes anew.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Complex, Float
from numpy.lib.stride_tricks import sliding_window_view

from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE, Samples

HOP = 320
OVERLAP = 3
WINDOW = OVERLAP * HOP
HISTORY = WINDOW - HOP
MEL_BINS = 80
MEL_RATE = SAMPLE_RATE / HOP
MELS_PER_FRAME = FRAME_SAMPLES // HOP
MELS_PER_TOKEN = 3
TOKEN_SAMPLES = MELS_PER_TOKEN * HOP
TOKEN_RATE = SAMPLE_RATE / TOKEN_SAMPLES
TOKEN_VALUES = MELS_PER_TOKEN * MEL_BINS
BATCH_MELS = 4096 * MELS_PER_TOKEN  # The mel frames that are tokenized at once.
TYPICAL_LOG_MEL = 1.3
_FLOOR = 3e-5  # About 90 dB below a full-scale sine.

# A Hann window, scaled so that a full-scale sine has magnitude 1.
TAPER = (np.sin(np.pi * np.arange(WINDOW) / WINDOW) ** 2 * 4 / WINDOW).astype(np.float32)

Speech = Float[Any, "rows frames values"]  # A frame holds `HOP` samples or `MEL_BINS` log-mel bins.
_TABLE = Path(__file__).with_name("mel_filters.npz")


def librosa_table(*windows: int) -> dict[str, np.ndarray]:
    """Computes what `mel_edges` returns, and what `mel_triangles` returns for these windows."""
    import librosa  # Late: it loads Numba and SciPy.

    mel = functools.partial(librosa.filters.mel, sr=SAMPLE_RATE, n_mels=MEL_BINS, norm=None)
    edges = librosa.mel_frequencies(MEL_BINS + 2, fmax=SAMPLE_RATE / 2)
    return {"edges": edges} | {str(n): mel(n_fft=n, dtype=np.float64).T.copy() for n in windows}


@functools.cache
def _stored_table() -> dict[str, np.ndarray]:
    with np.load(_TABLE) as table:
        return dict(table)


def mel_edges() -> Float[np.ndarray, " edges"]:
    """Returns the band edges in Hz, on Slaney's scale. Bin `i` peaks at edge `i + 1`."""
    return _stored_table()["edges"]


def mel_triangles(window: int) -> Float[np.ndarray, "frequencies bins"]:
    """Returns the triangular filters of height 1 for an FFT of this size."""
    return (_stored_table() if str(window) in _stored_table() else librosa_table(window))[
        str(window)
    ]


@functools.cache
def mel_filters() -> Float[np.ndarray, "frequencies bins"]:
    """Returns the filters of the models' own mel frames. Each sums to 1."""
    filters = mel_triangles(WINDOW)
    return (filters / filters.sum(axis=0)).astype(np.float32)


def exact_product(
    x: Float[Any, "*batch inputs"], matrix: Float[Any, "inputs outputs"]
) -> Float[Any, "*batch outputs"]:
    """Multiplies in fp32. By default a GPU rounds the factors to TF32, and a TPU to bf16."""
    xp = x.__array_namespace__()
    return x @ matrix if xp is np else xp.matmul(x, matrix, precision="highest")


def spectrum(signal: Float[Any, "*batch samples"]) -> Complex[Any, "*batch mels frequencies"]:
    """Returns one causal spectrum per hop. The first `HISTORY` samples are only context."""
    xp = signal.__array_namespace__()
    hops = signal.reshape(*signal.shape[:-1], -1, HOP)
    count = hops.shape[-2] - OVERLAP + 1
    windows = xp.concatenate([hops[..., i : i + count, :] for i in range(OVERLAP)], axis=-1)
    return xp.fft.rfft(windows * TAPER)


def mel_magnitudes(signal: Float[Any, "*batch samples"]) -> Float[Any, "*batch mels bins"]:
    """Returns one causal mel frame per hop. The first `HISTORY` samples are only context."""
    return exact_product(abs(spectrum(signal)), mel_filters())


def clip_mel_magnitudes(samples: Samples) -> Float[np.ndarray, "mels bins"]:
    """Returns the mel frames of a whole clip, which is padded to whole latent frames."""
    return mel_magnitudes(np.pad(samples, (HISTORY, -len(samples) % FRAME_SAMPLES)))


def compress(magnitudes: Float[Any, "*batch bins"]) -> Float[Any, "*batch bins"]:
    """Returns log-mel frames, which are 0 for silence and about 3.5 at the peaks of speech."""
    return 0.5 * magnitudes.__array_namespace__().log(1 + magnitudes / _FLOOR)


def expand(log_mel: Float[Any, "*batch bins"]) -> Float[Any, "*batch bins"]:
    """Inverts `compress`, within the range that audio can hold."""
    xp = log_mel.__array_namespace__()
    return _FLOOR * (xp.exp(2 * xp.clip(log_mel, 0, 5.2)) - 1)


def token_count(samples: int) -> int:
    """Returns the number of 25 Hz tokens that cover these samples."""
    return -(-samples // TOKEN_SAMPLES)


def token_bucket(mels: int) -> int:
    """Returns the length that a clip is padded to, so that only each power of 2 compiles."""
    return MELS_PER_TOKEN * max(64, 1 << ((mels - 1) // MELS_PER_TOKEN).bit_length())


def stft(
    audio: Float[Any, "batch samples"], window: int, hop: int
) -> Complex[Any, "batch frames frequencies"]:
    """Returns centred Hann-window spectra in fp32, of audio that is mirrored at both ends."""
    xp = audio.__array_namespace__()
    count, spans, side = audio.shape[1] // hop, -(-window // hop), (window - hop) // 2
    padded = xp.pad(audio.astype(xp.float32), ((0, 0), (side, side)), "reflect")
    # This slices, since a gather's gradient would be a slow scatter.
    padded = xp.pad(padded, ((0, 0), (0, hop)))[:, : (count + spans - 1) * hop]
    hops = padded.reshape(len(audio), -1, hop)
    frames = xp.concatenate([hops[:, i : i + count] for i in range(spans)], axis=-1)
    return xp.fft.rfft(frames[..., :window] * np.hanning(window + 1)[:-1].astype(np.float32))


def ln_mel(
    audio: Float[Any, "batch samples"], window: int, hop: int
) -> Float[Any, "batch frames bins"]:
    """Returns HiFi-GAN's mel frames: equal-area filters, and the natural log floored at 1e-5."""
    xp, spectra, edges = audio.__array_namespace__(), stft(audio, window, hop), mel_edges()
    filters = (mel_triangles(window) * 2 / (edges[2:] - edges[:-2])).astype(np.float32)
    magnitudes = xp.sqrt(spectra.real**2 + spectra.imag**2 + 1e-9)
    return xp.log(xp.maximum(exact_product(magnitudes, filters), 1e-5))


_BAND_BINS = 16
_PIECE_MELS = 96  # Their windows and spectra stay in a core's own cache.


@functools.cache
def _bands() -> list[tuple[slice, slice, Float[np.ndarray, "frequencies bins"]]]:
    """The filters are zero but near their diagonal, so a few bins at a time skip most products."""
    bands = []
    for first in range(0, MEL_BINS, _BAND_BINS):
        bins = slice(first, first + _BAND_BINS)
        used = np.flatnonzero(mel_filters()[:, bins].any(axis=1))
        frequencies = slice(used[0], used[-1] + 1)
        bands.append((frequencies, bins, WINDOW * mel_filters()[frequencies, bins]))
    return bands


def fast_mel_magnitudes(signal: Samples) -> Float[np.ndarray, "mels bins"]:
    """Returns `mel_magnitudes` up to rounding, faster. The first `HISTORY` samples are context."""
    windows = sliding_window_view(signal, WINDOW)[::HOP]
    mel = np.empty((len(windows), MEL_BINS), np.float32)
    for start in range(0, len(windows), _PIECE_MELS):
        piece = slice(start, start + _PIECE_MELS)
        # Without a norm NumPy works in fp64. The filters undo this one's division.
        magnitudes = abs(np.fft.rfft(windows[piece] * TAPER, norm="forward"))
        for frequencies, bins, filters in _bands():
            np.matmul(magnitudes[:, frequencies], filters, out=mel[piece, bins])
    return mel


if __name__ == "__main__":
    np.savez_compressed(_TABLE, allow_pickle=False, **librosa_table(256, 512, WINDOW, 1024))
