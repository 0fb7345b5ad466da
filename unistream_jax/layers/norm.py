"""Normalisation layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from unistream_jax.layers.network import parameter

_GROUP_CHANNELS = 16


def rms_normalize(x: Float[Array, "*batch width"], eps: float) -> Float[Array, "*batch width"]:
    """Divides by the RMS, which is computed in fp32 whatever the type of `x`."""
    full = x.astype(jnp.float32)
    return (full * jax.lax.rsqrt(jnp.mean(full * full, -1, keepdims=True) + eps)).astype(x.dtype)


class RMSNorm(nn.Module):
    """RMS normalisation with a learned scale."""

    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        scale = parameter(self, "scale", nn.initializers.ones, x.shape[-1:])
        return rms_normalize(x, self.eps) * scale.astype(x.dtype)


def local_mean(
    x: Float[Array, "batch frames width"], mask: Bool[Array, "batch frames"], radius: int
) -> Float[Array, "batch frames width"]:
    """Returns the mean in fp32 of the unmasked frames up to `radius` away."""
    steps = jnp.arange(x.shape[1])
    near = (jnp.abs(steps[:, None] - steps) <= radius) & mask[:, None]
    weights = near / jnp.maximum(near.sum(axis=-1, keepdims=True), 1)
    return jnp.matmul(weights, x.astype(jnp.float32), precision="highest")


class LocalGroupNorm(nn.Module):
    """GroupNorm over a sliding window and 16 channels. `time` is a multiple of `frames`."""

    radius: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], mask: Bool[Array, "batch frames"]
    ) -> Float[Array, "batch time width"]:
        width = x.shape[-1]
        groups = width // _GROUP_CHANNELS if width % _GROUP_CHANNELS == 0 else 1
        full = x.astype(jnp.float32).reshape(*mask.shape, -1, groups, width // groups)
        mean, square = (
            local_mean(each.mean(axis=(2, 4)), mask, self.radius)[:, :, None, :, None]
            for each in (full, full * full)
        )
        normed = (full - mean) * jax.lax.rsqrt(jnp.maximum(square - mean * mean, 0) + 1e-6)
        scale = parameter(self, "scale", nn.initializers.ones, (width,))
        bias = parameter(self, "bias", nn.initializers.zeros, (width,))
        return (normed.reshape(x.shape) * scale + bias).astype(x.dtype)
