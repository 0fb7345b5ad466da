"""What scoring needs from a judge, and the judge that a name stands for."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float

from unistream_jax.audio.timebase import Samples
from unistream_jax.errors import UserError
from unistream_jax.torch_models.hub import architectures
from unistream_jax.torch_models.resemblyzer import Resemblyzer
from unistream_jax.torch_models.seed_similarity import SeedSimilarity
from unistream_jax.torch_models.wav2vec2 import Wav2Vec2
from unistream_jax.torch_models.wavlm import WavLM
from unistream_jax.torch_models.whisper import Whisper


class Recognizer(Protocol):
    name: str

    def transcribe(self, clips: Sequence[Samples], languages: Sequence[str]) -> list[str]: ...


class SpeakerJudge(Protocol):
    name: str

    def embed(self, samples: Samples) -> Float[np.ndarray, " speaker"]: ...


def open_recognizer(name: str) -> Whisper | Wav2Vec2:
    kinds = architectures(name)
    if "WhisperForConditionalGeneration" in kinds:
        return Whisper(name)
    if "Wav2Vec2ForCTC" in kinds:
        return Wav2Vec2(name)
    raise UserError(f"{name}: is neither Whisper nor a wav2vec2 CTC model")


def open_speaker_judge(name: str) -> SpeakerJudge:
    if name == SeedSimilarity.name:
        return SeedSimilarity()
    if name == Resemblyzer.name:
        return Resemblyzer()
    if "WavLMForXVector" not in architectures(name):
        raise UserError(f"{name}: is no WavLM speaker model, such as microsoft/wavlm-base-plus-sv")
    return WavLM(name)
