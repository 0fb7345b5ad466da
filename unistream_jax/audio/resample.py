"""Any audio as mono float samples at a wanted rate, whole or in chunks."""

import numpy as np
from numpy.typing import ArrayLike

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError

MIN_RATE, MAX_RATE = 4_000, 768_000
MAX_CHANNELS = 32
_MAX_PEAK = 100  # Beyond any overshoot: integer PCM that was cast and not scaled.


def to_mono(samples: ArrayLike) -> Samples:
    """Averages `[time, channels]` audio, and scales int16 or int32 PCM to -1..1."""
    array = np.asarray(samples)
    if array.dtype in (np.int16, np.int32):
        array = array / -float(np.iinfo(array.dtype).min)
    elif array.dtype.kind != "f":
        raise UserError(f"samples must be floats, int16 or int32, not {array.dtype}")
    if array.ndim == 2 and 0 < array.shape[1] <= MAX_CHANNELS:
        array = array.mean(axis=1)
    if array.ndim != 1:
        raise UserError(f"samples must have the shape [time] or [time, channels]: {array.shape}")
    if not np.isfinite(peak := np.abs(array).max(initial=0)):
        raise UserError("the audio holds NaN or infinite samples")
    if peak > _MAX_PEAK:
        raise UserError(f"float samples must lie in about -1..1, but these reach {peak:.0f}")
    return array.astype(np.float32, copy=False)


class Resampler:
    """Converts one stream's rate. The result does not depend on how the stream is cut."""

    def __init__(self, rate: int, target: int = SAMPLE_RATE) -> None:
        if not MIN_RATE <= rate <= MAX_RATE:
            raise UserError(f"a sample rate of {rate} Hz lies outside {MIN_RATE}..{MAX_RATE}")
        self.rate = rate
        self._stream = None
        if rate != target:
            import soxr  # Late: sessions at the model's own rate run without it.

            self._stream = soxr.ResampleStream(rate, target, 1, dtype="float32")

    def __call__(self, samples: Samples, last: bool = False) -> Samples:
        if self._stream is None:
            return samples
        return self._stream.resample_chunk(np.ascontiguousarray(samples), last=last)


def resample(samples: ArrayLike, rate: int, target: int = SAMPLE_RATE) -> Samples:
    """A whole clip as mono at `target` Hz."""
    return Resampler(rate, target)(to_mono(samples), last=True)
