"""FlashTTS's language model over stacked tracks, its MTP heads and its sampling settings."""

from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.flashtts.batches import NO_TEXT, TrackLayout, Tracks
from unistream_jax.layers.attention import AttentionMask, packed_visibility
from unistream_jax.layers.dense import Linear, SwiGLU
from unistream_jax.layers.language_model import LanguageModel, LanguageModelConfig
from unistream_jax.layers.network import Network
from unistream_jax.layers.norm import RMSNorm
from unistream_jax.layers.sharding import Table
from unistream_jax.losses.codec import unit
from unistream_jax.losses.mean_flow import MAX_STEPS
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive, require_range


@register_part("flashtts/model")
@dataclass(frozen=True)
class TrackModelConfig(LanguageModelConfig):
    """The architecture of the language model: a text model with tracks for speech and language.

    Attributes:
        layout: The speech codes, the languages and the longest text.
        language_track: Whether the language's embedding is added to the input.
    """

    layout: TrackLayout = TrackLayout()
    language_track: bool = True

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return TrackModel(self).init_params(key)


class TrackModel(LanguageModel):
    """The language model. Its input is the sum of the three tracks' embeddings."""

    config: TrackModelConfig

    def setup(self) -> None:
        super().setup()
        layout, width = self.config.layout, self.config.backbone.width
        start, rows = nn.initializers.normal(width**-0.5), layout.codes + 1
        # This table is fp32, since the tracks are summed before they are rounded.
        self.speech_tokens = Table(self.param("speech_embedding", start, (rows, width)), "float32")
        self.speech_head = Table(self.param("speech_lm_head", start, (rows, width)), self.dtype)
        self.speech_bias = self.param("speech_bias", nn.initializers.zeros, (rows,))
        self.languages = self.param("languages", start, (len(layout.languages) + 1, width))
        self.no_text = self.param("no_text", start, (width,))
        self.speaker_proj = Linear(width, bias=True)

    def touch_everything(self) -> None:
        self.hidden_states(Tracks.empty(1, 1, speaker=self.config.layout.speaker_features))

    def embed_speaker(
        self, speaker: Float[Array, "*batch speaker"]
    ) -> Float[Array, "*batch width"]:
        return self.speaker_proj(unit(speaker).astype(self.dtype))

    def embed_tracks(
        self,
        speech: Int[Array, "*batch"],
        text: Int[Array, "*batch"],
        language: Int[Array, "*#batch"],
    ) -> Float[Array, "*batch width"]:
        words = jnp.where(text[..., None] == NO_TEXT, self.no_text, self.embed_tokens(text))
        language_embedding = self.languages[language] * self.config.language_track
        return (self.speech_tokens[speech] + words + language_embedding).astype(self.dtype)

    def hidden_states(self, rows: Tracks) -> Float[Array, "rows length width"]:
        """Returns the final hidden states of packed rows, after the last norm."""
        tracks = self.embed_tracks(rows.speech, rows.text, rows.language)
        inputs = jnp.where(rows.positions[..., None] == 0, self.embed_speaker(rows.speaker), tracks)
        return self.backbone(inputs, _attention_mask(rows))

    def layer_outputs(self, rows: Tracks) -> list[Float[Array, "rows length width"]]:
        """Returns each layer's output in `hidden_states(rows)`. This needs `record=True`."""
        return self.backbone.layer_outputs([_attention_mask(rows)])[0]

    def speech_logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch codes"]:
        return self.speech_head.logits(hidden) + self.speech_bias


def _attention_mask(rows: Tracks) -> AttentionMask:
    prefix, length = jnp.ones_like(rows.positions), rows.positions.shape[1]
    return packed_visibility(rows.positions, rows.segments, prefix, length)


@register_part("flashtts/mtp_heads")
@dataclass(frozen=True)
class MtpHeadsConfig:
    """The architecture of the multi-token prediction (MTP) heads.

    Attributes:
        heads: The number of heads.
        width: The backbone's width.
        hidden: The backbone's `mlp_dim`.
    """

    heads: int
    width: int
    hidden: int

    def __post_init__(self) -> None:
        require_range(self, 1, 16, "heads")

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return MtpHeads(self).init(key, jnp.zeros((1, self.width)))["params"]


class _MtpHead(nn.Module):
    """A projection and a decoder layer. Over one position, its attention is a linear map."""

    mlp_dim: int

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        x += Linear(x.shape[-1], bias=True, zero=True, name="projection")(x)
        return x + SwiGLU(self.mlp_dim, zero=True, name="mlp")(RMSNorm(1e-6, name="norm")(x))


class MtpHeads(Network):
    """The MTP heads. Head k turns the state that predicts token p into one that predicts p + k."""

    config: MtpHeadsConfig

    @nn.compact
    def __call__(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch heads width"]:
        config = self.config
        heads = (_MtpHead(config.hidden, name=f"head_{k + 1}") for k in range(config.heads))
        return jnp.stack([head(hidden) for head in heads], axis=-2)


@register_part("flashtts/sampling")
@dataclass(frozen=True)
class TokenSampling:
    """How FlashTTS samples. The defaults are the authors'; each model stores its own settings.

    Attributes:
        temperature: The softmax temperature of the speech tokens. 0 is greedy decoding.
        top_k: The number of most likely tokens that can be drawn.
        top_p: The probability mass of nucleus sampling.
        repeat_window: A token that is among this many latest ones is drawn again, from all tokens.
        heads: The number of MTP heads that draft tokens. None uses all, and 0 is plain decoding.
        verification: How draft tokens are accepted. `exact` is speculative sampling, which keeps
            the backbone's distribution. `top_k` is the authors' rule, which accepts any draft
            among the backbone's best 50 tokens.
        steps: The number of evaluations of the token-to-mel network.
        noise: The scale of that network's starting noise.
    """

    temperature: float = 1.0
    top_k: int = 25
    top_p: float = 0.8
    repeat_window: int = 10
    heads: int | None = None
    verification: Literal["exact", "top_k"] = "exact"
    steps: int = 2
    noise: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "top_k", "top_p")
        require_range(self, 0, 100, "temperature", "repeat_window", "noise")
        require_range(self, 0, 1, "top_p")
        require_range(self, 1, MAX_STEPS, "steps")
