"""The parts of a FlashTTS model folder."""

from dataclasses import dataclass

from unistream_jax.flashtts.model import MtpHeadsConfig, TokenSampling, TrackModelConfig
from unistream_jax.flashtts.semantic_tokenizer import SemanticConfig
from unistream_jax.flashtts.token_to_mel import TokenToMelConfig
from unistream_jax.registry import register_part
from unistream_jax.speech.vocoder import VocoderConfig


@register_part("flashtts/default_speaker")
@dataclass(frozen=True)
class DefaultSpeaker:
    """The speaker embedding that a session uses when it is given no voice prompt."""

    vector: tuple[float, ...]


@dataclass(frozen=True)
class ModelConfig:
    """A whole FlashTTS model. One trained on outside speech tokens has no `semantic_tokenizer`."""

    flashtts: TrackModelConfig
    token_to_mel: TokenToMelConfig
    default_speaker: DefaultSpeaker
    draft_heads: MtpHeadsConfig | None = None
    semantic_tokenizer: SemanticConfig | None = None
    token_sampling: TokenSampling = TokenSampling()
    vocoder: VocoderConfig | None = None
