"""An ASR model for the toy corpus of hummed words. It has no weights."""

import itertools
from collections.abc import Sequence

import numpy as np

from unistream_jax.audio.mel import clip_mel_magnitudes, mel_edges
from unistream_jax.audio.timebase import Samples
from unistream_jax.corpus.readers.tones import resonances

_STEADY_FRAMES = 8


class HumJudge:
    """A word is a resonance that holds for a tenth of a second."""

    name = "hums"

    def transcribe(self, clips: Sequence[Samples], languages: Sequence[str]) -> list[str]:
        return list(map(self.hear, clips, languages))

    def hear(self, samples: Samples, language: str = "") -> str:
        mel, words = clip_mel_magnitudes(samples), resonances(language)
        bands = [np.abs(mel_edges()[1:-1] - hertz) < 200 for hertz in words.values()]
        levels = np.stack([mel[:, band].max(axis=1) for band in bands], axis=1)
        loud = levels.max(axis=1) > 0.2 * levels.max()
        runs = itertools.groupby(np.where(loud, levels.argmax(axis=1), -1))
        held = (index for index, run in runs if index >= 0 and len([*run]) >= _STEADY_FRAMES)
        return " ".join([*words][index] for index in held)
