"""Loudness measures and gains. Only `AutomaticGain` is causal, so streaming ASR uses that."""

from collections.abc import Iterable

import numpy as np

from unistream_jax.audio.timebase import FRAME_SAMPLES, Samples, frame_count, in_pieces

TARGET_DBFS = -25.0
SPEECH_LEVEL = 0.07  # `speech_level` of speech at about that loudness.
_WINDOW, _SUSTAINED_WINDOWS = 480, 5  # A window lasts 20 ms.
# The RMS to which the loudest window is raised, and above which the quietest is not.
_LOUD_LEVEL, _NOISE_LEVEL = 10 ** (-24 / 20), 10 ** (-50 / 20)
_DIGITAL_SILENCE, _CREST_FACTOR, _FAINT_GAIN = 1e-9, 10, 10


def rms(samples: Samples) -> float:
    """Returns the root mean square."""
    return float(np.sqrt(np.mean(np.square(samples))))


def speech_level(blocks: Iterable[Samples]) -> float:
    """Returns the frames' mean RMS, each weighted by itself, so that silence does not count."""
    total = weight = 0.0
    for piece in in_pieces(blocks, 64 * FRAME_SAMPLES):
        frames = np.zeros((frame_count(len(piece)), FRAME_SAMPLES))
        frames.ravel()[: len(piece)] = piece
        power = np.vecdot(frames, frames) / FRAME_SAMPLES
        total, weight = total + power.sum(), weight + np.sqrt(power).sum()
    return float(np.float32(total / weight)) if weight else 0.0


def speech_gain(level: float) -> np.float32:
    """Returns the gain that brings audio of this level to `SPEECH_LEVEL`."""
    return np.float32(SPEECH_LEVEL / max(level, 1e-6))


def normalize_loudness(samples: Samples) -> Samples:
    """Scales to -25 dBFS, or less where that would clip."""
    scaled = samples * np.float32(10 ** (TARGET_DBFS / 20) / (rms(samples) + 1e-6))
    peak = np.abs(scaled).max()
    return scaled / (peak + 1e-6) if peak > 1 else scaled


class AutomaticGain:
    """Turns a quiet stream up to a level that models are trained on, and leaves others as they are.

    A block's gain depends on that block and the ones before it. Steady noise stays faint.
    """

    def __init__(self) -> None:
        self._loudest, self._quietest = np.zeros(_SUSTAINED_WINDOWS), np.inf

    def __call__(self, block: Samples) -> Samples:
        return block * self.gain(block)

    def gain(self, block: Samples) -> np.float32:
        """Returns the next block's gain, and remembers its level."""
        levels = block[: len(block) - len(block) % _WINDOW].reshape(-1, _WINDOW).std(axis=1)
        levels = levels[levels > _DIGITAL_SILENCE]
        self._loudest = np.sort(np.append(self._loudest, levels))[-_SUSTAINED_WINDOWS:]
        self._quietest = levels.min(initial=self._quietest)
        # A click holds the gain down in its own block only. Speech does so for good.
        peak = np.abs(block).max(initial=_DIGITAL_SILENCE) / _CREST_FACTOR
        level = max(self._loudest[0], levels.max(initial=0), peak)
        return np.float32(max(1, min(_LOUD_LEVEL / level, _NOISE_LEVEL / self._quietest)))


def audible(samples: Samples) -> Samples:
    """Turns up a clip that is too faint for 16 bits, and leaves any other as it is."""
    if samples.max(initial=0) > _CREST_FACTOR * _LOUD_LEVEL / _FAINT_GAIN:
        return samples
    return samples * gain if (gain := AutomaticGain().gain(samples)) >= _FAINT_GAIN else samples
