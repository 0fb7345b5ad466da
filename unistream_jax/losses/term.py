"""What every loss returns."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree


class Term(NamedTuple):
    """A sum and the count it runs over, kept apart so that batches can be split and joined."""

    total: Float[Array, ""]
    weight: Float[Array, ""]

    @property
    def mean(self) -> Float[Array, ""]:
        return self.total / jnp.maximum(self.weight, 1)


def masked_term(values: Float[Array, "*batch"], mask: Bool[Array, "*batch"]) -> Term:
    total = jnp.sum(jnp.where(mask, values, 0), dtype=jnp.float32)
    return Term(total, jnp.sum(mask, dtype=jnp.float32))


def row_means(*values: Float[Array, "rows ..."]) -> Term:
    """Each row counts once, with the sum of its means in all of `values`."""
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
