"""Attention for packed rows on a CPU: in blocks that stay in its cache, and only where needed.

A row holds several short sequences, so most pairs of blocks share none and are skipped. The loops'
lengths depend on the data, which automatic differentiation cannot follow; hence the backward pass.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from unistream_jax.layers.execution import ATTENDED

BLOCK = 128
Heads = Float[Array, "batch heads length depth"]
Segments = Int[Array, "batch length"]
# Rows are laid end to end. The queries that share a key head are stacked within their block.
Blocks = Float[Array, "blocks kv_heads positions depth"]


class _Pairs(NamedTuple):
    """Query block `i` looks at the key blocks `first[i] .. i`."""

    segments: Int[Array, "blocks block"]
    first: Int[Array, " blocks"]

    def scores(self, queries: Array, keys: Array, i: Array, j: Array) -> Array:
        places = jnp.arange(BLOCK)
        earlier = (j < i) | (places[:, None] >= places)
        visible = earlier & (self.segments[i][:, None] == self.segments[j])
        visible = jnp.tile(visible, (queries.shape[1] // BLOCK, 1))
        return jnp.where(visible, queries @ keys.mT, -1e30)


def block_attend(queries: Heads, keys: Heads, values: Heads, segments: Segments) -> Heads:
    batch, _, length, depth = queries.shape
    per_row, kv_heads = length // BLOCK, keys.shape[1]

    def blocked(x: Heads) -> Blocks:
        x = x.astype(jnp.float32).reshape(batch, kv_heads, -1, per_row, BLOCK, depth)
        return x.transpose(0, 3, 1, 2, 4, 5).reshape(batch * per_row, kv_heads, -1, depth)

    by_block = segments.reshape(batch, per_row, BLOCK)
    # Sequences are contiguous, so a block's first position has the one that starts earliest.
    starts = jnp.argmax(by_block[:, :, :1] == segments[:, None], axis=-1) // BLOCK
    first = starts + per_row * jnp.arange(batch)[:, None]
    pairs = _Pairs(by_block.reshape(-1, BLOCK), first.ravel())
    result = _attend(blocked(queries) * depth**-0.5, blocked(keys), blocked(values), pairs)
    result = result.reshape(batch, per_row, kv_heads, -1, BLOCK, depth).transpose(0, 2, 3, 1, 4, 5)
    return result.reshape(queries.shape).astype(queries.dtype)


@jax.custom_vjp
def _attend(queries: Blocks, keys: Blocks, values: Blocks, pairs: _Pairs) -> Blocks:
    return _forward(queries, keys, values, pairs)[0]


def _forward(queries: Blocks, keys: Blocks, values: Blocks, pairs: _Pairs) -> tuple[Blocks, tuple]:
    def attend_block(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        i, q = inputs

        def add_keys(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            result, total, peak = carry
            scores = pairs.scores(q, keys[j], i, j)
            new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = decay * total + weights.sum(axis=-1, keepdims=True)
            return decay * result + weights @ values[j], total, new_peak

        nothing = jnp.zeros_like(q[..., :1])
        start = jnp.zeros_like(q), nothing, nothing - 1e30
        result, total, peak = jax.lax.fori_loop(pairs.first[i], i + 1, add_keys, start)
        return result / total, peak + jnp.log(total)

    both = jax.lax.map(attend_block, (jnp.arange(len(queries)), queries))
    result, log_totals = checkpoint_name(both, ATTENDED)
    return result, (queries, keys, values, pairs, result, log_totals)


def _backward(kept: tuple, d_result: Blocks) -> tuple[Blocks, Blocks, Blocks, None]:
    queries, keys, values, pairs, result, log_totals = kept

    def attend_block(d_keys_values: tuple, inputs: tuple) -> tuple[tuple, Array]:
        i, q, d_out, log_total, mean_effect = inputs

        def add_keys(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_keys, d_values = carry
            weights = jnp.exp(pairs.scores(q, keys[j], i, j) - log_total)
            d_scores = weights * (d_out @ values[j].mT - mean_effect)
            d_keys = d_keys.at[j].add((q.mT @ d_scores).mT)
            d_values = d_values.at[j].add((d_out.mT @ weights).mT)
            return d_q + d_scores @ keys[j], d_keys, d_values

        start = jnp.zeros_like(q), *d_keys_values
        d_q, *updated = jax.lax.fori_loop(pairs.first[i], i + 1, add_keys, start)
        return tuple(updated), d_q

    mean_effects = jnp.sum(d_result * result, axis=-1, keepdims=True)
    inputs = jnp.arange(len(queries)), queries, d_result, log_totals, mean_effects
    zeros = jnp.zeros_like(keys), jnp.zeros_like(values)
    (d_keys, d_values), d_queries = jax.lax.scan(attend_block, zeros, inputs)
    return d_queries, d_keys, d_values, None


_attend.defvjp(_forward, _backward)
