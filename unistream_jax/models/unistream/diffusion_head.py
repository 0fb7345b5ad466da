"""The diffusion head: a per-frame network, modulated by the transformer's state and the time."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Num

from unistream_jax.data.rows import ACOUSTIC_DIM
from unistream_jax.layers.dense import Linear, SwiGLU
from unistream_jax.layers.norm import RMSNorm, rms_normalize
from unistream_jax.models.network import Network
from unistream_jax.models.unistream.config import HeadConfig

_EPS = 1e-5
_TIME_FREQUENCIES = 128

Modulations = list[Float[Array, "*batch values"]]


class DiffusionHead(Network):
    """Modulations do not depend on the noisy latent, so a sampler computes all steps' at once."""

    config: HeadConfig

    def setup(self) -> None:
        width, layers = self.config.width, range(self.config.layers)
        self.noisy_proj = Linear(width)
        self.cond_proj = Linear(width)
        self.time_fc1 = Linear(width)
        self.time_fc2 = Linear(width)
        self.modulation = [Linear(3 * width, zero=True) for _ in layers]
        self.norm = [RMSNorm(_EPS) for _ in layers]
        self.ffn = [SwiGLU(self.config.hidden) for _ in layers]
        self.final_modulation = Linear(2 * width, zero=True)
        self.final_proj = Linear(ACOUSTIC_DIM, zero=True)

    def embed_time(
        self, times: Num[Array, "*batch"], dtype: DTypeLike, fastest: float = 1.0
    ) -> Float[Array, "*batch width"]:
        """Features that turn by more than `fastest` radians a step are left out."""
        frequencies = 10_000.0 ** (-jnp.arange(_TIME_FREQUENCIES) / _TIME_FREQUENCIES)
        angles, kept = times[..., None] * frequencies, frequencies <= fastest
        features = jnp.concatenate([jnp.cos(angles) * kept, jnp.sin(angles) * kept], axis=-1)
        return self.time_fc2(nn.silu(self.time_fc1(features.astype(dtype))))

    def modulations(
        self, hidden: Float[Array, "*#batch width"], times: Num[Array, "*#batch"]
    ) -> Modulations:
        return self.modulate(hidden, self.embed_time(times, hidden.dtype))

    def modulate(
        self, hidden: Float[Array, "*#batch width"], time: Float[Array, "*#batch width"]
    ) -> Modulations:
        condition = nn.silu(self.cond_proj(hidden) + time)
        return [linear(condition) for linear in (*self.modulation, self.final_modulation)]

    def denoise(
        self, noisy: Float[Array, "*#batch latent"], modulations: Modulations
    ) -> Float[Array, "*batch latent"]:
        x = self.noisy_proj(noisy.astype(modulations[0].dtype))
        for norm, ffn, modulation in zip(self.norm, self.ffn, modulations[:-1], strict=True):
            shift, scale, gate = jnp.split(modulation, 3, axis=-1)
            x = x + gate * ffn(norm(x) * (1 + scale) + shift)
        shift, scale = jnp.split(modulations[-1], 2, axis=-1)
        return self.final_proj(rms_normalize(x, _EPS) * (1 + scale) + shift)

    def __call__(
        self,
        noisy: Float[Array, "*batch latent"],
        hidden: Float[Array, "*#batch width"],
        times: Int[Array, "*batch"],
    ) -> Float[Array, "*batch latent"]:
        return self.denoise(noisy, self.modulations(hidden, times))
