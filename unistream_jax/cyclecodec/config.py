"""The parts of a CycleCodec model folder."""

from dataclasses import dataclass

from unistream_jax.cyclecodec.model import CodecConfig
from unistream_jax.speech.vocoder import VocoderConfig


@dataclass(frozen=True)
class ModelConfig:
    """The parts of a whole codec.

    Attributes:
        cyclecodec: The encoder, the quantizer, the speaker aggregator and the decoder.
        vocoder: For a codec on log-mel frames, a vocoder in place of phase reconstruction.
    """

    cyclecodec: CodecConfig
    vocoder: VocoderConfig | None = None
