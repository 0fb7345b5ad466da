"""Moves one stream's state into a batch, and keeps idle streams' state as it is."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from unistream_jax.layers.attention import KVCache


@functools.partial(jax.jit, donate_argnums=0)
def with_cache_row(cache: KVCache, own: KVCache, row: Int[Array, ""]) -> KVCache:
    """Replaces a row with the one row of `own`, which may be shorter if it has not wrapped."""
    missing = cache.stored.shape[1] - own.stored.shape[1]

    def put(whole: Array, part: Array) -> Array:
        padded = jnp.pad(part, [(0, 0)] * 3 + [(0, missing), (0, 0)])
        return jax.lax.dynamic_update_slice_in_dim(whole, padded, row, axis=1)

    return KVCache(
        put(cache.keys, own.keys),
        put(cache.values, own.values),
        cache.stored.at[row].set(jnp.pad(own.stored[0], (0, missing), constant_values=-1)),
        cache.length.at[row].set(own.length[0]),
        cache.prefix.at[row].set(own.prefix[0]),
    )


@functools.partial(jax.jit, donate_argnums=0)
def with_slot(state: PyTree, own: PyTree | None, slot: Int[Array, ""]) -> PyTree:
    """Replaces a slot's state with that of a batch of one, or clears it if `own` is None."""
    if own is None:
        return jax.tree.map(lambda whole: whole.at[slot].set(0), state)
    return jax.tree.map(lambda whole, part: whole.at[slot].set(part[0]), state, own)


def in_slots(inputs: Mapping[int, PyTree], slots: int) -> PyTree:
    """Returns some streams' inputs as one batch on the host. The other slots get zeros."""

    def batch(*rows: np.ndarray) -> np.ndarray:
        whole = np.zeros((slots, *rows[0].shape), rows[0].dtype)
        whole[[*inputs]] = rows
        return whole

    return jax.tree.map(batch, *inputs.values())


def where_active(active: Bool[Array, " slots"], new: PyTree, old: PyTree) -> PyTree:
    """Returns the new state for active slots, and the old state for idle ones."""
    if len(active) == 1:  # A step of one stream runs only when that stream is active.
        return new
    return jax.tree.map(
        lambda a, b: jnp.where(active.reshape(-1, *[1] * (a.ndim - 1)), a, b), new, old
    )
