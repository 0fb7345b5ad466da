"""HiFi-GAN's residual blocks and waveform decoder, which the codec and the vocoder share."""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from unistream_jax.audio.mel import HOP
from unistream_jax.errors import UserError
from unistream_jax.layers.causal_conv import FrameMask, Signal
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.normed_conv import Conv, Upsample

HiddenStates = list[Signal]  # Each layer's output, in order.
SLOPE = 0.1
_SPEAKER_STAGE = 1
_BLOCK_GAIN = 3**-0.5


@dataclass(frozen=True)
class WaveformShape:
    """The sizes of a HiFi-GAN decoder. An encoder mirrors them.

    Attributes:
        width: The channels at the frame rate. They halve with each stride.
        strides: The upsampling factor of each stage. Their product is the hop, 320.
        block_taps: The kernel size of each of a stage's parallel residual blocks.
        dilations: The dilations within each residual block.
    """

    width: int = 512
    strides: tuple[int, ...] = (8, 5, 4, 2)
    block_taps: tuple[int, ...] = (3, 7, 11)
    dilations: tuple[int, ...] = (1, 3, 5)

    def __post_init__(self) -> None:
        if math.prod(self.strides) != HOP or len(self.strides) < 2 or min(self.strides) < 1:
            raise UserError(f"strides must be two or more numbers whose product is {HOP}")
        if self.width < 1 or self.width % 2 ** len(self.strides):
            raise UserError(f"width must be a multiple of {2 ** len(self.strides)}")
        if min(self.block_taps, default=0) < 1 or min(self.dilations, default=0) < 1:
            raise UserError("block_taps and dilations each need one or more numbers above 0")

    @property
    def block_radius(self) -> int:
        """The number of steps that a residual block sees to each side."""
        return max(self.block_taps) // 2 * (sum(self.dilations) + len(self.dilations))


def resampling_taps(stride: int) -> int:
    """Returns the kernel size of a convolution that resamples by this stride."""
    return 2 * stride + stride % 2


class ResidualBlock(nn.Module):
    """A dilated and a plain convolution for each dilation, with a residual connection."""

    taps: int
    dilations: tuple[int, ...]
    causal: bool = False

    @nn.compact
    def __call__(self, x: Signal, mask: FrameMask = None) -> Signal:
        for dilation in self.dilations:
            y = x
            for each in (dilation, 1):
                conv = Conv(x.shape[-1], self.taps, 1, each, causal=self.causal, gain=_BLOCK_GAIN)
                y = conv(nn.leaky_relu(y, SLOPE), mask)
            x += y
        return x


class WaveformDecoder(nn.Module):
    """Turns 75 frames a second into audio, and also returns each stage's output.

    A speaker vector is added after the second stage.
    """

    shape: WaveformShape
    causal: bool = False

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch frames inputs"],
        speaker: Float[Array, "batch speaker"] | None = None,
        mask: FrameMask = None,
    ) -> tuple[Float[Array, "batch frames hop"], HiddenStates]:
        shape, causal, states = self.shape, self.causal, []
        x = Conv(shape.width, 7, causal=causal, name="stem")(x, mask)
        for stage, stride in enumerate(shape.strides):
            # Each output meets only a `stride`th of the weights.
            upsample = Upsample(
                x.shape[-1] // 2, resampling_taps(stride), stride, causal=causal, gain=stride**0.5
            )
            x = upsample(nn.leaky_relu(x, SLOPE), mask)
            blocks = [ResidualBlock(taps, shape.dilations, causal) for taps in shape.block_taps]
            x = sum((block(x, mask) for block in blocks), jnp.zeros_like(x)) / len(blocks)
            if speaker is not None and stage == _SPEAKER_STAGE:
                x += Linear(x.shape[-1], name="speaker")(speaker.astype(x.dtype))[:, None]
            states.append(x)
        head = Conv(1, 7, causal=causal, gain=0.1, name="head")
        audio = head(nn.leaky_relu(x, SLOPE), mask).astype(jnp.float32)
        return jnp.tanh(audio).reshape(len(x), -1, HOP), states
