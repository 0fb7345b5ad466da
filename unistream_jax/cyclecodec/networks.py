"""CycleCodec's encoders and decoders, over waveforms or over log-mel frames."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from unistream_jax.audio import phase
from unistream_jax.audio.harmonics import comb, find_pitch, smoothing
from unistream_jax.audio.loudness import SPEECH_LEVEL
from unistream_jax.audio.mel import MEL_BINS, TYPICAL_LOG_MEL, Speech
from unistream_jax.layers import hifigan
from unistream_jax.layers.causal_conv import ConvBlock, FrameMask
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.hifigan import SLOPE, HiddenStates, WaveformShape
from unistream_jax.layers.norm import LocalGroupNorm, local_mean, rms_normalize
from unistream_jax.layers.normed_conv import Conv
from unistream_jax.schema import require_positive

_NORM_RADIUS = 25  # Frames to each side, which makes a window as long as a training crop.
_SPEAKER_STAGE = 1  # The waveform encoder's stage whose output the speaker aggregator reads.
_TAPS, _DILATIONS, _MEAN_RADIUS = 5, (1, 2, 1, 3), 64  # These are the log-mel networks'.


class Analysis(NamedTuple):
    """An encoder's result."""

    content: Float[Array, "batch frames code"]  # Before quantization.
    speaker_features: Float[Array, "batch frames features"]  # The aggregator's input.
    mask: Bool[Array, "batch frames"]  # False for padding.
    hidden_states: HiddenStates


@dataclass(frozen=True)
class WaveformNetworks(WaveformShape):
    """TiCodec's encoder and HiFi-GAN decoder, with the sizes that `WaveformShape` describes."""

    kind: Literal["waveform"] = "waveform"

    @property
    def context(self) -> int:
        """The receptive field to each side, in frames."""
        norms = len(self.strides) * len(self.block_taps) * _NORM_RADIUS
        blocks, steps_per_frame = 0, 1
        for stride in (*self.strides, 1):
            blocks += -(-(self.block_radius + 3) // steps_per_frame) + 1
            steps_per_frame *= stride
        return norms + blocks

    def encoder(self, code_width: int) -> nn.Module:
        """Returns the encoder."""
        return _WaveformEncoder(self, code_width)

    def decoder(self) -> nn.Module:
        """Returns the decoder."""
        return hifigan.WaveformDecoder(self)


class _WaveformEncoder(nn.Module):
    shape: WaveformShape
    code_width: int

    @nn.compact
    def __call__(self, speech: Speech, mask: Bool[Array, "batch frames"]) -> Analysis:
        shape, states = self.shape, []
        stem = Conv(shape.width >> len(shape.strides), 7, gain=1 / SPEECH_LEVEL, name="stem")
        x = stem(speech.reshape(len(speech), -1, 1), mask)
        for stage, stride in enumerate(reversed(shape.strides)):
            downsample = Conv(2 * x.shape[-1], hifigan.resampling_taps(stride), stride)
            x = downsample(nn.leaky_relu(x, SLOPE), mask)
            total = jnp.zeros_like(x)
            for taps in reversed(shape.block_taps):
                total += hifigan.ResidualBlock(taps, shape.dilations)(x, mask)
                total = LocalGroupNorm(_NORM_RADIUS)(total, mask)
            states.append(x := total / len(shape.block_taps))
            if stage == _SPEAKER_STAGE:
                features = x.reshape(*mask.shape, -1, x.shape[-1]).mean(axis=2)
        content = Conv(self.code_width, 3, name="head")(nn.leaky_relu(x, 0.01), mask)
        return Analysis(content.astype(jnp.float32), features, mask, states)


@dataclass(frozen=True)
class MelNetworks:
    """A small encoder and decoder over log-mel frames, which train on a laptop.

    Attributes:
        encoder_width: The encoder's channels.
        encoder_blocks: The number of its convolution blocks.
        decoder_width: The decoder's channels.
        decoder_blocks: The number of its convolution blocks.
        phase_rounds: The Griffin-Lim iterations that make audio where there is no vocoder.
    """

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
        """The receptive field to each side, in frames."""
        blocks = max(self.encoder_blocks, self.decoder_blocks)
        return _MEAN_RADIUS + blocks * (_TAPS // 2) * max(_DILATIONS)

    def encoder(self, code_width: int) -> nn.Module:
        """Returns the encoder."""
        return _MelEncoder(self, code_width)

    def decoder(self) -> nn.Module:
        """Returns the decoder."""
        return _MelDecoder(self)


def _block(index: int) -> ConvBlock:
    return ConvBlock(_TAPS, dilation=_DILATIONS[index % len(_DILATIONS)], causal=False)


class _MelEncoder(nn.Module):
    config: MelNetworks
    code_width: int

    @nn.compact
    def __call__(self, log_mel: Speech, mask: Bool[Array, "batch frames"]) -> Analysis:
        width, dtype, states = self.config.encoder_width, log_mel.dtype, []
        log_mel = log_mel.astype(jnp.float32)
        envelope, (pitch, voicing) = log_mel @ smoothing(), find_pitch(log_mel)
        voice = jnp.concatenate([log_mel - TYPICAL_LOG_MEL, 8 * voicing * pitch, 4 * voicing], -1)
        features = nn.relu(Linear(width, bias=True, name="tap")(voice.astype(dtype)))

        def centred(x: Array, weights: Array) -> Array:
            sums = local_mean(jnp.concatenate([weights, weights * x], -1), mask, _MEAN_RADIUS)
            return x - sums[..., 1:] / (sums[..., :1] + 1e-3)

        # The mean spectrum and the mean pitch describe the speaker, so they are subtracted.
        level = log_mel.mean(axis=-1, keepdims=True)
        shape = centred(envelope, level**2)
        intonation = voicing * jnp.tanh(2 * centred(pitch, voicing))
        x = jnp.concatenate([2 * shape, 8 * intonation, 2 * voicing, 8 * (level - 1)], axis=-1)
        x = Linear(width, bias=True, name="stem")(x.astype(dtype))
        for index in range(self.config.encoder_blocks):
            states.append(x := _block(index)(x, mask))
        content = rms_normalize(Linear(self.code_width, bias=True, name="head")(x), 1e-5)
        return Analysis(content.astype(jnp.float32), features, mask, states)


class _MelDecoder(nn.Module):
    config: MelNetworks

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch frames code"],
        speaker: Float[Array, "batch speaker"],
        mask: FrameMask = None,
    ) -> tuple[Speech, HiddenStates]:
        width, blocks, states = self.config.decoder_width, self.config.decoder_blocks, []
        voice = rms_normalize(speaker, 1e-5).astype(x.dtype)[:, None]
        film = Linear(2 * blocks * width, zero=True, name="speaker")(voice)
        parts = jnp.split(film, 2 * blocks, -1)
        x = Linear(width, bias=True, name="stem")(x)
        for index, (scale, shift) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            states.append(x := _block(index)(x * (1 + 0.3 * scale) + shift, mask))
        # It predicts an envelope, a pitch and its harmonics' depth, which plain frames would blur.
        y = Linear(2 * MEL_BINS + 2, zero=True, name="head")(x)
        y += Linear(y.shape[-1], bias=True, zero=True, name="spectrum")(voice)
        pitch, spread, envelope, depth = jnp.split(y.astype(jnp.float32), [1, 2, 2 + MEL_BINS], -1)
        harmonics = comb(0.2 * pitch, 0.02 + 0.4 * nn.sigmoid(0.5 * spread))
        return TYPICAL_LOG_MEL + 0.25 * envelope + (0.6 + 0.2 * depth) * harmonics, states
