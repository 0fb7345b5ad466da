"""FlashTTS's language model over stacked tracks, its MTP heads and its sampling settings."""

from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.flashtts.batches import NO_TEXT, TrackLayout, Tracks
from unistream_jax.layers.attention import packed_visibility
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
    layout: TrackLayout = TrackLayout()
    language_track: bool = True

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return TrackModel(self).init_params(key)


class TrackModel(LanguageModel):
    """The tracks' embeddings are summed."""

    config: TrackModelConfig

    def setup(self) -> None:
        super().setup()
        layout, width = self.config.layout, self.config.backbone.width
        start, rows = nn.initializers.normal(width**-0.5), layout.codes + 1
        # In fp32, since the tracks are summed before they are rounded.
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
        tracks = self.embed_tracks(rows.speech, rows.text, rows.language)
        inputs = jnp.where(rows.positions[..., None] == 0, self.embed_speaker(rows.speaker), tracks)
        prefix, length = jnp.ones_like(rows.positions), rows.positions.shape[1]
        return self.backbone(
            inputs, packed_visibility(rows.positions, rows.segments, prefix, length)
        )

    def speech_logits(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch codes"]:
        return self.speech_head.logits(hidden) + self.speech_bias


@register_part("flashtts/mtp_heads")
@dataclass(frozen=True)
class MtpHeadsConfig:
    """`width` and `hidden` are the backbone's."""

    heads: int
    width: int
    hidden: int

    def __post_init__(self) -> None:
        require_range(self, 1, 16, "heads")

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return MtpHeads(self).init(key, jnp.zeros((1, self.width)))["params"]


class _DraftHead(nn.Module):
    """A projection and a decoder layer. Over one position, its attention is a linear map."""

    hidden: int

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        x += Linear(x.shape[-1], bias=True, zero=True, name="projection")(x)
        return x + SwiGLU(self.hidden, zero=True, name="mlp")(RMSNorm(1e-6, name="norm")(x))


class MtpHeads(Network):
    """From the state that predicts token p, head k (from 1) gives one that predicts p + k."""

    config: MtpHeadsConfig

    @nn.compact
    def __call__(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch heads width"]:
        heads: Any = (
            _DraftHead(self.config.hidden, name=f"head_{k + 1}") for k in range(self.config.heads)
        )
        return jnp.stack([head(hidden) for head in heads], axis=-2)


@register_part("flashtts/sampling")
@dataclass(frozen=True)
class TokenSampling:
    """The defaults are those of the authors' release; each model stores its own."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 25
    top_p: float = 0.8
    repeat_window: int = 10  # A token among the last so many is drawn again, from all tokens.
    heads: int | None = None  # Draft heads to use; by default, all.
    verification: Literal["exact", "top_k"] = "exact"  # The authors' `top_k` changes the result.
    steps: int = 2  # Evaluations of the token-to-mel network.
    noise: float = 1.0  # Scales that network's starting noise.

    def __post_init__(self) -> None:
        require_positive(self, "top_k", "top_p")
        require_range(self, 0, 100, "temperature", "repeat_window", "noise")
        require_range(self, 0, 1, "top_p")
        require_range(self, 1, MAX_STEPS, "steps")
