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
    """An encoder's shape, from the waveform up. Each stride doubles the width."""

    filters: int = 32
    strides: tuple[int, ...] = (2, 2, 4, 5, 5, 8)
    depths: tuple[int, ...] = (3, 3, 3, 3, 3, 3, 8)  # Blocks before and after each stride.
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
    """The defaults are the released models'. Those for ASR have no decoder."""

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
        for stage, (stride, depth) in enumerate(
            zip((1, *shape.strides), shape.depths, strict=True)
        ):
            spans = 2 if stage else shape.taps
            x = StridedConv(shape.filters << stage, stride, spans, name=f"conv_{stage}")(x)
            for index in range(depth):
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
    config: VibeVoiceConfig

    def setup(self) -> None:
        self.encoder = _Encoder(self.config.acoustic, ACOUSTIC_DIM)
        self.semantic = _Encoder(self.config.semantic, SEMANTIC_DIM)
        if self.config.decoder:
            self.decoder = _Decoder(self.config.acoustic)

    @property
    def latent_noise(self) -> float:
        return self.config.latent_noise

    @property
    def delay(self) -> int:
        return 0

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
