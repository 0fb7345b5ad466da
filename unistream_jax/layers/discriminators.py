"""Period, scale and STFT discriminators for waveforms, and a small one for log-mel frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import HOP, MEL_BINS, TYPICAL_LOG_MEL, stft
from unistream_jax.errors import UserError
from unistream_jax.layers.hifigan import SLOPE
from unistream_jax.layers.normed_conv import Conv, NormedConv, SpectrumConv
from unistream_jax.layers.sharding import on_own_rows
from unistream_jax.registry import register_part
from unistream_jax.schema import require_positive

# For each sub-discriminator, every layer's output. The last of them is its scores.
DiscriminatorOutputs = Sequence[Sequence[Float[Array, "rows ..."]]]
_PERIOD_LAYERS = (1, 3), (4, 3), (16, 3), (32, 3), (32, 1)  # (width multiple, stride)
SCALE_LAYERS = (  # (width multiple, taps, stride, groups)
    (4, 15, 1, 1),
    (4, 41, 2, 4),
    (8, 41, 2, 16),
    (16, 41, 4, 16),
    (32, 41, 4, 16),
    (32, 41, 1, 16),
    (32, 5, 1, 1),
)
_FULL_WIDTH = 32


@register_part("discriminators/waveform")
@dataclass(frozen=True)
class WaveformDiscriminators:
    """Multi-period, multi-scale and STFT discriminators. The defaults are TiCodec's.

    Attributes:
        width: The narrowest layer's channels. Every layer has a multiple of them.
        periods: The period in samples of each period discriminator.
        scales: The number of scale discriminators, each at half the sample rate of the one before.
        windows: The window in samples of each STFT discriminator.
    """

    kind: Literal["waveform"] = "waveform"
    width: int = _FULL_WIDTH
    periods: tuple[int, ...] = (2, 3, 5, 7, 11)
    scales: int = 3
    windows: tuple[int, ...] = (128, 256, 512, 1024, 2048)

    def __post_init__(self) -> None:
        if self.width not in (1, 2, 4, 8, 16, 32, 64):
            raise UserError(f"width must be a power of 2 up to 64, not {self.width}")
        if not (self.periods or self.scales > 0 or self.windows):
            raise UserError("needs a period, a scale or a window")

    def module(self) -> nn.Module:
        """Returns the network."""
        return _Waveform(self)

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Returns fresh weights."""
        return self.module().init(key, jnp.zeros((1, 8, HOP)))["params"]


@register_part("discriminators/mel")
@dataclass(frozen=True)
class MelDiscriminator:
    """A small convolutional discriminator for log-mel frames.

    Attributes:
        width: The channels of each layer.
    """

    kind: Literal["mel"] = "mel"
    width: int = 96

    def __post_init__(self) -> None:
        require_positive(self, "width")

    def module(self) -> nn.Module:
        """Returns the network."""
        return _Mel(self)

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Returns fresh weights."""
        return self.module().init(key, jnp.zeros((1, 8, MEL_BINS)))["params"]


Discriminators = WaveformDiscriminators | MelDiscriminator


def _outputs(x: Array, layers: list[NormedConv], slope: float = SLOPE) -> list[Array]:
    outputs = []
    for layer in layers[:-1]:
        outputs.append(x := nn.leaky_relu(layer(x), slope))
    return [*outputs, layers[-1](x)]


class _Period(nn.Module):
    width: int
    period: int

    @nn.compact
    def __call__(self, audio: Float[Array, "rows samples"]) -> list[Array]:
        rows, samples = audio.shape
        padded = jnp.pad(audio, ((0, 0), (0, -samples % self.period)), "reflect")
        phases = padded.reshape(rows, -1, self.period).swapaxes(1, 2)
        layers: list[NormedConv] = [Conv(n * self.width, 5, stride) for n, stride in _PERIOD_LAYERS]
        outputs = _outputs(phases.reshape(rows * self.period, -1, 1), [*layers, Conv(1, 3)])
        return [x.reshape(rows, self.period, *x.shape[1:]) for x in outputs]


class _Scale(nn.Module):
    width: int
    halvings: int

    @nn.compact
    def __call__(self, audio: Float[Array, "rows samples"]) -> list[Array]:
        for _ in range(self.halvings):  # Average pooling over 4, with stride 2.
            padded = jnp.pad(audio, ((0, 0), (2, 2 - audio.shape[1] % 2)))
            pairs = padded.reshape(len(audio), -1, 2).mean(axis=-1)
            audio = (pairs[:, 1:] + pairs[:, :-1]) / 2
        spectral, layers = self.halvings == 0, []
        for multiple, taps, stride, groups in SCALE_LAYERS:
            groups = max(1, groups * self.width // _FULL_WIDTH)  # A group keeps its size.
            layers.append(Conv(multiple * self.width, taps, stride, 1, groups, spectral=spectral))
        return _outputs(audio[..., None], [*layers, Conv(1, 3, spectral=spectral)])


class _Spectrum(nn.Module):
    width: int
    window: int

    @nn.compact
    def __call__(self, audio: Float[Array, "rows samples"]) -> list[Array]:
        spectra = on_own_rows(lambda x: stft(x, self.window, self.window // 4), audio)
        spectra *= (3 * self.window / 8) ** -0.5
        layers: list[NormedConv] = [
            SpectrumConv(self.width, 9),
            *(SpectrumConv(self.width, 9, 2, dilation) for dilation in (1, 2, 4)),
            SpectrumConv(self.width, 3),
            SpectrumConv(1, 3),
        ]
        return _outputs(
            jnp.stack([spectra.real, spectra.imag], -1).astype(audio.dtype), layers, 0.2
        )


class _Waveform(nn.Module):
    config: WaveformDiscriminators

    @nn.compact
    def __call__(self, speech: Float[Array, "rows frames hop"]) -> DiscriminatorOutputs:
        config, width = self.config, self.config.width
        discriminators = [
            *(_Period(width, period, name=f"period_{period}") for period in config.periods),
            *(_Scale(width, n, name=f"scale_{n}") for n in range(config.scales)),
            *(_Spectrum(width, window, name=f"stft_{window}") for window in config.windows),
        ]
        return [each(speech.reshape(len(speech), -1)) for each in discriminators]


class _Mel(nn.Module):
    config: MelDiscriminator

    @nn.compact
    def __call__(self, log_mel: Float[Array, "rows frames bins"]) -> DiscriminatorOutputs:
        # Blur shows in the fine structure, which the level would swamp without this difference.
        detail = log_mel[..., 1:-1] - (log_mel[..., :-2] + log_mel[..., 2:]) / 2
        x = jnp.concatenate([8 * detail, (log_mel[..., ::4] - TYPICAL_LOG_MEL)], axis=-1)
        width = self.config.width
        return [_outputs(x, [Conv(width, 4, 2), Conv(width, 3), Conv(width, 4, 2), Conv(1, 3)])]
