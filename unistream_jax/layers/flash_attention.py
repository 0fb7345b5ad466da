"""The arithmetic of flash attention on one pair of blocks, and which pairs a packed row needs.

Each query sees a range of keys, so no kernel takes a mask. A query that is past its window sees two
ranges, the window and the prefix, and is rotated differently for each.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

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
