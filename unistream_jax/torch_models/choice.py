"""The interface of an ASR model for evaluation and labelling, and the model for a name."""

from collections.abc import Sequence
from typing import Protocol

from unistream_jax.audio.timebase import Samples
from unistream_jax.errors import UserError
from unistream_jax.torch_models.device import architectures
from unistream_jax.torch_models.wav2vec2 import Wav2Vec2
from unistream_jax.torch_models.whisper import Whisper


class Recognizer(Protocol):
    """An ASR model that transcribes whole clips. A language may be empty."""

    name: str

    def transcribe(self, clips: Sequence[Samples], languages: Sequence[str]) -> list[str]: ...


def open_recognizer(name: str) -> Whisper | Wav2Vec2:
    """Loads an ASR model by hub id or folder."""
    kinds = architectures(name)
    if "WhisperForConditionalGeneration" in kinds:
        return Whisper(name)
    if "Wav2Vec2ForCTC" in kinds:
        return Wav2Vec2(name)
    raise UserError(f"{name}: is neither Whisper nor a wav2vec2 CTC model")
