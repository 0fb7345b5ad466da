"""Merges several sources' word timestamps by an error-weighted mean, without the outliers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from unistream_jax.labels.timing import Timing, Unaligned

_OUTLIER_SECONDS = 0.1
_DISORDER_SECONDS = 0.1  # Less disorder than this is repaired.
_LEAST_ERROR = 0.002
_GUESS_WEIGHT = 1e-6


@dataclass(frozen=True)
class TimingErrorModel:
    """How far a source's timestamps lie from the true ones, in seconds at (starts, ends).

    Attributes:
        error: The mean absolute error, once the bias is removed.
        bias: The median by which its timestamps are late.
    """

    error: tuple[float, float] = (0.03, 0.03)
    bias: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def fitted(
        cls, found: Float[np.ndarray, "words 2"], true: Float[np.ndarray, "words 2"]
    ) -> Self:
        bias = np.median(found - true, axis=0)
        error = np.maximum(np.abs(found - true - bias).mean(axis=0), _LEAST_ERROR)
        return cls(*(tuple(np.round(x, 4).tolist()) for x in (error, bias)))


def merge(
    timings: Sequence[Timing], error_models: Sequence[TimingErrorModel], seconds: float
) -> Timing:
    """Returns the weighted mean of several sources' timestamps for one transcript.

    The weights are 1 / error². A timestamp far from the weighted median does not count.

    Args:
        timings: Each source's timestamps.
        error_models: Each source's error and bias.
        seconds: The length of the audio.

    Raises:
        Unaligned: The merged timestamps are out of order, or pass the end of the audio.
    """
    times = np.stack([t.times - x.bias for t, x in zip(timings, error_models, strict=True)])
    guessed = np.stack([timing.guessed for timing in timings])
    weights = np.array([model.error for model in error_models])[:, None] ** -2.0
    weights = weights * np.where(guessed, _GUESS_WEIGHT, 1)[..., None]
    # The median's weights are 1 / error, so two sources that agree can overrule a better one.
    distances = (np.abs(times[:, None] - times) * np.sqrt(weights)).sum(axis=1)
    median = np.take_along_axis(times, distances.argmin(axis=0)[None], axis=0)
    weights = weights * (np.abs(times - median) <= _OUTLIER_SECONDS)
    merged = (times * weights).sum(axis=0) / weights.sum(axis=0)
    scores = [timing.score for timing in timings if timing.score is not None]
    return Timing(_in_order(merged, seconds), guessed.min(axis=0), max(scores, default=None))


def _in_order(times: Float[np.ndarray, "words 2"], seconds: float) -> Float[np.ndarray, "words 2"]:
    """Words that overlap meet half-way."""
    middles = times.mean(axis=1)
    if (np.diff(middles) < -_DISORDER_SECONDS).any():
        raise Unaligned("its timestamps are out of order")
    if middles[-1] > seconds + _DISORDER_SECONDS:
        raise Unaligned("its timestamps pass the end of its audio")
    edges = times.ravel()
    rising, falling = np.maximum.accumulate(edges), np.minimum.accumulate(edges[::-1])[::-1]
    return np.clip((rising + falling) / 2, 0, seconds).reshape(-1, 2)
