"""A causal HiFi-GAN, from centred log-mel frames to audio."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import MEL_BINS, TYPICAL_LOG_MEL, Speech
from unistream_jax.data.speaker_crops import codec_frames
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.layers.hifigan import HiddenStates, WaveformDecoder, WaveformShape
from unistream_jax.layers.normed_conv import refreshed_singular_vectors
from unistream_jax.layers.sharding import on_own_rows
from unistream_jax.losses.adversarial import Gan, GanLosses
from unistream_jax.losses.objective import Forward
from unistream_jax.losses.term import Term
from unistream_jax.registry import register_part


@register_part("vocoder")
@dataclass(frozen=True)
class VocoderConfig(WaveformShape):
    """The sizes of a vocoder, as `WaveformShape` describes them. The default has 50M parameters."""

    width: int = 992

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        """Returns fresh weights."""
        return Vocoder(self).init(key, jnp.zeros((1, 1, MEL_BINS)))["params"]


class Vocoder(nn.Module):
    """Turns log-mel frames into audio. Run it with `apply_streaming`."""

    config: VocoderConfig
    dtype: Any = jnp.float32

    def __call__(self, log_mel: Float[Array, "batch mels bins"]) -> Float[Array, "batch samples"]:
        return self.decode(log_mel)[0].reshape(len(log_mel), -1)

    @nn.compact
    def decode(self, log_mel: Float[Array, "batch mels bins"]) -> tuple[Speech, HiddenStates]:
        """Returns a hop of audio for each frame, and each stage's output."""
        x = (jnp.maximum(log_mel, 0) - TYPICAL_LOG_MEL).astype(self.dtype)
        return WaveformDecoder(self.config, causal=True, name="decoder")(x)


class Vocoded(NamedTuple):
    """The generator's result for a batch."""

    log_mel: Float[Array, "rows frames bins"]
    real: Speech
    speech: Speech
    hidden_states: HiddenStates


@dataclass(frozen=True)
class VocoderObjective(Gan):
    """HiFi-GAN's objective. A batch is crops of audio, with a hop of context at each end.

    A custom loss gets the outputs `log_mel`, `real` and `fake`, and the hidden states `decoder`.
    `model` maps log-mel frames to audio, and starts a new stream at each call.
    """

    vocoder: Vocoder
    gan_losses: GanLosses

    def generate(self, params: PyTree, batch: Float[Array, "rows samples"]) -> Vocoded:
        real = codec_frames(batch, on_mel=False)
        log_mel = on_own_rows(lambda x: codec_frames(x, on_mel=True), batch)
        decoded, _ = apply_streaming(self.vocoder, "decode", params["vocoder"], {}, log_mel)
        return Vocoded(log_mel, real, *decoded)

    def forward(self, params: PyTree, batch: Array, fake: Vocoded) -> Forward:
        outputs = {"log_mel": fake.log_mel, "real": fake.real, "fake": fake.speech}
        stream = functools.partial(apply_streaming, self.vocoder, "__call__", params["vocoder"], {})
        return Forward(outputs, {"decoder": fake.hidden_states}, lambda log_mel: stream(log_mel)[0])

    def discriminator_terms(self, params: PyTree, batch: Array, fake: Vocoded) -> dict[str, Term]:
        return self.gan_losses.discriminator_terms(params["discriminators"], fake.real, fake.speech)

    def generator_terms(
        self, params: PyTree, batch: Array, fake: Vocoded, key: PRNGKeyArray
    ) -> dict[str, Term]:
        return self.gan_losses.generator_terms(params["discriminators"], fake.real, fake.speech)

    def upkeep(self, params: PyTree, fake: Vocoded, key: PRNGKeyArray) -> dict[str, Array]:
        return refreshed_singular_vectors(params)
