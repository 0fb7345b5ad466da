"""TiCodec's waveform encoder and decoder."""

from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from unistream_jax.audio.loudness import SPEECH_LEVEL
from unistream_jax.layers.hifigan import (
    SLOPE,
    ResidualBlock,
    WaveformDecoder,
    WaveformShape,
    resampling_taps,
)
from unistream_jax.layers.local_statistics import LocalGroupNorm
from unistream_jax.layers.normed_conv import Conv

_NORM_REACH = 25  # Frames to each side, which makes a window as long as a training crop.
_TAPPED_STAGE = 1


@dataclass(frozen=True)
class WaveformNetworks(WaveformShape):
    kind: Literal["waveform"] = "waveform"

    @property
    def context(self) -> int:
        """No frame's result depends on a frame further away than this."""
        norms = len(self.strides) * len(self.block_taps) * _NORM_REACH
        blocks, steps_per_frame = 0, 1
        for stride in (*self.strides, 1):
            blocks += -(-(self.block_reach + 3) // steps_per_frame) + 1
            steps_per_frame *= stride
        return norms + blocks

    def encoder(self, code_width: int) -> nn.Module:
        return _Encoder(self, code_width)

    def decoder(self) -> nn.Module:
        return WaveformDecoder(self)


class _Encoder(nn.Module):
    shape: WaveformShape
    code_width: int

    @nn.compact
    def __call__(
        self, speech: Float[Array, "batch frames hop"], present: Bool[Array, "batch frames"]
    ) -> tuple[Float[Array, "batch frames code"], Float[Array, "batch frames tapped"]]:
        shape = self.shape
        stem = Conv(shape.width >> len(shape.strides), 7, gain=1 / SPEECH_LEVEL, name="stem")
        x = stem(speech.reshape(len(speech), -1, 1), present)
        for stage, stride in enumerate(reversed(shape.strides)):
            downsample = Conv(2 * x.shape[-1], resampling_taps(stride), stride)
            x = downsample(nn.leaky_relu(x, SLOPE), present)
            total = jnp.zeros_like(x)
            for taps in reversed(shape.block_taps):
                total += ResidualBlock(taps, shape.dilations)(x, present)
                total = LocalGroupNorm(_NORM_REACH)(total, present)
            x = total / len(shape.block_taps)
            if stage == _TAPPED_STAGE:
                tapped = x.reshape(*present.shape, -1, x.shape[-1]).mean(axis=2)
        return Conv(self.code_width, 3, name="head")(nn.leaky_relu(x, 0.01), present), tapped
