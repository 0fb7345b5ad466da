"""Scores of audio against its original. Each gives None for a clip that it cannot score."""

import warnings

import numpy as np
from jaxtyping import Bool

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import import_extra

_RATE = 16_000
_PESQ_SECONDS = 15  # Its C code overruns a buffer on minutes of speech, and ends the process.
_STOI_SECONDS = 0.4


def stoi(original: Samples, output: Samples) -> float | None:
    """Returns the short-time objective intelligibility, from 0 to 1."""
    library = import_extra("pystoi", "judges", "STOI")
    if len(original) < _STOI_SECONDS * SAMPLE_RATE or not original.any():
        return None
    with warnings.catch_warnings(category=RuntimeWarning, action="error"):
        try:
            return float(library.stoi(original, output, SAMPLE_RATE))
        except RuntimeWarning:  # Too little speech, for which it would answer 1e-5.
            return None


def pesq(original: Samples, output: Samples) -> float | None:
    """Returns wide-band PESQ. A long clip gets the mean of its parts."""
    library = import_extra("pesq", "pesq", "PESQ")
    count, scores = len(original) // (_PESQ_SECONDS * SAMPLE_RATE) + 1, []
    parts = (np.array_split(resample(x, SAMPLE_RATE, _RATE), count) for x in (original, output))
    for one, other in zip(*parts, strict=True):
        if one.any() and other.any():
            scores.append(library.pesq(_RATE, one, other, "wb", library.PesqError.RETURN_VALUES))
    scores = [score for score in scores if score > 0]  # The rest are error codes, or NaN.
    return float(np.mean(scores)) if scores else None


def voicing_f1(original: Samples, output: Samples) -> float | None:
    """Returns the V/UV F1 score by pYIN, every 10 ms, with voiced as the positive class."""
    real, found = _voiced(original), _voiced(output)
    return 2 * float((real & found).sum() / (real.sum() + found.sum())) if real.any() else None


def _voiced(samples: Samples) -> Bool[np.ndarray, " frames"]:
    import librosa  # Late: it loads slowly.

    audio = resample(samples, SAMPLE_RATE, _RATE)
    voiced = librosa.pyin(audio, fmin=50, fmax=550, sr=_RATE, frame_length=1024, hop_length=160)[1]
    return voiced & (librosa.feature.rms(y=audio, frame_length=1024, hop_length=160)[0] > 1e-3)
