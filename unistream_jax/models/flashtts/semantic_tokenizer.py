"""Speech tokens at 25 a second, and a speaker vector, from log-mel frames."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import MEL_BINS, TYPICAL_LOG_MEL
from unistream_jax.data.speech_tokens import MELS_PER_TOKEN, TOKEN_VALUES
from unistream_jax.layers.aggregator import Aggregator, AggregatorConfig
from unistream_jax.layers.causal_conv import ConvBlock
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.norm import rms_normalize
from unistream_jax.layers.quantizers import FSQ_LEVELS, finite_scalar_quantize
from unistream_jax.losses.codec import unit
from unistream_jax.models.network import Network
from unistream_jax.schema import require_positive, require_range

LogMel = Float[Array, "batch mels bins"]


@dataclass(frozen=True)
class SemanticConfig:
    width: int = 768
    blocks: int = 12
    digits: int = 8  # There are 3 ** digits codes.
    speaker: AggregatorConfig = AggregatorConfig(features=192)
    voice_tokens: int = 250  # A speaker vector is of this much speech, at most.

    def __post_init__(self) -> None:
        require_positive(self, "width", "blocks", "voice_tokens")
        require_range(self, 1, 10, "digits")

    @property
    def codes(self) -> int:
        return FSQ_LEVELS**self.digits

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return SemanticTokenizer(self).init(key, jnp.zeros((1, MELS_PER_TOKEN, MEL_BINS)))["params"]


class ConvStack(nn.Module):
    """Convolution blocks that look both ways, between two linear layers."""

    width: int
    blocks: int
    features: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens inputs"], present: Bool[Array, "batch tokens"]
    ) -> Float[Array, "batch tokens features"]:
        x = Linear(self.width, bias=True, name="stem")(x)
        for _ in range(self.blocks):
            x = ConvBlock(taps=5, causal=False)(x, present)
        return Linear(self.features, bias=True, name="head")(rms_normalize(x, 1e-5))


def by_token(
    log_mel: LogMel,
) -> tuple[Float[Array, "batch tokens values"], Bool[Array, "batch tokens"]]:
    """Centred values, and the tokens that are no padding."""
    stacked = log_mel.reshape(len(log_mel), -1, TOKEN_VALUES)
    return stacked - TYPICAL_LOG_MEL, stacked.any(axis=-1)


class SemanticTokenizer(Network):
    """Frames of zeros are padding, and change no other frame's result."""

    config: SemanticConfig
    dtype: Any = jnp.float32

    def setup(self) -> None:
        config = self.config
        self.encoder = ConvStack(config.width, config.blocks, config.digits)
        self.tap = Linear(config.speaker.transformer.width, bias=True)
        self.aggregator = Aggregator(config.speaker)

    def __call__(
        self, log_mel: LogMel
    ) -> tuple[Int[Array, "batch tokens"], Float[Array, "batch speaker"]]:
        return self.quantize(log_mel)[1], self.speaker(log_mel)

    def quantize(
        self, log_mel: LogMel
    ) -> tuple[Float[Array, "batch tokens digits"], Int[Array, "batch tokens"]]:
        x, present = by_token(log_mel)
        return finite_scalar_quantize(self.encoder(x.astype(self.dtype), present))

    def speaker(self, log_mel: LogMel) -> Float[Array, "batch speaker"]:
        """A unit vector."""
        x, present = by_token(log_mel[:, : self.config.voice_tokens * MELS_PER_TOKEN])
        return unit(self.aggregator(nn.relu(self.tap(x.astype(self.dtype))), present))
