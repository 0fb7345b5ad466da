"""The parts of a Uni-Stream model folder."""

from dataclasses import dataclass

from unistream_jax.speech.tokenizer import SpeechTokenizerConfig
from unistream_jax.speech.vocoder import VocoderConfig
from unistream_jax.unistream.layouts import AsrLayout, TtsLayout
from unistream_jax.unistream.model import Sampling, UniStreamConfig
from unistream_jax.unistream.student import MeanFlowHeadConfig


@dataclass(frozen=True)
class ModelConfig:
    """A whole Uni-Stream model. A layout is None for a task that it was not trained on."""

    speech_tokenizer: SpeechTokenizerConfig
    unistream: UniStreamConfig
    asr: AsrLayout | None = None
    tts: TtsLayout | None = None
    sampling: Sampling = Sampling()
    mean_flow_head: MeanFlowHeadConfig | None = None
    vocoder: VocoderConfig | None = None
