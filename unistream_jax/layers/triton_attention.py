"""Flash attention on an NVIDIA GPU, in Pallas. A program handles one block of one head."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, PyTree

from unistream_jax.layers.execution import ATTENDED
from unistream_jax.layers.flash_attention import (
    Heads,
    KeyRange,
    Packing,
    Softmax,
    masked_scores,
    product,
    weights_and_gradients,
)

BLOCK = 64


class _Part(NamedTuple):
    """Queries with one range of keys each, and the pairs of blocks that those ranges touch."""

    queries: Any
    seen: KeyRange
    key_blocks: KeyRange  # For each block of queries.
    query_blocks: KeyRange  # For each block of keys.


def triton_attend(queries: Sequence[Heads], keys: Heads, values: Heads, packing: Packing) -> Heads:
    scaled = [q * q.shape[-1] ** -0.5 for q in queries]
    return _attend(scaled, keys, values, packing)


@jax.custom_vjp
def _attend(queries: list[Heads], keys: Heads, values: Heads, packing: Packing) -> Heads:
    return _forward(queries, keys, values, packing)[0]


def _forward(
    queries: list[Heads], keys: Heads, values: Heads, packing: Packing
) -> tuple[Heads, tuple]:
    outputs = queries[0], jax.ShapeDtypeStruct(queries[0].shape[:-1], jnp.float32)
    both = _launch(_forward_kernel, (_parts(queries, packing), keys, values), outputs, warps=4)
    result, log_totals = checkpoint_name(both, ATTENDED)
    return result, (queries, keys, values, packing, result, log_totals)


def _backward(kept: tuple, d_result: Heads) -> tuple[list[Heads], Heads, Heads, None]:
    queries, keys, values, packing, result, log_totals = kept
    mean_effects = jnp.sum(d_result.astype(jnp.float32) * result, axis=-1)
    inputs = _parts(queries, packing), keys, values, d_result, log_totals, mean_effects
    # Each query head writes its own share of its key head's gradient, so none needs atomics.
    shares = jax.ShapeDtypeStruct(result.shape, jnp.float32)
    d_queries, d_keys, d_values = _launch(_backward_kernel, inputs, (queries, shares, shares), 8)

    def summed(x: Heads) -> Heads:
        return x.reshape(*keys.shape[:2], -1, *keys.shape[2:]).sum(axis=2).astype(keys.dtype)

    return d_queries, summed(d_keys), summed(d_values), None


_attend.defvjp(_forward, _backward)


def _parts(queries: list[Heads], packing: Packing) -> list[_Part]:
    return [
        _Part(q, seen, seen.in_blocks(BLOCK), seen.in_blocks(BLOCK).transposed())
        for q, seen in zip(queries, packing.key_ranges(), strict=True)
    ]


def _launch(kernel: Callable[..., None], inputs: tuple, outputs: tuple, warps: int) -> PyTree:
    """A program sees the whole of its row and head in every array."""
    batch, heads, length = jax.tree.leaves(outputs)[0].shape[:3]

    def own(x: Array) -> pl.BlockSpec:
        if x.ndim == 2:
            return pl.BlockSpec((None, x.shape[1]), lambda block, head, row: (row, 0))
        group, rest = heads // x.shape[1], (0,) * (x.ndim - 2)
        shape = (None, None, *x.shape[2:])
        return pl.BlockSpec(shape, lambda block, head, row: (row, head // group, *rest))

    return pl.pallas_call(
        kernel,
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs),
        grid=(length // BLOCK, heads, batch),
        in_specs=jax.tree.map(own, inputs),
        out_specs=jax.tree.map(own, outputs),
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=2),
        name=f"attention{kernel.__name__.removesuffix('_kernel')}",
    )(*inputs)


def _span(block: Array) -> Any:
    return pl.ds(block * BLOCK, BLOCK)


def _queries(part: _Part, block: Array) -> tuple[Array, KeyRange]:
    return part.queries[_span(block)], KeyRange(*(x[_span(block)] for x in part.seen))


def _loop(blocks: KeyRange, own: Array, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    return KeyRange(blocks.start[own], blocks.stop[own]).loop(body, carry)


def _forward_kernel(
    parts: list[_Part], keys: Any, values: Any, result: Any, log_totals: Any
) -> None:
    def add_keys(q: Array, seen: KeyRange, j: Array, softmax: Softmax) -> Softmax:
        return softmax.add(masked_scores(q, keys[_span(j)], seen, j), values[_span(j)])

    own, softmax = pl.program_id(0), Softmax.empty((BLOCK, keys.shape[-1]))
    for part in parts:
        add = functools.partial(add_keys, *_queries(part, own))
        softmax = _loop(part.key_blocks, own, add, softmax)
    attended, log_total = softmax.finish()
    result[_span(own)] = attended.astype(result.dtype)
    log_totals[_span(own)] = log_total.sum(axis=-1)  # Drops the last axis.


def _backward_kernel(
    parts: list[_Part],
    keys: Any,
    values: Any,
    d_result: Any,
    log_totals: Any,
    mean_effects: Any,
    d_queries: list[Any],
    d_keys: Any,
    d_values: Any,
) -> None:
    def query_block(part: _Part, i: Array) -> tuple:
        columns = (x[_span(i)][:, None] for x in (log_totals, mean_effects))
        return *_queries(part, i), d_result[_span(i)], *columns

    def from_keys(block: tuple, j: Array, d_q: Array) -> Array:
        (q, seen, *rest), k = block, keys[_span(j)]
        _, d_scores = weights_and_gradients(masked_scores(q, k, seen, j), values[_span(j)], *rest)
        return d_q + product(d_scores, k)

    def from_queries(part: _Part, i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        q, seen, d_out, *columns = query_block(part, i)
        scores = masked_scores(q, own_keys, seen, own)
        weights, d_scores = weights_and_gradients(scores, own_values, d_out, *columns)
        return carry[0] + product(d_scores.T, q), carry[1] + product(weights.T, d_out)

    own, zeros = pl.program_id(0), jnp.zeros((BLOCK, keys.shape[-1]))
    for part, d_q in zip(parts, d_queries, strict=True):
        add = functools.partial(from_keys, query_block(part, own))
        d_q[_span(own)] = _loop(part.key_blocks, own, add, zeros).astype(d_q.dtype)
    own_keys, own_values, sums = keys[_span(own)], values[_span(own)], (zeros, zeros)
    for part in parts:
        sums = _loop(part.query_blocks, own, functools.partial(from_queries, part), sums)
    d_keys[_span(own)], d_values[_span(own)] = sums
