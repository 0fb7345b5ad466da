"""A WavLM speaker verification model's embeddings."""

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.torch_models.hub import pretrained

_RATE = 16_000
_SHORTEST, _LONGEST = _RATE // 2, 30 * _RATE  # Attention costs the square of the length.


class WavLM:
    def __init__(self, name: str) -> None:
        self.name = name
        self._model = pretrained("WavLMForXVector", name)
        self._features = pretrained("Wav2Vec2FeatureExtractor", name)

    def embed(self, samples: Samples) -> Float[np.ndarray, " speaker"]:
        """A unit vector, of the first 30 s."""
        audio = resample(samples, SAMPLE_RATE, _RATE)[:_LONGEST]
        audio = np.pad(audio, (0, max(0, _SHORTEST - len(audio))))
        values = self._features(audio, sampling_rate=_RATE, return_tensors="pt").input_values
        vector = self._model(values.to(self._model.device)).embeddings[0].cpu().numpy()
        return vector / np.linalg.norm(vector)
