"""Resemblyzer's speaker embeddings."""

import warnings

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import import_extra


class Resemblyzer:
    name = "resemblyzer"

    def __init__(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It imports deprecated parts of SciPy and setuptools.
            self._library = import_extra("resemblyzer", "judges", "Speaker similarity")
        self._encoder = self._library.VoiceEncoder(verbose=False)

    def embed(self, samples: Samples) -> Float[np.ndarray, " 256"]:
        """A unit vector, so that a dot product is the cosine similarity."""
        audio = resample(normalize_loudness(samples), SAMPLE_RATE, self._library.sampling_rate)
        with warnings.catch_warnings(category=RuntimeWarning, action="ignore"):  # On silence.
            return self._encoder.embed_utterance(self._library.preprocess_wav(audio))
