"""A learned codebook, and finite scalar quantization. Both pass gradients straight through."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

USAGE = "usage"  # No gradient trains it; `restart_dead_codes` does.
_USAGE_DECAY = 0.98
_DEAD_USAGE = 0.05  # Of an even share. An unused code gets there in 150 steps.
FSQ_LEVELS = 3


class Quantized(NamedTuple):
    vectors: Float[Array, "*batch width"]  # The codes' values, with the input's gradient.
    codes: Int[Array, "*batch"]
    chosen: Float[Array, "*batch width"]  # The codes' values, with the codebook's gradient.


class VectorQuantizer(nn.Module):
    """Every code starts dead, so the first restart fills the codebook from the data."""

    size: int
    width: int

    def setup(self) -> None:
        self.codebook = self.param("codebook", nn.initializers.normal(1), (self.size, self.width))
        self.param(USAGE, nn.initializers.zeros, (self.size,))

    def __call__(self, x: Float[Array, "*batch width"]) -> Quantized:
        x = x.astype(jnp.float32)
        nearness = jnp.matmul(x, self.codebook.T, precision="highest")
        codes = jnp.argmax(nearness - 0.5 * jnp.sum(self.codebook**2, axis=-1), axis=-1)
        chosen = self.codebook[codes]
        return Quantized(
            jax.lax.stop_gradient(chosen) + (x - jax.lax.stop_gradient(x)), codes, chosen
        )


def code_shares(codes: Int[Array, "*batch"], size: int) -> Float[Array, " size"]:
    return jnp.bincount(codes.ravel(), length=size) / codes.size


def restart_dead_codes(
    quantizer: dict[str, Array],
    inputs: Float[Array, "*batch width"],
    codes: Int[Array, "*batch"],
    key: PRNGKeyArray,
) -> dict[str, Array]:
    """A quantizer's parameters, with each code that has fallen out of use moved onto an input."""
    size, usage = len(quantizer[USAGE]), quantizer[USAGE]
    inputs, dead = inputs.reshape(codes.size, -1).astype(jnp.float32), usage < _DEAD_USAGE
    drawn = jax.random.choice(key, inputs, (size,), replace=codes.size < size)
    usage = _USAGE_DECAY * usage + (1 - _USAGE_DECAY) * size * code_shares(codes, size)
    return {
        "codebook": jnp.where(dead[:, None], drawn, quantizer["codebook"]),
        USAGE: jnp.where(dead, 1, usage),
    }


def finite_scalar_quantize(
    x: Float[Array, "*batch digits"],
) -> tuple[Float[Array, "*batch digits"], Int[Array, "*batch"]]:
    """Rounds each value to -1, 0 or 1. The code reads them as a number in base 3."""
    bounded = jnp.tanh(x.astype(jnp.float32))
    rounded = jnp.round(bounded)
    codes = jnp.sum((rounded.astype(jnp.int32) + 1) * FSQ_LEVELS ** jnp.arange(x.shape[-1]), -1)
    return rounded + (bounded - jax.lax.stop_gradient(bounded)), codes


def perplexity(shares: Float[Array, " codes"]) -> Float[Array, ""]:
    return jnp.exp(jax.scipy.special.entr(shares).sum())
