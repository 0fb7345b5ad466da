"""A learned codebook, and finite scalar quantization. Both pass gradients straight through."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

USAGE = "usage"  # No gradient trains it; `restart_dead_codes` does.
_USAGE_DECAY = 0.98
_DEAD_USAGE = 0.05  # An unused code falls to this fraction of an even share in 150 steps.
FSQ_LEVELS = 3


class Quantized(NamedTuple):
    """A vector quantizer's result."""

    vectors: Float[Array, "*batch width"]  # The codes' values, with the input's gradient.
    codes: Int[Array, "*batch"]
    chosen: Float[Array, "*batch width"]  # The codes' values, with the codebook's gradient.


class VectorQuantizer(nn.Module):
    """A learned codebook. Every code starts dead, so the first restart fills it from the data."""

    size: int
    width: int

    def setup(self) -> None:
        self.codebook = self.param("codebook", nn.initializers.normal(1), (self.size, self.width))
        self.param(USAGE, nn.initializers.zeros, (self.size,))

    def __call__(self, x: Float[Array, "*batch width"]) -> Quantized:
        x = x.astype(jnp.float32)
        products = jnp.matmul(x, self.codebook.T, precision="highest")
        codes = jnp.argmax(products - 0.5 * jnp.sum(self.codebook**2, axis=-1), axis=-1)
        chosen, fixed = self.codebook[codes], jax.lax.stop_gradient
        return Quantized(fixed(chosen) + (x - fixed(x)), codes, chosen)


def code_shares(codes: Int[Array, "*batch"], size: int) -> Float[Array, " size"]:
    """Returns each code's relative frequency."""
    return jnp.bincount(codes.ravel(), length=size) / codes.size


def perplexity(shares: Float[Array, " size"]) -> Float[Array, ""]:
    """Returns the number of equally frequent codes that would have the same entropy."""
    return jnp.exp(jax.scipy.special.entr(shares).sum())


def restart_dead_codes(
    quantizer: dict[str, Array],
    inputs: Float[Array, "*batch width"],
    codes: Int[Array, "*batch"],
    key: PRNGKeyArray,
) -> dict[str, Array]:
    """Returns a quantizer's parameters, with each code that is out of use moved onto an input."""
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
