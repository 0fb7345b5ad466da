"""The GAN objective, for any generator of waveforms or of log-mel frames."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from unistream_jax.audio.mel import MEL_BINS
from unistream_jax.audio.stft import ln_mel
from unistream_jax.layers.discriminators import MelDiscriminator, WaveformDiscriminators
from unistream_jax.layers.sharding import on_own_rows
from unistream_jax.losses.adversarial import discriminator_loss, feature_matching, generator_loss
from unistream_jax.losses.codec import mel_loss
from unistream_jax.losses.term import Term

# 75 frames a second, each of 320 samples or of 80 log-mel bins.
Speech = Float[Array, "rows frames values"]
GAN_WEIGHTS = {"mel": 45.0, "feature_matching": 2.0}


def loss_mel(speech: Speech, window: int = 1024, hop: int = 240) -> Float[Array, "rows _ bins"]:
    """Mel frames in natural-log units, so that one loss weight suits both kinds of speech."""
    if speech.shape[-1] == MEL_BINS:
        return 2 * speech
    return on_own_rows(lambda x: ln_mel(x, window, hop), speech.reshape(len(speech), -1))


@dataclass(frozen=True)
class GanLosses:
    """`params` are the discriminators'."""

    config: WaveformDiscriminators | MelDiscriminator
    dtype: Any = jnp.float32

    def discriminator_terms(self, params: PyTree, real: Speech, made: Speech) -> dict[str, Term]:
        # One pass over both. Interleaved, so that each device keeps its own rows.
        both = jnp.stack([real, made], axis=1).reshape(-1, *real.shape[1:])
        scores = [layers[-1:] for layers in self._judge(params, both)]
        halves = (jax.tree.map(lambda x, first=first: x[first::2], scores) for first in (0, 1))
        return {"least_squares": discriminator_loss(*halves)}

    def generator_terms(self, params: PyTree, real: Speech, made: Speech) -> dict[str, Term]:
        on_real, on_made = self._judge(params, real), self._judge(params, made)
        sizes = {"mel": (1024, 240)}
        if isinstance(self.config, WaveformDiscriminators):
            sizes |= {"mel_512": (512, 120), "mel_256": (256, 60)}
        return {
            **{
                n: mel_loss(loss_mel(made, *size), loss_mel(real, *size))
                for n, size in sizes.items()
            },
            "adversarial": generator_loss(on_made),
            "feature_matching": feature_matching(on_real, on_made),
        }

    @functools.partial(jax.jit, static_argnums=0)  # Traced once for its three calls in a step.
    def _judge(self, params: PyTree, speech: Speech) -> Any:
        return self.config.module().apply({"params": params}, speech.astype(self.dtype))
