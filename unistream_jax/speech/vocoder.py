"""A causal HiFi-GAN, from centred log-mel frames to audio."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from unistream_jax.audio.mel import MEL_BINS, TYPICAL_LOG_MEL
from unistream_jax.data.speaker_crops import codec_frames
from unistream_jax.layers.causal_conv import apply_streaming
from unistream_jax.layers.hifigan import WaveformDecoder, WaveformShape
from unistream_jax.layers.normed_conv import refreshed_singular_vectors
from unistream_jax.layers.sharding import on_own_rows
from unistream_jax.losses.adversarial import Gan
from unistream_jax.losses.gan import GanLosses, Speech
from unistream_jax.losses.term import Term
from unistream_jax.registry import register_part


@register_part("vocoder")
@dataclass(frozen=True)
class VocoderConfig(WaveformShape):
    """The default has the paper's 50M parameters."""

    width: int = 992

    def init_params(self, key: PRNGKeyArray) -> PyTree:
        return Vocoder(self).init(key, jnp.zeros((1, 1, MEL_BINS)))["params"]


class Vocoder(nn.Module):
    """Run it with `apply_streaming`."""

    config: VocoderConfig
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, log_mel: Float[Array, "batch mels bins"]) -> Float[Array, "batch samples"]:
        x = (jnp.maximum(log_mel, 0) - TYPICAL_LOG_MEL).astype(self.dtype)
        return WaveformDecoder(self.config, causal=True, name="decoder")(x).reshape(len(x), -1)


@dataclass(frozen=True)
class VocoderObjective(Gan):
    """A batch is crops of audio, with a hop of context at each end."""

    vocoder: Vocoder
    critic: GanLosses

    def generate(
        self, params: PyTree, batch: Float[Array, "rows samples"]
    ) -> tuple[Speech, Speech]:
        """The real speech, and the vocoder's."""
        real = codec_frames(batch, on_mel=False)
        log_mel = on_own_rows(lambda x: codec_frames(x, on_mel=True), batch)
        made, _ = apply_streaming(self.vocoder, "__call__", params["vocoder"], {}, log_mel)
        return real, made.reshape(real.shape)

    def discriminator_terms(
        self, params: PyTree, batch: Array, made: tuple[Speech, Speech]
    ) -> dict[str, Term]:
        return self.critic.discriminator_terms(params["discriminators"], *made)

    def generator_terms(
        self, params: PyTree, batch: Array, made: tuple[Speech, Speech], key: PRNGKeyArray
    ) -> dict[str, Term]:
        return self.critic.generator_terms(params["discriminators"], *made)

    def upkeep(self, params: PyTree, made: PyTree, key: PRNGKeyArray) -> dict[str, Array]:
        return refreshed_singular_vectors(params)
