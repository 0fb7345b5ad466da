"""A bidirectional convolutional encoder over log-mel frames, at 25 frames/s."""

import flax.linen as nn
from jaxtyping import Array, Bool, Float

from unistream_jax.audio.mel import TOKEN_VALUES, TYPICAL_LOG_MEL
from unistream_jax.layers.causal_conv import ConvBlock
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.norm import rms_normalize

LogMel = Float[Array, "batch mels bins"]


class ConvStack(nn.Module):
    """Non-causal convolution blocks between two linear layers."""

    width: int
    blocks: int
    features: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens inputs"], present: Bool[Array, "batch tokens"]
    ) -> tuple[Float[Array, "batch tokens features"], list[Float[Array, "batch tokens width"]]]:
        """Returns the output, and each block's hidden states."""
        x = Linear(self.width, bias=True, name="stem")(x)
        states = [x := ConvBlock(taps=5, causal=False)(x, present) for _ in range(self.blocks)]
        return Linear(self.features, bias=True, name="head")(rms_normalize(x, 1e-5)), states


def by_token(
    log_mel: LogMel,
) -> tuple[Float[Array, "batch tokens values"], Bool[Array, "batch tokens"]]:
    """Returns each token's stacked, centred frames, and a mask that is false on padding."""
    stacked = log_mel.reshape(len(log_mel), -1, TOKEN_VALUES)
    return stacked - TYPICAL_LOG_MEL, stacked.any(axis=-1)
