"""Resemblyzer's speaker embeddings."""

import functools
import importlib.resources
import tempfile
import warnings

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.loudness import normalize_loudness
from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import import_extra
from unistream_jax.torch_models.device import on_best_device


class Resemblyzer:
    name = "resemblyzer"

    def __init__(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It imports deprecated parts of SciPy and setuptools.
            self._library = import_extra("resemblyzer", "judges", "Speaker similarity")
        torch = import_extra("torch", "judges", self.name)
        # PyTorch no longer reads this old format in its safe mode. The file is part of the
        # installed package, and so is trusted as far as that package's code.
        bundled = importlib.resources.files(self._library) / "pretrained.pt"
        with bundled.open("rb") as old, tempfile.NamedTemporaryFile() as new:
            state = torch.load(old, map_location="cpu", weights_only=False)["model_state"]
            torch.save({"model_state": state}, new.name)
            load = functools.partial(
                self._library.VoiceEncoder, verbose=False, weights_fpath=new.name
            )
            self._encoder = on_best_device(torch, self.name, load)

    def embed(self, samples: Samples) -> Float[np.ndarray, " 256"]:
        """A unit vector, so that a dot product is the cosine similarity."""
        audio = resample(normalize_loudness(samples), SAMPLE_RATE, self._library.sampling_rate)
        with warnings.catch_warnings(category=RuntimeWarning, action="ignore"):  # On silence.
            return self._encoder.embed_utterance(self._library.preprocess_wav(audio))
