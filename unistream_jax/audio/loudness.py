"""Whole-clip loudness. It is not causal, so only voice prompts and TTS targets use it."""

import numpy as np

from unistream_jax.audio.timebase import Samples

TARGET_DBFS = -25.0


def rms(samples: Samples) -> float:
    return float(np.sqrt(np.mean(np.square(samples))))


def normalize_loudness(samples: Samples) -> Samples:
    """Scales to -25 dBFS, or less where that would clip."""
    scaled = samples * np.float32(10 ** (TARGET_DBFS / 20) / (rms(samples) + 1e-6))
    peak = np.abs(scaled).max()
    return scaled / (peak + 1e-6) if peak > 1 else scaled
