"""A wav2vec2 character CTC model, as an aligner's scores and as a recogniser."""

import itertools

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import import_extra
from unistream_jax.judges.hub import pretrained

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
_RATE, _HOP, _RECEPTIVE_FIELD = 16_000, 320, 400
# Attention costs the square of the length, so long audio goes through in overlapping windows.
_WINDOW_FRAMES, _CONTEXT_FRAMES = 1500, 100


class Wav2Vec2:
    """`alphabet` lists the model's symbols by index; "|" separates words."""

    frame_seconds = _HOP / _RATE

    def __init__(self, name: str = DEFAULT_MODEL) -> None:
        self._torch, self.name = import_extra("torch", "judges", name), name
        self._model = model = pretrained("Wav2Vec2ForCTC", name)
        vocabulary = pretrained("Wav2Vec2CTCTokenizer", name).get_vocab()
        self.alphabet: list[str] = sorted(vocabulary, key=vocabulary.get)
        self.blank: int = model.config.pad_token_id

    def log_probs(self, samples: Samples) -> Float[np.ndarray, "frames symbols"]:
        audio = resample(samples, SAMPLE_RATE, _RATE)
        audio = np.pad(audio, (0, max(0, _RECEPTIVE_FIELD - len(audio))))
        audio = (audio - audio.mean()) / np.sqrt(audio.var() + 1e-7)
        windows = []
        for first in range(0, (len(audio) - _RECEPTIVE_FIELD) // _HOP + 1, _WINDOW_FRAMES):
            left = min(first, _CONTEXT_FRAMES)
            piece = audio[(first - left) * _HOP : (first + _WINDOW_FRAMES + _CONTEXT_FRAMES) * _HOP]
            with self._torch.inference_mode():
                logits = self._model(
                    self._torch.from_numpy(piece)[None].to(self._model.device)
                ).logits
            windows.append(logits[0, left : left + _WINDOW_FRAMES].log_softmax(-1).cpu().numpy())
        return np.concatenate(windows)

    def transcribe(self, samples: Samples, language: str = "") -> str:
        best = (symbol for symbol, _ in itertools.groupby(self.log_probs(samples).argmax(-1)))
        letters = "".join(self.alphabet[s] for s in best if len(self.alphabet[s]) == 1)
        return " ".join(letters.replace("|", " ").lower().split())
