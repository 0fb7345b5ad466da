"""Flash attention on a CPU, in blocks that stay in its cache.

A row holds several short sequences, so most pairs of blocks share none and are skipped. The loops'
lengths depend on the data, which automatic differentiation cannot follow; hence the backward pass.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from unistream_jax.layers.execution import ATTENDED
from unistream_jax.layers.flash_attention import (
    Heads,
    KeyRange,
    Packing,
    Softmax,
    masked_scores,
    weights_and_gradients,
)

BLOCK = 128
# Rows are laid end to end. The queries that share a key head are stacked within their block.
Blocks = Float[Array, "blocks kv_heads positions head_dim"]


class _Part(NamedTuple):
    """Queries with one range of keys each, and the key blocks that those ranges touch."""

    queries: Blocks
    seen: KeyRange
    blocks: KeyRange


def block_attend(queries: Sequence[Heads], keys: Heads, values: Heads, packing: Packing) -> Heads:
    batch, heads, length, head_dim = queries[0].shape
    per_row, kv_heads = length // BLOCK, keys.shape[1]

    def blocked(x: Heads) -> Blocks:
        x = x.astype(jnp.float32).reshape(batch, kv_heads, -1, per_row, BLOCK, head_dim)
        return x.transpose(0, 3, 1, 2, 4, 5).reshape(batch * per_row, kv_heads, -1, head_dim)

    def part(q: Heads, seen: KeyRange) -> _Part:
        seen = KeyRange(*((x + length * jnp.arange(batch)[:, None]).ravel() for x in seen))
        stacked = (jnp.tile(x.reshape(-1, BLOCK), heads // kv_heads) for x in seen)
        return _Part(blocked(q) * head_dim**-0.5, KeyRange(*stacked), seen.in_blocks(BLOCK))

    parts = list(map(part, queries, packing.key_ranges()))
    result = _attend(parts, blocked(keys), blocked(values))
    result = result.reshape(batch, per_row, kv_heads, -1, BLOCK, head_dim).transpose(
        0, 2, 3, 1, 4, 5
    )
    return result.reshape(queries[0].shape).astype(values.dtype)


@jax.custom_vjp
def _attend(parts: list[_Part], keys: Blocks, values: Blocks) -> Blocks:
    return _forward(parts, keys, values)[0]


def _forward(parts: list[_Part], keys: Blocks, values: Blocks) -> tuple[Blocks, tuple]:
    def add_keys(part: _Part, j: Array, softmax: Softmax) -> Softmax:
        return softmax.add(masked_scores(part.queries, keys[j], part.seen, j), values[j])

    def attend_block(block: list[_Part]) -> tuple[Array, Array]:
        softmax = Softmax.empty(block[0].queries.shape)
        for part in block:
            softmax = part.blocks.loop(functools.partial(add_keys, part), softmax)
        return softmax.finish()

    result, log_totals = checkpoint_name(jax.lax.map(attend_block, parts), ATTENDED)
    return result, (parts, keys, values, result, log_totals)


def _backward(kept: tuple, d_result: Blocks) -> tuple[list[_Part], Blocks, Blocks]:
    parts, keys, values, result, log_totals = kept

    def attend_block(d_keys_values: Sequence[Blocks], inputs: tuple) -> tuple[Sequence, list]:
        block, d_out, *columns = inputs

        def add_keys(part: _Part, j: Array, carry: tuple) -> tuple[Array, Blocks, Blocks]:
            d_q, d_keys, d_values = carry
            scores = masked_scores(part.queries, keys[j], part.seen, j)
            weights, d_scores = weights_and_gradients(scores, values[j], d_out, *columns)
            d_keys = d_keys.at[j].add((part.queries.mT @ d_scores).mT)
            d_values = d_values.at[j].add((d_out.mT @ weights).mT)
            return d_q + d_scores @ keys[j], d_keys, d_values

        d_queries = []
        for part in block:
            add, start = functools.partial(add_keys, part), jnp.zeros_like(part.queries)
            d_q, *d_keys_values = part.blocks.loop(add, (start, *d_keys_values))
            d_queries.append(d_q)
        return d_keys_values, d_queries

    inputs = parts, d_result, log_totals, jnp.sum(d_result * result, axis=-1, keepdims=True)
    zeros: Sequence[Blocks] = [jnp.zeros_like(keys), jnp.zeros_like(values)]
    (d_keys, d_values), d_queries = jax.lax.scan(attend_block, zeros, inputs)
    return [_Part(d_q, None, None) for d_q in d_queries], d_keys, d_values  # type: ignore[arg-type]


_attend.defvjp(_forward, _backward)
