"""The `vibevoice` speech tokenizer: causal waveform networks, for imported weights."""

import math
from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.timebase import FRAME_SAMPLES
from unistream_jax.errors import UserError
from unistream_jax.layers.causal_conv import DepthwiseConv, StridedConv, TransposedConv
from unistream_jax.layers.dense import Linear
from unistream_jax.layers.network import parameter
from unistream_jax.layers.norm import RMSNorm
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive
from unistream_jax.speech.tokenizer import (
    ACOUSTIC_DIM,
    SEMANTIC_DIM,
    Decoded,
    Latents,
    SpeechTokenizer,
)


@dataclass(frozen=True)
class WaveformNetwork:
    """An encoder's architecture, from the waveform up.

    Attributes:
        filters: The first stage's width. Each stride doubles it.
        strides: The downsampling factors, whose product is a frame's 3,200 samples.
        depths: The number of blocks before the first stride and after each one.
        taps: The kernel size of the convolutions.
        expansion: The feed-forward layers' inner size, as a multiple of the width.
        norm_eps: The epsilon of the RMS norms.
    """

    filters: int = 32
    strides: tuple[int, ...] = (2, 2, 4, 5, 5, 8)
    depths: tuple[int, ...] = (3, 3, 3, 3, 3, 3, 8)
    taps: int = 7
    expansion: int = 4
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        require_positive(self, "filters", "taps", "expansion")
        if math.prod(self.strides) != FRAME_SAMPLES or min(self.strides) < 1:
            raise UserError(f"strides {self.strides} must multiply to {FRAME_SAMPLES}")
        if len(self.depths) != len(self.strides) + 1:
            raise UserError(f"{len(self.strides)} strides need {len(self.strides) + 1} depths")


@register_part("vibevoice")
@dataclass(frozen=True)
class VibeVoiceConfig:
    """VibeVoice's speech tokenizer. The defaults are those of the released models.

    Attributes:
        acoustic: The acoustic encoder, which the decoder mirrors.
        semantic: The semantic encoder.
        decoder: Whether it has a decoder. The released ASR models have none.
        latent_noise: The scale of the noise that training adds to the acoustic latents.
    """

    kind: Literal["vibevoice"] = "vibevoice"
    acoustic: WaveformNetwork = WaveformNetwork()
    semantic: WaveformNetwork = WaveformNetwork()
    decoder: bool = True
    latent_noise: float = 0.625

    def module(self) -> "VibeVoiceTokenizer":
        return VibeVoiceTokenizer(self)

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return self.module().init(key, jnp.zeros((1, FRAME_SAMPLES)))["params"]


class _Block(nn.Module):
    shape: WaveformNetwork

    @nn.compact
    def __call__(self, x: Float[Array, "batch time width"]) -> Float[Array, "batch time width"]:
        shape, width = self.shape, x.shape[-1]
        gamma, ffn_gamma = (
            parameter(self, name, nn.initializers.constant(1e-6), (width,)).astype(x.dtype)
            for name in ("gamma", "ffn_gamma")
        )
        normed = RMSNorm(shape.norm_eps, name="norm")(x)
        x += gamma * DepthwiseConv(shape.taps, name="mixer")(normed)
        normed = RMSNorm(shape.norm_eps, name="ffn_norm")(x)
        hidden = Linear(shape.expansion * width, bias=True, name="linear1")(normed)
        hidden = nn.gelu(hidden, approximate=False)
        return x + ffn_gamma * Linear(width, bias=True, name="linear2")(hidden)


class _Encoder(nn.Module):
    shape: WaveformNetwork
    features: int

    @nn.compact
    def __call__(self, samples: Float[Array, "batch samples"]) -> Float[Array, "batch frames out"]:
        shape, x = self.shape, samples[..., None]
        for stage, stride in enumerate((1, *shape.strides)):
            spans = 2 if stage else shape.taps
            x = StridedConv(shape.filters << stage, stride, spans, name=f"conv_{stage}")(x)
            for index in range(shape.depths[stage]):
                x = _Block(shape, name=f"block_{stage}_{index}")(x)
        return StridedConv(self.features, 1, shape.taps, name="head")(x)


class _Decoder(nn.Module):
    """The mirror image of the encoder that `shape` describes."""

    shape: WaveformNetwork

    @nn.compact
    def __call__(self, x: Float[Array, "batch frames acoustic"]) -> Float[Array, "batch samples"]:
        shape = self.shape
        x = StridedConv(shape.filters << len(shape.strides), 1, shape.taps, name="conv_0")(x)
        for stage, depth in enumerate(reversed(shape.depths)):
            if stage:
                x = TransposedConv(x.shape[-1] // 2, shape.strides[-stage], name=f"up_{stage}")(x)
            for index in range(depth):
                x = _Block(shape, name=f"block_{stage}_{index}")(x)
        return StridedConv(1, 1, shape.taps, name="head")(x)[..., 0]


class VibeVoiceTokenizer(SpeechTokenizer):
    """The network that `VibeVoiceConfig` describes."""

    config: VibeVoiceConfig

    def setup(self) -> None:
        self.encoder = _Encoder(self.config.acoustic, ACOUSTIC_DIM)
        self.semantic = _Encoder(self.config.semantic, SEMANTIC_DIM)
        if self.config.decoder:
            self.decoder = _Decoder(self.config.acoustic)

    def __call__(self, samples: Float[Array, "batch samples"]) -> None:
        """Touches every parameter."""
        acoustic, _ = self.encode(samples)
        if self.config.decoder:
            self.decoder(acoustic)

    def encode(self, samples: Float[Array, "batch samples"]) -> Latents:
        return Latents(self.encoder(samples), self.semantic(samples))

    def acoustic(self, samples: Float[Array, "batch samples"]) -> Float[Array, "batch frames _"]:
        return self.encoder(samples)

    def decode(self, acoustic: Float[Array, "batch frames acoustic"]) -> Decoded:
        audio = self.decoder(acoustic)
        return Decoded(audio, self.semantic(audio))
