"""CycleCodec's encoders and decoders, over waveforms or over log-mel frames."""

from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from unistream_jax.audio import phase
from unistream_jax.audio.harmonics import comb, find_pitch, smoothing
from unistream_jax.audio.loudness import SPEECH_LEVEL
from unistream_jax.audio.mel import MEL_BINS, TYPICAL_LOG_MEL
from unistream_jax.layers.causal_conv import ConvBlock, Present
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.hifigan import (
    SLOPE,
    ResidualBlock,
    WaveformDecoder,
    WaveformShape,
    resampling_taps,
)
from unistream_jax.layers.norm import LocalGroupNorm, local_mean, rms_normalize
from unistream_jax.layers.normed_conv import Conv
from unistream_jax.schema import require_positive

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
        return _WaveformEncoder(self, code_width)

    def decoder(self) -> nn.Module:
        return WaveformDecoder(self)


class _WaveformEncoder(nn.Module):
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


_TAPS = 5
_DILATIONS = (1, 2, 1, 3)
_MEAN_REACH = 64


@dataclass(frozen=True)
class MelNetworks:
    kind: Literal["mel"] = "mel"
    encoder_width: int = 128
    encoder_blocks: int = 3
    decoder_width: int = 160
    decoder_blocks: int = 5
    phase_rounds: int = phase.ROUNDS

    def __post_init__(self) -> None:
        require_positive(self, "encoder_width", "encoder_blocks", "decoder_width")
        require_positive(self, "decoder_blocks", "phase_rounds")

    @property
    def context(self) -> int:
        """No frame's result depends on a frame further away than this."""
        blocks = max(self.encoder_blocks, self.decoder_blocks)
        return _MEAN_REACH + blocks * (_TAPS // 2) * max(_DILATIONS)

    def encoder(self, code_width: int) -> nn.Module:
        return _MelEncoder(self, code_width)

    def decoder(self) -> nn.Module:
        return _Decoder(self)


def _block(index: int) -> ConvBlock:
    return ConvBlock(_TAPS, dilation=_DILATIONS[index % len(_DILATIONS)], causal=False)


class _MelEncoder(nn.Module):
    config: MelNetworks
    code_width: int

    @nn.compact
    def __call__(
        self, log_mel: Float[Array, "batch frames bins"], present: Bool[Array, "batch frames"]
    ) -> tuple[Float[Array, "batch frames code"], Float[Array, "batch frames tapped"]]:
        width, dtype = self.config.encoder_width, log_mel.dtype
        log_mel = log_mel.astype(jnp.float32)
        envelope, (pitch, clarity) = log_mel @ smoothing(), find_pitch(log_mel)
        voice = jnp.concatenate([log_mel - TYPICAL_LOG_MEL, 8 * clarity * pitch, 4 * clarity], -1)
        tapped = nn.relu(Linear(width, bias=True, name="tap")(voice.astype(dtype)))

        def less_its_mean(x: Array, weights: Array) -> Array:
            sums = local_mean(jnp.concatenate([weights, weights * x], -1), present, _MEAN_REACH)
            return x - sums[..., 1:] / (sums[..., :1] + 1e-3)

        # The mean spectrum and the mean pitch are the voice's, so the codes are not shown them.
        level = log_mel.mean(axis=-1, keepdims=True)
        shape = less_its_mean(envelope, level**2)
        melody = clarity * jnp.tanh(2 * less_its_mean(pitch, clarity))
        x = jnp.concatenate([2 * shape, 8 * melody, 2 * clarity, 8 * (level - 1)], axis=-1)
        x = Linear(width, bias=True, name="stem")(x.astype(dtype))
        for index in range(self.config.encoder_blocks):
            x = _block(index)(x, present)
        return rms_normalize(Linear(self.code_width, bias=True, name="head")(x), 1e-5), tapped


class _Decoder(nn.Module):
    config: MelNetworks

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch frames code"],
        speaker: Float[Array, "batch speaker"],
        present: Present = None,
    ) -> Float[Array, "batch frames bins"]:
        width, blocks = self.config.decoder_width, self.config.decoder_blocks
        voice = rms_normalize(speaker, 1e-5).astype(x.dtype)[:, None]
        parts = jnp.split(
            Linear(2 * blocks * width, zero=True, name="speaker")(voice), 2 * blocks, -1
        )
        x = Linear(width, bias=True, name="stem")(x)
        for index in range(blocks):
            x = _block(index)(x * (1 + 0.3 * parts[2 * index]) + parts[2 * index + 1], present)
        # An envelope, and harmonics of some depth at some pitch: a plain output would blur them.
        size = 2 * MEL_BINS + 2
        y = Linear(size, zero=True, name="head")(x) + Linear(size, True, True, name="spectrum")(
            voice
        )
        pitch, spread, envelope, depth = jnp.split(y.astype(jnp.float32), [1, 2, 2 + MEL_BINS], -1)
        harmonics = comb(0.2 * pitch, 0.02 + 0.4 * nn.sigmoid(0.5 * spread))
        return TYPICAL_LOG_MEL + 0.25 * envelope + (0.6 + 0.2 * depth) * harmonics
