"""A wav2vec2 character CTC model, as an aligner's scores and as a recogniser."""

import itertools

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError, first_line, import_extra

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
_RATE, _HOP, _RECEPTIVE_FIELD = 16_000, 320, 400
# Attention costs the square of the length, so long audio goes through in overlapping windows.
_WINDOW_FRAMES, _CONTEXT_FRAMES = 1500, 100


class Wav2Vec2:
    """`alphabet` lists the model's symbols by index; "|" separates words."""

    frame_seconds = _HOP / _RATE

    def __init__(self, name: str = DEFAULT_MODEL) -> None:
        self._torch = import_extra("torch", "judges", name)
        transformers = import_extra("transformers", "judges", name)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            model = transformers.Wav2Vec2ForCTC.from_pretrained(name, use_safetensors=True)
            vocabulary = transformers.Wav2Vec2CTCTokenizer.from_pretrained(name).get_vocab()
        except (OSError, ValueError) as error:
            raise UserError(f"{name}: cannot be loaded ({first_line(error)})") from None
        self.name = name
        self._device = "cuda" if self._torch.cuda.is_available() else "cpu"
        self._model = model.eval().to(self._device)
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
                logits = self._model(self._torch.from_numpy(piece)[None].to(self._device)).logits
            windows.append(logits[0, left : left + _WINDOW_FRAMES].log_softmax(-1).cpu().numpy())
        return np.concatenate(windows)

    def transcribe(self, samples: Samples) -> str:
        best = (symbol for symbol, _ in itertools.groupby(self.log_probs(samples).argmax(-1)))
        letters = "".join(self.alphabet[s] for s in best if len(self.alphabet[s]) == 1)
        return " ".join(letters.replace("|", " ").lower().split())
