"""A faster `mel_magnitudes` for input pipelines, in NumPy and equal up to rounding."""

import functools

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from unistream_jax.audio.mel import HOP, MEL_BINS, TAPER, WINDOW, mel_filters
from unistream_jax.audio.timebase import Samples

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
