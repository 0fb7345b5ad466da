"""Turns a recording into a voice prompt."""

from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import FRAME_SAMPLES, SAMPLE_RATE, Samples
from unistream_jax.errors import UserError

Voice = str | PathLike[str] | tuple[ArrayLike, int]

MIN_SECONDS, MAX_SECONDS = 0.3, 3600
_SILENT_PEAK = 1e-3
_LEAD_SAMPLES = SAMPLE_RATE // 20


def voice_prompt(voice: Voice, max_frames: int) -> Samples:
    """The recording from where its sound starts, at -25 dBFS, cut to `max_frames`."""
    if isinstance(voice, str | PathLike):
        from unistream_jax.audio.files import read_audio  # Late: arrays need no soundfile.

        origin, samples = str(voice), read_audio(Path(voice), MAX_SECONDS)
    elif isinstance(voice, tuple) and len(voice) == 2:
        origin, samples = "the voice prompt", resample(*voice)
    else:
        raise UserError("a voice is an audio file's name, or a pair (samples, rate)")
    peak = np.abs(samples).max(initial=0)
    if peak < _SILENT_PEAK:
        raise UserError(f"{origin}: is silent, so it cannot serve as a voice")
    loud = np.abs(samples) > 0.05 * peak
    first, stop = int(loud.argmax()), len(loud) - int(loud[::-1].argmax())
    if stop - first < MIN_SECONDS * SAMPLE_RATE:
        raise UserError(f"{origin}: has under {MIN_SECONDS} s of sound, too little for a voice")
    sound = samples[max(first - _LEAD_SAMPLES, 0) : stop + _LEAD_SAMPLES]
    return normalize_loudness(sound)[: max_frames * FRAME_SAMPLES]
