"""Whisper, as a recogniser."""

import numpy as np

from unistream_jax.audio.resample import resample
from unistream_jax.audio.timebase import SAMPLE_RATE, Samples
from unistream_jax.errors import UserError, import_extra
from unistream_jax.judges.hub import pretrained

_RATE, _WINDOW_SECONDS = 16_000, 30
_TOKENS_PER_SECOND = 14  # Twice the fastest speech. It bounds a loop.


class Whisper:
    """Greedy. Audio over 30 s is cut into equal parts."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._model = pretrained("WhisperForConditionalGeneration", name)
        self._processor = pretrained("WhisperProcessor", name)

    def transcribe(self, samples: Samples, language: str = "") -> str:
        """Without a language, Whisper guesses it."""
        options, settings = {}, self._model.generation_config
        if getattr(settings, "is_multilingual", False):
            code = language.partition("-")[0]
            if code and f"<|{code}|>" not in settings.lang_to_id:
                raise UserError(f"{self.name}: does not know the language '{language}'")
            options = {"task": "transcribe", "language": code or None}
        audio, texts = resample(samples, SAMPLE_RATE, _RATE), []
        for part in np.array_split(audio, len(audio) // (_WINDOW_SECONDS * _RATE) + 1):
            features = self._processor(part, sampling_rate=_RATE, return_tensors="pt")
            limit = 10 + _TOKENS_PER_SECOND * len(part) // _RATE
            tokens = self._model.generate(
                features.input_features.to(self._model.device), max_new_tokens=limit, **options
            )
            texts += self._processor.batch_decode(tokens, skip_special_tokens=True)
        return " ".join(" ".join(texts).split())

    def standardize(self, text: str, language: str = "") -> str:
        """Whisper writes digits and either Chinese script, so both texts are given one form."""
        if language.startswith("zh"):
            return import_extra("opencc", "judges", "Chinese").OpenCC("t2s").convert(text)
        if language.partition("-")[0] in ("", "en"):
            return self._processor.tokenizer.normalize(text)
        return text
