"""Finds word timestamps in an ASR decoder's cross-attention, by dynamic time warping."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from unistream_jax.labels.timing import Timing, Unaligned

_SMOOTHED_FRAMES = 7


class Attention(NamedTuple):
    """Step `i` predicts token `i`; the last step predicts the end."""

    weights: Float[np.ndarray, "heads steps frames"]
    word_tokens: list[int]
    score: float | None = None  # The tokens' mean probability, relative to the likeliest token's.


def align_by_attention(attention: Attention, frame_seconds: float) -> Timing:
    """A word lasts until the next one starts, so a pause joins the word before it."""
    weights = attention.weights
    steps, frames = weights.shape[1:]
    if steps > frames:
        raise Unaligned("the audio is too short for its transcript")
    scaled = (weights - weights.mean(1, keepdims=True)) / (weights.std(1, keepdims=True) + 1e-9)
    padded = np.pad(scaled, [(0, 0), (0, 0), (_SMOOTHED_FRAMES // 2,) * 2], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, _SMOOTHED_FRAMES, axis=-1)
    gains = np.median(windows, axis=-1).mean(axis=0).T
    # State 0 is the silence before the first word, which gains nothing.
    best = np.append(0, np.full(steps, -np.inf))
    entered = np.zeros((frames, steps + 1), bool)
    for frame, gain in enumerate(gains):
        entered[frame, 1:] = best[:-1] > best[1:]
        best[1:] = np.maximum(best[:-1], best[1:]) + gain
    state, starts = steps, np.zeros(steps)
    for frame in reversed(range(frames)):
        if entered[frame, state]:
            state -= 1
            starts[state] = frame * frame_seconds
    edges = starts[np.cumsum([0, *attention.word_tokens])]
    times = np.column_stack([edges[:-1], edges[1:]])
    return Timing(times, np.zeros(len(times), bool), attention.score)
