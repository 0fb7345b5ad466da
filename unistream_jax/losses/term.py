"""The `Term` that every loss returns, and the functions that build one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

Mask = Bool[Array, "*batch"]  # The positions that a loss counts.


class Term(NamedTuple):
    """A loss as a sum and a count, which are kept apart so that batches can be split and joined.

    Attributes:
        total: The sum of the loss over the positions that count.
        weight: The number of those positions. It may depend on masks, but not on parameters.
    """

    total: Float[Array, ""]
    weight: Float[Array, ""]

    @property
    def mean(self) -> Float[Array, ""]:
        """The mean loss, which is 0 if nothing counts."""
        return self.total / jnp.maximum(self.weight, 1)


def assert_shape(shape: tuple[Any, ...], *arrays: Array) -> None:
    """Checks arrays against a `chex.assert_shape` pattern, so that no loss silently broadcasts."""
    import chex  # Late: inference imports parts of this package, but computes no loss.

    chex.assert_shape(arrays, [shape] * len(arrays))


def masked_term(values: Float[Array, "*batch"], mask: Mask) -> Term:
    """Returns the sum of `values` where `mask` is true, and their count.

    Args:
        values: One loss for each position. Values outside the mask may be NaN.
        mask: Which positions count. It must have the shape of `values`.
    """
    assert_shape(jnp.shape(mask), values)
    total = jnp.sum(jnp.where(mask, values, 0), dtype=jnp.float32)
    return Term(total, jnp.sum(mask, dtype=jnp.float32))


def row_means(*values: Float[Array, "rows ..."]) -> Term:
    """Returns a term in which each row counts once, with the sum of its means in all arrays."""
    assert_shape((len(values[0]), ...), *values)
    total = sum(len(x) * jnp.mean(x, dtype=jnp.float32) for x in values)
    return Term(jnp.asarray(total), jnp.float32(len(values[0])))


def sum_over_chunks(
    losses: Callable[[PyTree], dict[str, Term]], arrays: PyTree, size: int
) -> dict[str, Term]:
    """Adds up `losses` over chunks of axis 1, holding one chunk's intermediates at a time.

    The last chunk is padded with zeros, so one of `arrays` must be the mask.
    """
    length = jax.tree.leaves(arrays)[0].shape[1]
    if length <= size:
        return losses(arrays)

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0), (0, -length % size)] + [(0, 0)] * (array.ndim - 2))
        return padded.reshape(len(array), -1, size, *array.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(jnp.sum, jax.lax.map(jax.checkpoint(losses), jax.tree.map(split, arrays)))
