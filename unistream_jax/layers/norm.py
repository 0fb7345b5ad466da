"""Normalisation layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from unistream_jax.layers.network import parameter


def rms_normalize(x: Float[Array, "*batch width"], eps: float) -> Float[Array, "*batch width"]:
    """Computed in fp32, whatever the type of `x`."""
    full = x.astype(jnp.float32)
    return (full * jax.lax.rsqrt(jnp.mean(full * full, -1, keepdims=True) + eps)).astype(x.dtype)


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        scale = parameter(self, "scale", nn.initializers.ones, x.shape[-1:])
        return rms_normalize(x, self.eps) * scale.astype(x.dtype)


_GROUP_CHANNELS = 16


def local_mean(
    x: Float[Array, "batch frames width"], present: Bool[Array, "batch frames"], reach: int
) -> Float[Array, "batch frames width"]:
    """Over the present frames up to `reach` away, in fp32."""
    steps = jnp.arange(x.shape[1])
    near = (jnp.abs(steps[:, None] - steps) <= reach) & present[:, None]
    weights = near / jnp.maximum(near.sum(axis=-1, keepdims=True), 1)
    return jnp.matmul(weights, x.astype(jnp.float32), precision="highest")


class LocalGroupNorm(nn.Module):
    """GroupNorm with groups of 16 channels. `time` is a multiple of `frames`."""

    reach: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], present: Bool[Array, "batch frames"]
    ) -> Float[Array, "batch time width"]:
        width = x.shape[-1]
        groups = width // _GROUP_CHANNELS if width % _GROUP_CHANNELS == 0 else 1
        full = x.astype(jnp.float32).reshape(*present.shape, -1, groups, width // groups)
        mean, square = (
            local_mean(each.mean(axis=(2, 4)), present, self.reach)[:, :, None, :, None]
            for each in (full, full * full)
        )
        normed = (full - mean) * jax.lax.rsqrt(jnp.maximum(square - mean * mean, 0) + 1e-6)
        scale = parameter(self, "scale", nn.initializers.ones, (width,))
        bias = parameter(self, "bias", nn.initializers.zeros, (width,))
        return (normed.reshape(x.shape) * scale + bias).astype(x.dtype)
