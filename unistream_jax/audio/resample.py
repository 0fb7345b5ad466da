"""Turns any audio into mono float samples at a wanted rate, whole or in chunks."""

import itertools
import math

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError

MIN_RATE, MAX_RATE = 4_000, 768_000
MAX_CHANNELS = 32
_MAX_PEAK = 100  # Beyond any overshoot: integer PCM that was cast and not scaled.
# Each lower bit depth, and the seconds of sound that must fit in it. Silence in 32-bit audio may
# well fit in 24 bits, but not for this long.
_BIT_DEPTHS = ((16, 1), (24, 10))
_WINDOW_SECONDS, _MEMORY_SECONDS = 0.02, 2
_OPPOSITE = -0.7  # A correlation at which the mean of two channels has lost 8 dB.

Channels = Float[np.ndarray, "time channels"]
Integers = Int[np.ndarray, "time channels"]


class Resampler:
    """Converts one stream of floats, int16 or int32, shaped `[time]` or `[time, channels]`.

    The result does not depend on how the stream is cut. A chunk that is refused changes nothing.
    """

    def __init__(self, rate: int, target: int = SAMPLE_RATE) -> None:
        if not MIN_RATE <= rate <= MAX_RATE:
            raise UserError(f"a sample rate of {rate} Hz lies outside {MIN_RATE}..{MAX_RATE}")
        self.rate = rate
        self._start(np.zeros((0, 1), np.float32))
        self._stream = None
        if rate != target:
            import soxr  # Late: sessions at the model's own rate run without it.

            self._stream = soxr.ResampleStream(rate, target, 1, dtype="float32")

    def __call__(self, samples: ArrayLike, last: bool = False) -> Samples:
        array, pieces = _checked(samples), []
        if not len(array):
            array = self._empty
        elif (array.dtype, array.shape[1]) != (self._empty.dtype, self._empty.shape[1]):
            pieces.append(self._mono(self._empty, last=True))
            self._start(array)
        mono = np.concatenate([*pieces, self._mono(array, last)])
        return mono if self._stream is None else self._stream.resample_chunk(mono, last=last)

    def _start(self, array: np.ndarray) -> None:
        """Starts anew, for chunks with this one's type and channels."""
        self._empty, channels = array[:0].copy(), array.shape[1]
        self._scale, self._downmix = _Int32Scale(self.rate, channels), _Downmix(self.rate, channels)

    def _mono(self, array: np.ndarray, last: bool) -> Samples:
        return self._downmix(self._scale(array, last) if array.dtype == np.int32 else array, last)


def _checked(samples: ArrayLike) -> np.ndarray:
    """Returns the samples as `[time, channels]`, in float32 or int32."""
    array = np.asarray(samples)
    if array.dtype not in (np.int16, np.int32) and array.dtype.kind != "f":
        raise UserError(f"samples must be floats, int16 or int32, not {array.dtype}")
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or not 0 < array.shape[1] <= MAX_CHANNELS:
        raise UserError(f"samples must have the shape [time] or [time, channels]: {array.shape}")
    if array.dtype.kind == "i":
        return array if array.dtype == np.int32 else array * np.float32(2**-15)
    if not math.isfinite(peak := max(array.max(initial=0), -array.min(initial=0))):
        raise UserError("the audio holds NaN or infinite samples")
    if peak > _MAX_PEAK:
        raise UserError(f"float samples must lie in about -1..1, but these reach {peak:.0f}")
    return array.astype(np.float32, copy=False)


def resample(samples: ArrayLike, rate: int, target: int = SAMPLE_RATE) -> Samples:
    """Returns a whole clip as mono at `target` Hz."""
    return Resampler(rate, target)(samples, last=True)


class _Int32Scale:
    """Scales int32 to -1..1. It often holds 16-bit or 24-bit values that were never shifted.

    The start of the sound tells the width, and is held back until it does.
    """

    def __init__(self, rate: int, channels: int) -> None:
        self._rate, self._bits = rate, 0
        self._held = np.zeros((0, channels), np.int32)

    def __call__(self, values: Integers, last: bool) -> Channels:
        if not self._bits:
            values = np.concatenate([self._held, values])
            sound = values.any(axis=1)
            start = int(sound.argmax()) if sound.any() else len(values)
            self._bits = self._width(values[start:], last)
            values, self._held = np.split(values, [len(values) if self._bits else start])
        bits = np.full(len(values), self._bits or 32)
        if 0 < self._bits < 32 and len(values):  # A later value may still prove it wider.
            bits = np.maximum.accumulate(np.maximum(bits, _widths(values)))
            self._bits = int(bits[-1])
        return (values / 2.0 ** (bits[:, None] - 1)).astype(np.float32)

    def _width(self, sound: Integers, last: bool) -> int:
        """Returns the bit depth, or 0 while more samples are needed to tell."""
        for bits, seconds in _BIT_DEPTHS:
            start = sound[: int(seconds * self._rate)]
            if _widths(start).max(initial=0) <= bits:
                if len(start) < int(seconds * self._rate) and not last:
                    return 0
                return bits if (start & 0xFF).any() else 32  # Shifted values end in zeros.
        return 32


def _widths(values: Integers) -> Int[np.ndarray, " time"]:
    peaks = np.abs(values.astype(np.int64)).max(axis=1)
    return 16 + 8 * (peaks > 2**15) + 8 * (peaks > 2**23)


class _Downmix:
    """Averages the channels, after inverting those of opposite polarity, which would cancel.

    It holds back less than 20 ms.
    """

    def __init__(self, rate: int, channels: int) -> None:
        self._window = round(rate * _WINDOW_SECONDS)
        self._held = np.zeros((0, channels), np.float32)
        self._covariance = np.zeros((channels, channels))

    def __call__(self, samples: Channels, last: bool) -> Samples:
        if (channels := samples.shape[1]) == 1:
            return samples[:, 0]
        samples = np.concatenate([self._held, samples])
        ready, self._held = np.split(samples, [len(samples) - len(samples) % self._window])
        mixed = self._mixed(ready.reshape(-1, self._window, channels))
        if last and len(self._held):
            mixed, self._held = np.append(mixed, self._mixed(self._held[None])), self._held[:0]
        return mixed

    def _mixed(self, windows: Float[np.ndarray, "windows time channels"]) -> Samples:
        windows = np.ascontiguousarray(windows.transpose(0, 2, 1))
        centred = windows - windows.mean(axis=2, keepdims=True, dtype=np.float64)
        decay = 1 - _WINDOW_SECONDS / _MEMORY_SECONDS
        each = centred @ centred.transpose(0, 2, 1)
        sums = [*itertools.accumulate(each, lambda a, b: decay * a + b, initial=self._covariance)]
        self._covariance, covariance = sums[-1], np.array(sums)[1:]
        signs = np.zeros(windows.shape[:2], np.float32)
        for channel in range(windows.shape[1]):  # Each is compared with the sum of those before.
            cross = np.einsum("wi,wi->w", signs, covariance[:, channel])
            power = np.einsum("wi,wij,wj->w", signs, covariance, signs)
            limit = _OPPOSITE * np.sqrt(np.abs(power * covariance[:, channel, channel]))
            signs[:, channel] = np.where(cross < limit, -1, 1)
        return (windows * signs[:, :, None]).mean(axis=1).ravel()
