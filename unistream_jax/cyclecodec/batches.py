"""Changes the voice in log-mel frames, and keeps the words and the pitch."""

from dataclasses import dataclass

import numpy as np

from unistream_jax.audio.harmonics import smoothing
from unistream_jax.audio.mel import MEL_BINS, mel_edges
from unistream_jax.data.augment import Mel, smooth_curve
from unistream_jax.schema import require_range

_LOG_MEL_PER_DB = np.log(10) / 40


@dataclass(frozen=True)
class SpeakerPerturbation:
    """Each setting's default changes nothing."""

    formant_semitones: float = 0.0  # Up to this much higher or lower.
    colour_db: float = 0.0  # The spread of a smooth random equaliser.

    def __post_init__(self) -> None:
        require_range(self, 0, 24, "formant_semitones", "colour_db")

    def __call__(self, log_mel: Mel, rng: np.random.Generator) -> Mel:
        hertz, bins = mel_edges()[1:-1], np.arange(MEL_BINS)
        ratio = 2 ** (rng.uniform(-1, 1) * self.formant_semitones / 12)
        shift = np.maximum(1 - np.abs(bins[:, None] - np.interp(hertz * ratio, hertz, bins)), 0)
        change = log_mel @ (smoothing() @ (shift - np.eye(MEL_BINS))).astype(np.float32)
        colour = (self.colour_db * _LOG_MEL_PER_DB * smooth_curve(rng)).astype(np.float32)
        return np.maximum(log_mel + change + colour, 0) * log_mel.any(axis=1, keepdims=True)
