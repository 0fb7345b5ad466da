"""The arithmetic of flash attention on one pair of blocks, and which pairs a packed row needs.

Each query sees a range of keys, so no kernel takes a mask. A query that is past its window sees two
ranges, the window and the prefix, and is rotated differently for each.

`block_attend` runs it on a CPU, in blocks that stay in its cache, and skips pairs of blocks that
share no sequence. Its loops' lengths depend on the data, so it has a backward pass of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from unistream_jax.layers.execution import ATTENDED

Heads = Float[Array, "batch heads length head_dim"]
Scores = Float[Array, "*heads queries keys"]
Column = Float[Array, "*heads queries 1"]
MASKED = -1e30


class KeyRange(NamedTuple):
    """The keys from `start` up to, and without, `stop`."""

    start: Int[Array, "*batch queries"]
    stop: Int[Array, "*batch queries"]

    def in_blocks(self, size: int) -> "KeyRange":
        """Returns, for each block of queries, the blocks of keys that any of them sees."""
        start, stop = (x.reshape(*x.shape[:-1], -1, size) for x in self)
        first = jnp.where(start < stop, start, self.start.shape[-1]).min(axis=-1)
        return KeyRange(first // size, -(-jnp.where(start < stop, stop, 0).max(axis=-1) // size))

    def loop[T](self, body: Callable[[Array, T], T], carry: T) -> T:
        """Loops over the keys of a single range."""
        return jax.lax.fori_loop(self.start, self.stop, body, carry)

    def transposed(self) -> "KeyRange":
        """Returns, for each key, a range that holds all the queries that see it."""
        count = self.start.shape[-1]
        places = jnp.arange(count)
        keys = places[:, None]
        sees = (self.start[..., None, :] <= keys) & (keys < self.stop[..., None, :])
        return KeyRange(
            jnp.where(sees, places, count).min(axis=-1), jnp.where(sees, places + 1, 0).max(axis=-1)
        )


@flax.struct.dataclass
class Packing:
    """Rows of contiguous sequences, whose positions count from 0. `prefix` is a length."""

    positions: Int[Array, "batch length"]
    segments: Int[Array, "batch length"]
    prefix: Int[Array, "batch length"]
    window: int = flax.struct.field(pytree_node=False)

    @property
    def windowed(self) -> bool:
        return self.window < self.positions.shape[1]

    def key_ranges(self) -> tuple[KeyRange, ...]:
        """Returns the window's range and, if a query can be past its window, the prefix's."""
        places = jnp.broadcast_to(jnp.arange(self.positions.shape[1]), self.positions.shape)
        start = places - self.positions
        if not self.windowed:
            return (KeyRange(start, places + 1),)
        past = self.positions >= self.prefix + self.window
        return (
            KeyRange(jnp.where(past, places + 1 - self.window, start), places + 1),
            KeyRange(start, start + past * self.prefix),
        )


class Softmax(NamedTuple):
    """A weighted sum of values, and the sum of its weights, both relative to the peak score."""

    result: Float[Array, "*heads queries head_dim"]
    total: Column
    peak: Column

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        nothing = jnp.zeros((*shape[:-1], 1))
        return cls(jnp.zeros(shape), nothing, nothing + MASKED)

    def add(self, scores: Scores, values: Float[Array, "*heads keys head_dim"]) -> "Softmax":
        peak = jnp.maximum(self.peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(axis=-1, keepdims=True)
        return Softmax(decay * self.result + product(weights, values), total, peak)

    def finish(self) -> tuple[Float[Array, "*heads queries head_dim"], Column]:
        """Returns the attention's result, and the log of each query's softmax denominator."""
        return self.result / self.total, self.peak + jnp.log(self.total)


def product(a: Float[Array, "*heads m k"], b: Float[Array, "*heads k n"]) -> Array:
    """Multiplies in the lower precision of the two, and sums in fp32."""
    dtype = min(a.dtype, b.dtype, key=lambda x: x.itemsize)
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def masked_scores(
    queries: Float[Array, "*heads queries head_dim"],
    keys: Float[Array, "*heads keys head_dim"],
    seen: KeyRange,
    block: Int[Array, ""],
) -> Scores:
    """Returns the scores against `keys`, which are the block of keys with the index `block`."""
    places = (block * keys.shape[-2] + jnp.arange(keys.shape[-2]))[None]
    visible = (seen.start[:, None] <= places) & (places < seen.stop[:, None])
    return jnp.where(visible, product(queries, keys.mT), MASKED)


def weights_and_gradients(
    scores: Scores,
    values: Float[Array, "*heads keys head_dim"],
    d_result: Float[Array, "*heads queries head_dim"],
    log_total: Column,
    mean_effect: Column,
) -> tuple[Scores, Scores]:
    """Returns the softmax and the scores' gradient. `mean_effect` is `d_result . result`."""
    weights = jnp.exp(scores - log_total)
    return weights, weights * (product(d_result, values.mT) - mean_effect)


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
