"""The parts of a CycleCodec model folder."""

from dataclasses import dataclass

from unistream_jax.cyclecodec.model import CodecConfig
from unistream_jax.speech.vocoder import VocoderConfig


@dataclass(frozen=True)
class ModelConfig:
    """A whole codec. One that works on log-mel frames may have a vocoder."""

    cyclecodec: CodecConfig
    vocoder: VocoderConfig | None = None
